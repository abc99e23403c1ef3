"""All that metalocus knows of the files of earlier releases. See docs/reference/cache-format.md.

Each upgrader turns what was read into what today's code would have written, and writes nothing. Format 1 also recorded
less than is needed to tell whose shards a folder holds, so the checks that stand in for that record are here too.
"""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import pyarrow.compute as pc
import xxhash

from metalocus.errors import StoreError, warn
from metalocus.files import NewerFormatError

if TYPE_CHECKING:
    from metalocus.cache.manifest import Manifest
    from metalocus.cache.rows import Rows
    from metalocus.cache.shard import DiskShard
    from metalocus.questions.question import Question

FORMAT = 2
ABSTAINER_FORMAT = 3
FOR_MACHINES = ("format", "behaviour", "format1_shards")  # the keys of a manifest that tell a reader nothing
Json = Mapping[str, Any]


def _checked_format(stored: Json, newest: int) -> int:
    if stored["format"] > newest:
        raise NewerFormatError(f"has format {stored['format']}, and this metalocus reads formats up to {newest}")
    return stored["format"]


def _is_format_1(stored: Json) -> bool:
    return _checked_format(stored, FORMAT) == 1


def upgrade_manifest(manifest: Json) -> Json:
    """Of a cache or an abstainer. Format 1 knew one way to grade and to render, and a model by its weights alone."""
    if _is_format_1(manifest):
        added: Json = {"behaviour": None, "grading_rules": 1, "grader": None, "slots": [], "format1_shards": None}
        manifest = {**manifest, **added, "prompt": {**manifest["prompt"], "thinking": False, "text_only": True}}
    return {"samples": 0, "sample_seed": 0, **manifest}  # which came with 0.2.0


def upgrade_questions(columns: Json, metadata: Mapping[bytes, bytes]) -> Json:
    """Format 1 lacks the fields of longer tasks. Before 0.2.0, there were no samples, and all was graded or nothing."""
    n = len(columns["text"])
    added = ("group", "context", "history", "choices", "response", "given_label", "sample_known", "sample_groups")
    return {**dict.fromkeys(added, [None] * n), "graded": [metadata[b"finished"] == b"true"] * n, **columns}


def upgrade_abstainer(about: Json, arrays: Json) -> tuple[dict[str, Any], dict[str, Any]]:
    """An abstainer's description and arrays.

    Format 1 had one cache, bare questions only, and no record of rewordings or for drift. Until format 3, the risk was
    kept only in words, forms were taken as given, and a number called the recipe stood for what the probes read.
    """
    about, arrays = dict(about), dict(arrays)
    if _checked_format(about, ABSTAINER_FORMAT) == ABSTAINER_FORMAT:
        return about, arrays
    if about["format"] == 1:
        about |= {
            "manifest": about["manifest"] | {"format": 1},
            "scorer": about["scorer"] | {"recipe": 1},
            "others": [],
        }
    bare = np.array([xxhash.xxh3_64_intdigest(b"[[], false, false, false, false]")], dtype=np.uint64)
    arrays["forms"] = arrays.pop("seen_forms", bare)
    arrays.setdefault("seen_marks", np.zeros(0, dtype=np.uint64))

    first_token = "entropy root_entropy varentropy top_logprob top_mass"
    of_answer = "mean_logprob probability least_logprob mean_entropy max_entropy log_length last_logprob"
    inputs = {
        ("probe", 1): ("prompt", first_token),
        ("probe", 2): ("prompt", first_token),
        ("answer_probe", 1): ("prompt answer", f"{first_token} {of_answer}"),
        ("answer_probe", 2): (
            "answer",
            "root_mean_surprisal root_mean_entropy root_max_entropy root_entropy log_length",
        ),
    }
    positions, outputs = inputs.get((about["scorer"]["method"], about["scorer"]["recipe"]), ("", ""))
    about["scorer"] = about["scorer"] | {"positions": positions.split(), "outputs": outputs.split()}
    percent = about["certified"] and re.search(r"at most (\S+)% of its answers", about["rule"])
    risk = round(float(percent[1]) / 100, 12) if percent else None
    return about | {"risk": risk, "forms_are_as_given": True}, arrays


def upgrade_stages(table: pd.DataFrame, about: Json) -> tuple[dict[str, tuple[pd.DataFrame, Any]], Json]:
    """A stage file's results by name, each a table and some JSON, and the file's `plan` and `options`.

    Format 1 kept the patch and the heads in one file, without what they were computed from or the pairs' units.
    """
    if not _is_format_1(about):
        return {name: (table, result) for name, result in about["stages"].items()}, about
    patch, heads = about["patch"], about["heads"]
    if not isinstance(patch, str):
        pairs = pd.DataFrame(patch["pairs"])
        patch = {**patch, "pairs": pairs.assign(unit=pairs.index).to_dict("list")}
    weights = pd.DataFrame({"weights": [side["patterns"] for side in heads]})
    plan = {"settings": about["settings"], "keys": about["keys"], "cache": None, "inputs": None}
    return {"patch": (table, patch), "heads": (weights, heads)}, {"plan": plan, "options": None}


def upgrade_results(results: Json) -> Json:
    """Format 1 did not hash the run's other files."""
    if _is_format_1(results):
        results = {**results, "files": None, "run": {**results["run"], "grading_rules": 1}}
    return results


# The files of a format 1 cache carry no copy of its manifest. Until a capture has asked the model which shards are its
# own, and listed those in `Manifest.format1_shards`, only their contents can tell.


def assumed_manifest(like: "Manifest") -> "Manifest":
    """How a file that carries no copy of a manifest was made and graded, if its other settings are `like`'s."""
    prompt = replace(like.prompt, text_only=True)
    unsampled = replace(like, samples=0, sample_seed=0)
    return replace(unsampled, prompt=prompt, behaviour=None, grading_rules=1, grader=None, format1_shards=None)


def misfit(manifest: "Manifest", shard: "DiskShard") -> str | None:
    """Why a shard that does not say how it was made cannot be this cache's."""
    if manifest.format1_shards is not None:
        return None if shard.name in manifest.format1_shards else "format 1"
    sites = {name.removeprefix("prompt/") for name in shard.tensor_names if name.startswith("prompt/")}
    if sites != set(manifest.sites):
        return "other sites"
    if shard.width(f"prompt/{manifest.sites[0]}") != manifest.d_model:
        return "another model's width"
    lengths = pc.list_value_length(shard.table["token_ids"]).to_numpy()
    cut_off = shard.table["stop"].to_numpy() == "length"
    if (lengths > manifest.max_new_tokens).any() or (lengths[cut_off] != manifest.max_new_tokens).any():
        return "another max_new_tokens"
    return None


def check_for_mixing(path: Path, rows: "Rows", questions: Sequence["Question"], known: Sequence[Any]) -> None:
    """Look for signs that some shards are another cache's, though they fit the manifest."""
    if rows.manifest.format1_shards is not None or rows.table is None:
        return
    mixed = f"Some shards in {path} come from another cache"
    remedy = "Run the same capture again, which asks the model which are its own."
    if len(rows.index) < len(rows.table):
        raise StoreError(f"{mixed}: two of them hold the same question. {remedy}")
    wrong = [q for q, label in zip(questions, known, strict=True) if label is False and rows.has(q)]
    answers = rows.column("answer", rows.locate(wrong))
    if any(answer in question.aliases for question, answer in zip(wrong, answers, strict=True)):
        warn(f"{mixed}, unless its labels were edited: an answer that is stored as wrong is a gold answer. {remedy}")


def confirm_shards(
    manifest: "Manifest",
    live: "Manifest",
    shards: Sequence["DiskShard"],
    asked: Collection[str],
    is_reproduced: Callable[["DiskShard"], bool],
) -> tuple["Manifest", dict["DiskShard", str]]:
    """The manifest with the shards that the `live` model confirms, and the other shards, each with the reason.

    Args:
        asked: The keys of the questions that can be asked again.
    """
    if manifest.format1_shards is not None:
        return manifest, {}
    unsigned, rejected = [shard for shard in shards if shard.manifest_copy is None], {}
    for shard in unsigned:
        if not any(key in asked for key in shard.keys):
            rejected[shard] = "none of its questions is this cache's"
        elif not is_reproduced(shard):
            rejected[shard] = "the model gives other numbers"
    confirmed = tuple(shard.name for shard in unsigned if shard not in rejected)
    return replace(manifest, behaviour=manifest.behaviour or live.behaviour, format1_shards=confirmed), rejected


def for_new_shard(manifest: "Manifest") -> "Manifest":
    """The copy that a shard carries need not list the others."""
    return replace(manifest, format1_shards=None)


def with_witness(rows: "Rows", questions: Sequence["Question"]) -> "Manifest":
    """Format 1 has no record of the model's behaviour, so its longest question and that one's logits stand in."""
    if rows.manifest.behaviour is not None:
        return rows.manifest
    index = rows.locate(questions)
    longest = int(rows.column("prompt_tokens", index).argmax())
    top_logprob = rows.column("top_logprob", index[[longest]])[0]
    return replace(rows.manifest, witness=(questions[longest].text, tuple(top_logprob.tolist())))
