"""The whole study into one folder, and reading that folder back."""

import json
import shlex
from dataclasses import asdict, dataclass, fields
from datetime import datetime
from pathlib import Path
from typing import Any

from metalocus.abstain.abstainer import Abstainer
from metalocus.abstain.scores import METHODS
from metalocus.backends.load import load_model
from metalocus.cache.cache import Cache
from metalocus.cache.store import key_of
from metalocus.capturing.capture import capture_with
from metalocus.causal.pairs import as_pairs
from metalocus.causal.patch import checked_layers
from metalocus.engine.session import Session
from metalocus.errors import InputError, StoreError, checked_count, checked_fraction, warn
from metalocus.files import claimed, read_versioned_json, writing
from metalocus.questions.load import load_questions
from metalocus.questions.prompt import SLOT, Prompt
from metalocus.study.experiments import observe
from metalocus.study.replay import Replay, intervene
from metalocus.study.report import FORMAT as RESULTS_FORMAT
from metalocus.study.report import Study
from metalocus.workers import Workers


@dataclass(frozen=True)
class Options:
    """The flags of `metalocus run`, as typed."""

    model: str
    questions: str
    limit: int | None
    seed: int
    question_column: str | None
    answers_column: str | None
    category_column: str | None
    prompt: str | None
    max_new_tokens: int
    hooks: str | None
    pairs: str
    layers: str | None
    coverage: float | None
    risk: float | None
    device: str | None
    device_map: str | None
    dtype: str | None
    revision: str | None
    token_budget: int | None

    def command(self) -> str:
        flags = [
            (f"--{name.replace('_', '-')}", str(value)) for name, value in asdict(self).items() if value is not None
        ]
        return shlex.join(["metalocus", "run", *(word for flag in flags for word in flag)])


def run_study(options: Options, out: Path) -> Study | None:
    """Write `cache/`, `abstainers/`, `replay.parquet`, `results.json` and `report.html` into `out`."""
    columns = {role: getattr(options, f"{role}_column") for role in ("question", "answers", "category")}
    seed = checked_count(options.seed, "--seed", least=0)
    questions = load_questions(options.questions, limit=options.limit, seed=seed, **columns)
    pairs = (
        checked_count(int(options.pairs), "--pairs")
        if options.pairs.lstrip("-").isdecimal()
        else as_pairs(options.pairs)
    )
    prompt, layers = _prompt(options.prompt), _layers(options.layers)
    targets = {
        name: checked_fraction(value, f"--{name}", closed=name == "coverage")
        for name in ("coverage", "risk")
        if (value := getattr(options, name)) is not None
    }
    if len(targets) > 1:
        raise InputError("Give --coverage or --risk, not both.")

    workers = Workers.launched(options.device)
    device = options.device if workers.state is None or options.device_map else workers.device
    model = load_model(
        options.model, device=device, dtype=options.dtype, revision=options.revision, device_map=options.device_map
    )
    session = Session(model, prompt, options.token_budget)
    checked_layers(layers, session.backend.n_layers)
    if not isinstance(pairs, int):
        session.text.encode([question.text for pair in pairs for question in pair])
    hooks = options.hooks.split(",") if options.hooks else []
    with claimed(out / "run.lock", active=workers.leads):
        cache = capture_with(workers, session, questions, out / "cache", options.max_new_tokens, hooks)
        replay = intervene(
            model, cache, workers=workers, pairs=pairs, layers=layers, seed=seed, token_budget=options.token_budget
        )
        workers.leave()
        if not workers.leads:
            return None
        settings = {
            "command": options.command(),
            "questions": options.questions,
            "limit": options.limit,
            "seed": seed,
            **targets,
        }
        _set_aside_another_run(out, options.command())
        replay.save(out / "replay.parquet", settings, [key_of(question.text) for question in questions])
        study = Study(cache, observe(cache, seed=seed, **targets), replay, settings)
        for method in METHODS:
            if method in study.seen.abstainers:
                study.seen.abstainers[method].save(_abstainer_file(out, method))
            else:
                _abstainer_file(out, method).unlink(missing_ok=True)  # an earlier run's
        study.write_results(out / "results.json")
        study.write_page(out / "report.html")
    return study


def _set_aside_another_run(out: Path, command: str) -> None:
    """Results of another command move to `earlier/`, so that sharing a cache loses none."""
    if not (out / "results.json").exists():
        return
    earlier = read_versioned_json(out / "results.json", RESULTS_FORMAT, lambda results: results["run"]["command"])
    if earlier != command:
        folder = out / "earlier" / datetime.now().strftime("%Y%m%d-%H%M%S-%f")
        with writing(folder):
            folder.mkdir(parents=True)
            for name in ("abstainers", "replay.parquet", "report.html", "results.json"):
                if (out / name).exists():
                    (out / name).rename(folder / name)
        warn(f"{out} held the results of another command. They are now in {folder}.")


def open_run(folder: Path) -> tuple[Cache, Replay, dict[str, Any]]:
    """A run's folder, or a bare cache. A run's cache may hold more questions than the run asked."""
    cache = Cache.open(folder / "cache" if (folder / "cache").is_dir() else folder)
    if not (folder / "replay.parquet").exists():
        return cache, Replay("No patching was stored here. `metalocus run` does it.", []), {"seed": 0}
    replay, settings, keys = Replay.load(folder / "replay.parquet")
    stored = [key_of(question.text) for question in cache.questions]
    if stored == keys:
        return cache, replay, settings
    place = {key: row for row, key in enumerate(stored)}
    if not place.keys() >= set(keys):
        raise StoreError(f"The cache in {folder} lacks some of that run's questions. Repeat: {settings['command']}")
    return cache[[place[key] for key in keys]], replay, settings


def reopen_study(folder: Path) -> Study:
    cache, replay, settings = open_run(folder)
    seen = observe(cache, seed=settings["seed"], coverage=settings.get("coverage"), risk=settings.get("risk"))
    return Study(cache, seen, replay, settings)


def open_abstainer(source: Path, method: str | None) -> Abstainer:
    """A saved abstainer, or one of a run's: by default the last in `METHODS` that it could fit."""
    if source.is_file():
        return Abstainer.load(source)
    saved = [name for name in METHODS if _abstainer_file(source, name).is_file()]
    if not saved:
        raise StoreError(
            f"{source} holds no abstainer. `metalocus run --out {source}` fits them, given enough labelled questions."
        )
    if method is not None and method not in saved:
        raise InputError(f"{source} has no {method!r} abstainer. Choose from {', '.join(saved)}.")
    return Abstainer.load(_abstainer_file(source, method or saved[-1]))


def _abstainer_file(folder: Path, method: str) -> Path:
    return folder / "abstainers" / f"{method}.safetensors"


def _prompt(text: str | None) -> Prompt | None:
    if text is None or text == "default":
        return None
    if text == "bare":
        return Prompt()
    if SLOT in text or not text.endswith(".json"):
        return Prompt(text)
    try:
        return Prompt(**json.loads(Path(text).read_bytes()))
    except (OSError, ValueError, TypeError, RecursionError) as error:
        keys = ", ".join(field.name for field in fields(Prompt))
        raise InputError(
            f"Could not read a prompt from {text} ({error}). It should be a JSON object with any of {keys}."
        ) from error


def _layers(text: str | None) -> list[int] | str | None:
    try:
        return text if text in (None, "all") else [int(part) for part in str(text).split(",")]
    except ValueError:
        raise InputError(f"--layers takes block numbers such as 19,20, or 'all', not {text!r}.") from None
