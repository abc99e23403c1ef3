"""Every script of benchmarks/ and experiments/ runs at a tiny size.

The scripts run in this process, in an empty folder. What they print is checked, but never a time.
"""

import importlib
import re
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

import pytest
import torch

from tests.views.browser import needs_chromium

ROOT = Path(__file__).parents[2]
FOLDERS = ("benchmarks", "experiments")
INTERVAL = r"-?\d\.\d+ \[-?\d\.\d+, -?\d\.\d+\]"


@dataclass(frozen=True)
class Run:
    """One call of a script's `main`. In `command` and `constants`, `{name}` is the path that conftest.py makes."""

    command: str
    prints: list[str]
    """Regular expressions."""
    writes: list[str] = field(default_factory=list)
    constants: dict = field(default_factory=dict)
    """Smaller values for the script's own constants, or by a dotted name for another module's."""
    marks: tuple = ()

    @property
    def script(self):
        return self.command.split()[0]


STUDY = "--models {chat_model} --limit 90 --results results"
RUNS = [
    Run(
        "benchmarks/abstention.py {cache} --transfer {other_cache} --risk 0.3",
        [rf"\| answer_probe \| {INTERVAL}", rf"fitted on the first cache \| {INTERVAL}", r"`probe` \| 30% \| \d of 5"],
    ),
    Run(
        "benchmarks/abstention.py {cache} --curve 40 80 --grader exact",
        ["Right: 40 by the stored labels, 40 by exact", rf"40 to 80 questions \| {INTERVAL}"],
    ),
    Run(
        "benchmarks/attribution.py --model {chat_model} --questions {questions}",
        [r"gpt2, logit_diff, head at all: r = -?\d", r"chat, entropy, mlp_out at each: r = -?\d", "every neuron in"],
        constants={"GPT2": "{gpt2}", "N_PAIRS": 2, "REPEATS": 1},
    ),
    Run(
        "benchmarks/decoding.py --rows 2 --repeats 1",
        [r"\| 2 \| `capture`, with locality .* \| [1-9][\d,]+ \|", r"\| 2 \| answers alone"],
        constants={"SHORT": 2, "LONG": 5, "N_LAYERS": 2},
    ),
    Run(
        "benchmarks/drift.py {cache} {other_cache}",
        [r"\d of 2 streams of 40 questions rang falsely", "After the switch"],
        constants={"STREAMS": 2},
    ),
    Run(
        "benchmarks/edges.py --model {gpt2} --pairs 2 --only cost agreement peer",
        ["262 edges on 2 pairs", r"r = -?\d.* on the 5 largest", "plain gradient, 262 edges", "patches, 4 edges"],
        constants={"N_CHECKED": 5, "REPEATS": 1},
    ),
    Run("benchmarks/edges.py --model {gpt2} --pairs 6 --only circuit", [r"target 0\.9, in .* circuit"]),
    Run(
        "benchmarks/escalation.py {cache} {cache} --out curves.csv",
        ["80 questions; the small model gets 50.0%, the large 50.0%", r"\| at random( \| 50.0%){3}"],
        writes=["curves.csv"],
    ),
    Run(
        "benchmarks/field.py {cache} --limit 30 --samples 2 --nli cross-encoder/nli-deberta-v3-xsmall",
        [rf"\| {score} \| {INTERVAL}" for score in ("probe", r"P\(True\)", "stated confidence", "self-consistency.*")],
    ),
    Run(
        "benchmarks/labels.py {judged_answers} --half both --meaning 4",
        [r"substring +4 +50\.0", r"alias +4 +75\.0", r"meaning +4 +100\.0"],
        constants={"metalocus.grading.meaning.DEFAULT_MODEL": "cross-encoder/nli-deberta-v3-xsmall"},
    ),
    Run(
        "benchmarks/null_rates.py --seeds 1",
        [
            "plain, planted +entropy 100.0%",
            "names, planted +probes 100.0%",
            "steering, planted +claimed 100.0%",
            "zipf",
        ],
    ),
    Run(
        "benchmarks/prompts.py --model {chat_model} --questions {questions} --limit 8",
        [r"\| bare \|", r"\| instruction \|", r"\| default \| .* \| ([1-8]) of \1 \|"],
    ),
    Run(
        "benchmarks/report.py --sizes 100",
        [r"\| 100 \| \d+ s \| [\d.]+ MB( \| [\d.]+ s){3}"],
        constants={"REPEATS": 1},
        marks=(needs_chromium,),
    ),
    Run(
        "benchmarks/samples.py --model {chat_model} --questions {questions} --limit 3 --samples 2 --batch-sizes 2",
        [r"\| capture \| .*%", r"\| generate, 2 at once \| .*%"],
    ),
    Run(
        "benchmarks/scale.py --model {chat_model} --questions {questions}",
        ["open 100 questions", "a probe of one block", "capture 4 questions to disk", "patch 3 pairs"],
        constants={"ANALYSED": [100], "CAPTURED": [4], "PATCHED": [2, 3]},
    ),
    Run(
        "benchmarks/sentences.py {factbench} {xquad} --model {chat_model} --out runs",
        [rf"XQuAD without it \| sentences \| 24 \| 4 \| {INTERVAL}", rf"bench \| paragraphs \| 30 \| 15 \| {INTERVAL}"],
        writes=["runs/Factbench/manifest.json"],
        constants={"RESAMPLES": 20},
    ),
    Run(
        "benchmarks/serving.py {cache} --servers metalocus --clients 1",  # the other servers are peers
        [r"\| metalocus \| 1 \| .* \| 3 of 3 \|", "answer_probe costs .* over 2 rounds"],
        constants={"REQUESTS": {1: 3}, "ROUNDS": 2, "TOGETHER": 2},
    ),
    Run(
        "benchmarks/speed.py --model {chat_model} --questions {questions} --limit 4",
        [r"patch, all blocks \| TransformerLens .* nats", r"generate.* 4 of 4 answers", r"\| capture \| .* s \| \d+%"],
        constants={"N_PAIRS": 2, "NEW_TOKENS": 3},
    ),
    Run(
        "benchmarks/tracing.py",
        ["each positions: .* by hand .* agreeing", "on 1 and 10 pairs", r"a prompt of \d+", r"by hand: .* 3\d of 32"],
        constants={
            "GPT2": "{gpt2}",
            "SMALL": "{chat_model}",
            "N_PAIRS": 1,
            "PROMPT_LENGTHS": [100],
            "ANSWER_LENGTHS": [3],
        },
    ),
    Run(
        f"experiments/entities.py {STUDY} --entities {{three_kinds}} --traced chat",
        ["chat, separation: done", "chat, projection: done", "chat, edges: "],
        writes=["results/entities/chat-edges.json"],
        constants={"study.FACTS": "{three_kinds}", "TRACED_KIND": "capital", "EDGES": 2, "RANDOM_DRAWS": 2},
    ),
    Run(
        "experiments/figures.py --out .",
        ["Wrote journey.png"],
        writes=["locus-map.png", "patching-by-block.png", "escalation.png"],
        marks=(needs_chromium,),
    ),
    Run(
        f"experiments/mechanism.py {STUDY}",
        ["chat, entropy_journey: ", "chat, ablate_heads: ", "chat, doubt: done"],
        writes=["results/mechanism/chat-neurons.json"],
        constants={"study.FACTS": "{three_kinds}", "RANDOM_DRAWS": 2},
    ),
    Run(
        f"experiments/paper.py {STUDY} --triviaqa {{questions}} --grader alias",
        ["report.html"],
        writes=[f"results/chat-{name}" for name in ("triviaqa.json", "all_blocks.csv", "second_prompt.csv")],
        constants={"study.FACTS": "{three_kinds}", "FACTS": "{three_kinds}", "SECOND_PROMPT": None},
    ),
    Run(
        "experiments/stills.py {run_folder} --out .",
        [],
        writes=["attention.png", "own-groups.png"],
        constants={"STEERED_BLOCK": 1, "save": lambda figure, path: figure.write_json(path)},  # figures.py tests `save`
    ),
    Run("experiments/tables.py --results {results}", [rf"\| Entropy r \|.* {INTERVAL}", "## Confidence neurons"]),
    Run(
        f"experiments/tasks.py {STUDY} --data {{task_files}} --tasks arc nq",
        ["arc .*80 questions", "nq .*90 questions"],
        writes=["results/chat-tasks.md"],
    ),
]


def test_every_script_is_run():
    sources = {path: path.read_text("utf-8") for folder in FOLDERS for path in (ROOT / folder).rglob("*.py")}
    imports = "\n".join(re.findall(r"^ *(?:from|import) .*", "\n".join(sources.values()), re.MULTILINE))
    scripts = {
        path for path, text in sources.items() if "__main__" in text or not re.search(rf"\b{path.stem}\b", imports)
    }
    assert scripts == {ROOT / run.script for run in RUNS}, "Add a new script to RUNS."


@pytest.fixture
def contained(monkeypatch, tmp_path):
    """A script runs in an empty folder, and leaves torch's settings and the checkout's files as they were."""
    status = ["git", "-C", ROOT, "status", "--porcelain", *FOLDERS, "data", "docs", "notebooks/figures"]
    before, n_threads = subprocess.check_output(status), torch.get_num_threads()
    monkeypatch.chdir(tmp_path)
    with torch.enable_grad():
        yield
    torch.set_num_threads(n_threads)
    assert subprocess.check_output(status) == before


@pytest.mark.usefixtures("contained")
@pytest.mark.filterwarnings("ignore::metalocus.MetalocusWarning")
@pytest.mark.parametrize("run", [pytest.param(run, id=run.script, marks=run.marks) for run in RUNS])
def test_the_script_runs(run, request, monkeypatch, capsys):
    def with_paths(text):
        return re.sub(r"\{(\w+)\}", lambda name: str(request.getfixturevalue(name[1])), text)

    monkeypatch.syspath_prepend((ROOT / run.script).parent)  # as `python FOLDER/SCRIPT.py` does
    module = run.script.removesuffix(".py").replace("/", ".")
    for name, value in run.constants.items():
        target = name if "." in name else f"{module}.{name}"
        monkeypatch.setattr(target, with_paths(value) if isinstance(value, str) else value)
    monkeypatch.setattr(sys, "argv", [with_paths(word) for word in run.command.split()])
    importlib.import_module(module).main()
    printed = capsys.readouterr().out
    assert [pattern for pattern in run.prints if not re.search(pattern, printed)] == [], printed
    assert all(Path(name).stat().st_size for name in run.writes)
