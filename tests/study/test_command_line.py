import json
import os
import shlex
import socket
import subprocess
import sys

import pandas as pd
import pytest

import metalocus as ml
from metalocus.cli import main


@pytest.fixture
def cli(monkeypatch, capsys):
    def call(*words):
        """What the command printed, and its error if it failed."""
        monkeypatch.setattr(sys, "argv", ["metalocus", *map(str, words)])
        with pytest.raises(SystemExit) as ended:
            main()
        return capsys.readouterr().out, ended.value.code

    return call


@pytest.fixture(scope="module")
def flags(model, folder, tmp_path_factory):
    """A question file whose gold answers make the tiny model right about half the time."""
    texts = [f"What is {i} {'x' * (i % 3)}?" for i in range(60)]
    answers = ml.capture(model, texts, prompt=ml.Prompt(), max_new_tokens=3).frame.answer
    rows = [
        {"question": q, "answer": a if i % 2 and a else f"no{i}"}
        for i, (q, a) in enumerate(zip(texts, answers, strict=True))
    ]
    path = tmp_path_factory.mktemp("questions") / "questions.json"
    path.write_text(json.dumps(rows))
    small = ["--prompt", "bare", "--max-new-tokens", "3", "--pairs", "8", "--token-budget", "150"]
    return ["--model", str(folder("qwen2")), "--questions", str(path), *small]


def results(out):
    return json.loads((out / "results.json").read_text(), parse_constant=pytest.fail)


def test_run_report_ask_and_compare(cli, flags, tmp_path, monkeypatch):
    one, two = tmp_path / "one", tmp_path / "two"
    opened = []
    monkeypatch.setattr("typer.launch", opened.append)
    printed, error = cli("run", *flags, "--out", one)
    first = results(one)
    assert not error
    assert [claim["id"] for claim in first["claims"]] == ["entropy", "locality", "variance", "abstention", "patching"]
    assert all(c["found"][1:] in " ".join(printed.split()) and c["effect"]["low"] is not None for c in first["claims"])
    _loading, forecast, *ending, where = printed.splitlines()
    assert forecast.startswith("With 60 questions, this will take roughly")
    assert len(ending) < 26
    assert max(map(len, ending)) <= 100
    assert where.endswith(str(one / "report.html"))
    assert not opened

    cli(*shlex.split(first["run"]["command"])[1:], "--out", two, "--open")
    assert opened == [str(two / "report.html")]
    assert results(two) == first

    printed, _ = cli("ask", one, "Who?", "--method", "entropy")
    assert printed.startswith("Who?\n")
    assert "entropy score" in printed

    cli("run", *flags, "--limit", 40, "--out", two)  # its cache keeps all 60
    assert results(next(two.glob("earlier/*"))) == first
    monkeypatch.setattr("metalocus.study.run.load_model", None)
    (two / "report.html").unlink()
    cli("report", two)
    page = (two / "report.html").read_text()
    assert "40 questions put to" in page
    assert results(two)["claims"][4]["reason"][:60] in page

    printed, _ = cli("compare", one / "cache", two, "--out", tmp_path / "both.html")
    assert "Of 40 questions shared with one, two turns 0 from unknown to known and 0 the other way" in printed
    assert (tmp_path / "both.html").exists()


def test_with_no_known_answers_every_claim_says_why(cli, folder, tmp_path):
    _, error = cli("run", "--model", folder("qwen2"), "--limit", 8, "--max-new-tokens", 1, "--out", tmp_path)
    assert not error
    assert all(c["verdict"] == "not testable" and "0 known" in c["reason"] for c in results(tmp_path)["claims"])
    assert cli("report", tmp_path)[1] == 0
    assert "holds no abstainer" in cli("ask", tmp_path, "Who?")[1]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--questions", "missing.csv"], "missing.csv"),
        (["--layers", "9"], "no layer 9"),
        (["--layers", "deep"], "--layers"),
        (["--prompt", "no slot"], "{question}"),
        (["--pairs", "0"], "--pairs"),
        (["--risk", "20"], "--risk"),
        (["--dtype", "int4"], "dtype"),
        (["--device", "abacus"], "not a device"),
    ],
)
def test_bad_flags_give_one_message_before_any_work(words, message, cli, flags, tmp_path):
    _, error = cli("run", *flags, *words, "--out", tmp_path / "out")
    assert error.startswith("Error: ")
    assert message in error
    assert not (tmp_path / "out").exists()


def test_opening_a_cache_and_help_do_not_import_transformer_lens():
    script = (
        "import sys, metalocus as ml, metalocus.cli; assert 'torch' not in sys.modules;"
        "[getattr(ml, name) for name in ml.__all__]; ml.Cache.open('tests/fixtures/format-1/cache').frame;"
        "assert not {'transformer_lens', 'transformers'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


def in_two_processes(*words):
    """What a Python command prints under torchrun."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = ["torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    command = [sys.executable, "-m", *launch, *words]
    loopback = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False, env=os.environ | loopback)
    assert done.returncode == 0, done.stderr
    return done.stdout


JOIN_AND_LEAVE = """
import sys, weakref
import torch
import metalocus as ml
from metalocus.workers import Workers

workers = Workers.launched("cpu")
group = weakref.ref(torch.distributed.group.WORLD)
ml.capture(ml.load_model(sys.argv[1], device="cpu"), ["Who?"], prompt=ml.Prompt(), max_new_tokens=1)
workers.wait()
assert group() is not None
workers.leave()
print("freed" if group() is None else "held")
"""


def test_leaving_frees_the_process_group_whose_threads_could_abort_the_exit(folder, tmp_path):
    script = tmp_path / "join_and_leave.py"
    script.write_text(JOIN_AND_LEAVE)
    assert in_two_processes(script, folder("qwen2")).count("freed") == 2


def test_two_processes_resume_one_processs_run_and_agree_with_it(cli, flags, tmp_path):
    alone, shared = tmp_path / "alone", tmp_path / "shared"
    cli("run", *flags, "--out", alone)
    cli("run", *flags, "--out", shared)
    for file in [
        *sorted(shared.glob("cache/shards/*.parquet"))[2:],
        shared / "results.json",
        shared / "replay.parquet",
    ]:
        file.unlink()
    printed = in_two_processes("-m", "metalocus", "run", *flags, "--device", "cpu", "--out", shared)
    assert printed.count("this will take") == printed.count("report.html") == 1
    for read in (lambda out: ml.Cache.open(out / "cache").frame, lambda out: pd.read_parquet(out / "replay.parquet")):
        pd.testing.assert_frame_equal(read(shared), read(alone), atol=1e-4)
    assert [c["verdict"] for c in results(shared)["claims"]] == [c["verdict"] for c in results(alone)["claims"]]


def test_a_rerun_records_the_samples_that_its_folder_draws(cli, flags, tmp_path):
    small = [*flags, "--limit", 8, "--trace-pairs", 0, "--out", tmp_path]
    assert not cli("run", *small, "--samples", 3)[1]
    first = results(tmp_path)
    assert not cli("run", *small)[1]
    assert results(tmp_path) == first
    assert "--samples 3" in first["run"]["command"]
    assert len(ml.Cache.open(tmp_path / "cache").samples) == 24
