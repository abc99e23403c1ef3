"""The whole study into one folder, and again from that folder."""

import json
import shlex
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

from metalocus.backends.identity import library_versions
from metalocus.backends.load import load_model
from metalocus.cache.cache import Cache
from metalocus.cache.labels import is_custom
from metalocus.capturing.capture import capture_with, observer_in, session_in
from metalocus.errors import InputError, checked_count, checked_fraction, warn
from metalocus.files import claimed
from metalocus.grading.graders import Grader, checked_grader
from metalocus.grading.judge import Judge
from metalocus.intervene.pairs import Pairs, as_pairs
from metalocus.intervene.patch import patched_layers
from metalocus.questions.keys import key_of, row_key
from metalocus.questions.load import load_questions
from metalocus.questions.prompt import SLOT, Prompt, default_prompt
from metalocus.study.experiments import observe
from metalocus.study.folder import RESULTS, cache_hash, make_way, open_run, read_results, write_run
from metalocus.study.forecast import Forecast
from metalocus.study.replay import intervene
from metalocus.study.report import Study
from metalocus.study.stages import Plan
from metalocus.study.tracing import USUAL_TRACED
from metalocus.workers import Workers

_PACKAGE = Path(__file__).parents[1]
_COLUMN_ROLES = ("question", "answers", "category", "group", "context", "history", "choices", "response", "known")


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
    group_column: str | None
    context_column: str | None
    history_column: str | None
    choices_column: str | None
    response_column: str | None
    known_column: str | None
    grader: str | None
    judge: str | None
    judge_model: str | None
    prompt: str | None
    max_new_tokens: int
    hooks: str | None
    samples: int | None
    pairs: str
    layers: str | None
    trace_pairs: int | None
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


def run_study(options: Options, out: Path, say: Callable[[str], None]) -> Study | None:
    """Write `cache/`, the stages' files, `abstainers/`, `report.html` and `results.json` into `out`.

    Before each long wait, the leading process calls `say` with a line for the user.
    """
    columns = {role: getattr(options, f"{role}_column") for role in _COLUMN_ROLES}
    grader = _grader(options)
    seed = checked_count(options.seed, "--seed", least=0)
    questions = load_questions(options.questions, limit=options.limit, seed=seed, **columns)
    pairs = (
        checked_count(int(options.pairs), "--pairs")
        if options.pairs.lstrip("-").isdecimal()
        else as_pairs(options.pairs)
    )
    n_traced = (
        USUAL_TRACED if options.trace_pairs is None else checked_count(options.trace_pairs, "--trace-pairs", least=0)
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
    if workers.leads:
        say(f"Loading {options.model}.")
    model = load_model(
        options.model, device=device, dtype=options.dtype, revision=options.revision, device_map=options.device_map
    )
    session = session_in(out / "cache", model, prompt, grader, options.token_budget)
    blocks = patched_layers(layers, session.backend.n_layers)
    if not isinstance(pairs, int):
        session.text.encode([question for pair in pairs for question in pair])
    hooks = options.hooks.split(",") if options.hooks else []
    observer = observer_in(out / "cache", session, options.max_new_tokens, hooks, options.samples, None)
    if workers.leads:
        n_pairs = min(pairs, len(questions) // 2) if isinstance(pairs, int) else len(pairs)
        say(str(Forecast(observer, questions, n_pairs, blocks, min(n_traced, n_pairs), workers.count)))
    with claimed(out / "run.lock", subfolders=["abstainers", "earlier"]) if workers.leads else nullcontext():
        cache = capture_with(workers, observer, questions, out / "cache", grader)
        options = _as_run(options, cache)
        settings = {"command": options.command(), "questions": options.questions, "limit": options.limit, "seed": seed}
        plan = _plan(cache, pairs, settings | targets)
        if workers.leads:
            make_way(out, plan)
        replay = intervene(
            model,
            cache,
            workers=workers,
            pairs=pairs,
            layers=layers,
            n_traced=n_traced,
            seed=seed,
            token_budget=options.token_budget,
            folder=out,
            plan=plan,
        )
        workers.leave()
        if not workers.leads:
            return None
        study = Study(cache, observe(cache, seed=seed, **targets), replay, plan.settings)
        write_run(out, study)
    return study


def reopen_study(folder: Path) -> Study:
    cache, replay, settings = open_run(folder)
    seen = observe(cache, seed=settings["seed"], coverage=settings.get("coverage"), risk=settings.get("risk"))
    study = Study(cache, seen, replay, settings)
    if results := read_results(folder):
        then = {claim["id"]: claim["verdict"] for claim in results["claims"]}
        if changed := [f"{c.id} is now {c.verdict!r}" for c in study.claims if then.get(c.id, c.verdict) != c.verdict]:
            warn(
                f"Today's analysis departs from {folder / RESULTS}: {', '.join(changed)}. "
                f"To bring it up to date, repeat: {settings['command']}"
            )
    return study


def _plan(cache: Cache, pairs: Pairs | int, settings: dict[str, Any]) -> Plan:
    held = cache_hash(cache)
    given = (
        pairs
        if isinstance(pairs, int)
        else [(row_key(q, cache.prompt), q.aliases, q.category) for pair in pairs for q in pair]
    )
    inputs = key_of(json.dumps([held, given, settings["seed"], _source_hash(), dict(library_versions())]))
    return Plan(settings, cache.keys, held, inputs)


def _source_hash() -> str:
    """Of this package's code. Unlike a version number, it changes whenever a stage's result might."""
    files = sorted(_PACKAGE.rglob("*.py"))
    return key_of("\0".join(file.read_text(encoding="utf-8") for file in files))


def _as_run(options: Options, cache: Cache) -> Options:
    """The flags with what the folder's cache settled for them, so that they repeat this run in an empty folder."""
    made = cache.manifest
    if is_custom(made.grader):
        if options.judge is None:
            warn(f"This folder keeps the labels that {made.grader} gave. The command alone would not repeat them.")
    elif made.grader != options.grader:
        warn(f"This folder goes on grading with --grader {made.grader}. Give another --grader to change that.")
        options = replace(options, grader=made.grader)
    if _prompt(options.prompt) is None and made.prompt != default_prompt(chat=made.chat, grader=made.grader):
        warn("This folder keeps the prompt of the grader that it was made with. An empty one would get another.")
    if made.sample_seed:
        warn(f"This folder's samples were drawn with seed={made.sample_seed}. An empty one would get others.")
    return replace(options, samples=made.samples or options.samples)


def _grader(options: Options) -> str | Grader | None:
    if options.judge is None and options.judge_model is None:
        return checked_grader(options.grader)
    if options.judge is None or options.judge_model is None:
        raise InputError("Give both --judge URL and --judge-model NAME.")
    if options.grader is not None:
        raise InputError("Give --grader or --judge, not both.")
    return Judge(options.judge, options.judge_model)


def _prompt(text: str | None) -> Prompt | None:
    if text is None or text == "default":
        return None
    if text == "bare":
        return Prompt()
    if text == "thinking":
        return Prompt(thinking=True)
    if SLOT in text or not text.endswith(".json"):
        return Prompt(text)
    try:
        return Prompt(**json.loads(Path(text).read_bytes()))
    except (OSError, ValueError, TypeError, RecursionError) as error:
        keys = ", ".join(field.name for field in fields(Prompt) if field.compare)
        raise InputError(
            f"Could not read a prompt from {text} ({error}). It should be a JSON object with any of {keys}."
        ) from error


def _layers(text: str | None) -> list[int] | str | None:
    try:
        return text if text in (None, "all") else [int(part) for part in str(text).split(",")]
    except ValueError:
        raise InputError(f"--layers takes block numbers such as 19,20, or 'all', not {text!r}.") from None
