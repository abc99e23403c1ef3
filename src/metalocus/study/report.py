"""A finished study, and its `results.json`."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path
from textwrap import wrap
from typing import Any

import pandas as pd

from metalocus.analysis.groups import checked_cache
from metalocus.cache.cache import Cache
from metalocus.cache.upgrade import FOR_MACHINES, FORMAT
from metalocus.errors import InputError, checked_count
from metalocus.files import checked_path, write_atomically
from metalocus.intervene.pairs import USUAL_PAIRS, as_pairs
from metalocus.questions.keys import key_of
from metalocus.study.experiments import Observations, observe
from metalocus.study.page import report_html
from metalocus.study.replay import Replay, intervene
from metalocus.study.verdicts import Claim, judge
from metalocus.views.export import file_kind
from metalocus.views.result import Shown
from metalocus.workers import Workers

COLUMNS = 100
KEY = (
    "The paper is “Knowing Before Speaking”. Brackets hold 95% intervals. Tests 1–4 control for category, length and "
    "the like. The effect size r (−1 to 1) is positive if {second} questions score higher."
)


def report(cache: Cache, path: str | Path, *, model: Any = None, pairs: Any = None, seed: int = 0) -> Path:
    """Run the study on `cache` and write it as one HTML file that works offline.

    Args:
        model: Adds patching, traces and attention heads. Without it, the fifth claim is not testable.
        pairs: To patch; by default, `make_pairs(cache)`.

    Example:
        >>> ml.report(cache, folder / "report.html").name
        'report.html'
    """
    checked_cache(cache)
    path, seed = checked_path(path), checked_count(seed, "seed", least=0)
    file_kind(path, ["html"])
    if model is None and pairs is not None:
        raise InputError("Patching those pairs needs the model. Pass model= too.")
    if model is None:
        replay = Replay("Patching needs the model. Pass model= to metalocus.report.")
    else:
        replay = intervene(
            model, cache, workers=Workers(), pairs=USUAL_PAIRS if pairs is None else as_pairs(pairs), seed=seed
        )
    Study(cache, observe(cache, seed=seed), replay, {"seed": seed}).write_page(path)
    return path


@dataclass(frozen=True)
class Study:
    cache: Cache
    seen: Observations
    replay: Replay
    settings: Mapping[str, Any]

    @property
    def claims(self) -> list[Claim]:
        return judge(self.seen, self.replay.patch, self.cache.names)

    def summary(self) -> str:
        """The verdicts, wrapped to fit one screen of a terminal."""
        claims, lines = self.claims, [*_wrapped(str(self.cache)), ""]
        for number, claim in enumerate(claims, 1):
            lines += _wrapped(claim.sentence, f"{number}. ") + _wrapped(claim.evidence, "   ")
        if any(claim.effect for claim in claims):
            lines += ["", *_wrapped(KEY.format(second=self.cache.names[1]))]
        return "\n".join(lines)

    def write_page(self, path: Path) -> None:
        run = {
            name: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            for name, value in self._run().items()
            if value not in (None, [], ())
        }
        write_atomically(path, report_html(self.cache, self.seen, self.replay, self.claims, run).encode())

    def write_results(self, path: Path, files: Mapping[str, str]) -> None:
        """`files` has a hash of each of the run's other files."""
        seen = self.seen
        experiments = {
            "entropy": _record(seen.entropy, "frame", "first_tokens"),
            "locality": _record(seen.locality, "types"),
            "variance": _record(seen.variance, "locus", "peak", "frame"),
            "probes": _record(seen.probes, "frame"),
            "tokens": _record(seen.tokens, "onset", "frame"),
            "abstention": {method: _record(result, "frame") for method, result in seen.abstention.items()},
            "patching": _record(self.replay.patch, "layer", "tests", "curves"),
            "stream": _record(self.replay.stream, "cells"),
            "carriers": _record(self.replay.carriers, "cells"),
        }
        results = {
            "format": FORMAT,
            "claims": list(map(asdict, self.claims)),
            "run": self._run(),
            "experiments": experiments,
            "files": files,
        }
        strict = json.loads(json.dumps(results), parse_constant=lambda _: None)  # NaN is not JSON
        write_atomically(path, json.dumps(strict, indent=1, ensure_ascii=False).encode())

    def _run(self) -> dict[str, Any]:
        """All that it takes to repeat the run, and to tell whether a repeat had the same inputs."""
        return {**self.settings, **cache_record(self.cache), "analysed_by": f"metalocus {version('metalocus')}"}


def _wrapped(text: str, margin: str = "") -> list[str]:
    return wrap(text, COLUMNS, initial_indent=margin, subsequent_indent=" " * len(margin), break_on_hyphens=False)


def cache_record(cache: Cache) -> dict[str, Any]:
    """The questions and labels in brief, and how they were captured."""
    made, frame = cache.manifest.to_json(), cache.frame
    asked = json.dumps([(q.text, q.aliases, q.category) for q in cache.questions])
    counts = {
        "n_questions": len(frame),
        "n_known": int(frame["known"].sum()),
        "n_unknown": int((~frame["known"]).sum()),
        "n_cut_off": int((frame["stop"] == "length").sum()),
        "questions_hash": key_of(asked),
    }
    made["sites"] = made["sites"][made["n_layers"] + 2 :]
    return counts | {name: value for name, value in made.items() if name not in FOR_MACHINES}


def _record(result: Shown | str, *names: str) -> dict[str, Any]:
    if isinstance(result, str):
        return {"not_testable": result}
    parts = {name: getattr(result, name) for name in ("finding", "caveats", *names)}
    return {name: part.to_dict("records") if isinstance(part, pd.DataFrame) else part for name, part in parts.items()}
