"""A run's folder agrees with its results.json or says that it does not, and a finished stage is not repeated."""

import io
import json
import shlex
import shutil
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

import metalocus as ml
from metalocus.cli import app
from metalocus.study.folder import open_abstainer, open_run

FORMAT_1 = Path(__file__).parents[1] / "fixtures/format-1"


def command(*words, charset="utf-8"):
    result = CliRunner(charset=charset).invoke(app, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def results(out):
    return json.loads((out / "results.json").read_text(encoding="utf-8"))


@pytest.fixture(scope="module")
def finished(model, folder, tmp_path_factory):
    """The flags of a small run, and its folder."""
    root, texts = tmp_path_factory.mktemp("run"), [f"What is {i} {'x' * (i % 3)}?" for i in range(100)]
    frame = ml.capture(model, texts, prompt=ml.Prompt(), max_new_tokens=2).frame
    spoken = frame[frame.answer.str.contains("[a-z]{2}")].head(24)
    rows = [
        {"question": row.question, "answer": row.answer if i % 2 else f"no{i}", "family": i}
        for i, row in enumerate(spoken.itertuples())
    ]
    (root / "questions.json").write_text(json.dumps(rows))
    flags = ["run", "--model", folder("qwen2"), "--questions", root / "questions.json", "--group-column", "family"]
    flags += ["--prompt", "bare", "--max-new-tokens", 2, "--pairs", 3]
    printed = command(*flags, "--out", root / "out", charset="cp1252")
    return flags, root / "out", printed


@pytest.fixture
def out(finished, tmp_path):
    return shutil.copytree(finished[1], tmp_path / "out")


def test_the_group_column_is_stored_and_a_cp1252_console_changes_no_file(finished):
    _, out, printed = finished
    assert ml.Cache.open(out / "cache").frame.group.tolist() == list(map(str, range(24)))
    evidence = next(claim["evidence"] for claim in results(out)["claims"] if "−" in claim["evidence"])
    assert evidence.replace("−", "-") in " ".join(printed.split())


def test_a_resumed_run_does_not_patch_again(finished, out, monkeypatch):
    shutil.rmtree(out / "abstainers")
    for name in ("results.json", "report.html"):
        (out / name).unlink()
    monkeypatch.setattr("metalocus.study.replay.patch_with", lambda *_: pytest.fail("patched again"))
    command(*finished[0], "--out", out)
    assert results(out) == results(finished[1])
    assert not (out / "earlier").exists()


@pytest.mark.parametrize("flags", [["--layers", 0], ["--pairs", 2]])
def test_another_command_patches_anew_and_its_interruption_leaves_no_stale_results(flags, finished, out, monkeypatch):
    def interrupt(*_):
        raise MemoryError

    monkeypatch.setattr("metalocus.study.replay.patch_with", interrupt)
    with pytest.warns(ml.MetalocusWarning, match="They are now in"), pytest.raises(MemoryError):
        command(*finished[0], *flags, "--out", out)
    assert not {"results.json", "report.html", "abstainers"} & {path.name for path in out.iterdir()}
    assert results(next(out.glob("earlier/*"))) == results(finished[1])


def test_changed_source_code_patches_anew(finished, out, monkeypatch, tmp_path):
    source = shutil.copytree(Path(ml.__file__).parent, tmp_path / "source", ignore=shutil.ignore_patterns("*.pyc"))
    monkeypatch.setattr("metalocus.study.run._PACKAGE", source)
    monkeypatch.setattr("metalocus.study.replay.patch_with", lambda *_, **__: 1 / 0)
    command(*finished[0], "--out", out)
    with (source / "sites.py").open("a") as file:
        file.write("# changed")
    with pytest.warns(ml.MetalocusWarning, match="They are now in"), pytest.raises(ZeroDivisionError):
        command(*finished[0], "--out", out)


def test_a_rerun_equals_a_fresh_run_and_clears_what_a_kill_left(finished, out, tmp_path):
    """The folder was regraded, and the user has since blanked gold answers and other columns."""
    ml.Cache.regrade(out / "cache", "exact")
    rows = json.loads((finished[1].parent / "questions.json").read_text())
    rows = [{"question": row["question"], "answer": row["answer"] if i > 3 else ""} for i, row in enumerate(rows)]
    (tmp_path / "blanked.json").write_text(json.dumps(rows))
    flags = [*finished[0][:3], "--questions", tmp_path / "blanked.json", *finished[0][7:], "--trace-pairs", 0]
    for name in ("report.html", "abstainers/probe.safetensors", "cache/manifest.json", "cache/shards/a.parquet"):
        (out / f"{name}.123.partial").touch()
    (out / "my notes.partial").touch()

    with pytest.warns(ml.MetalocusWarning, match="goes on grading with --grader exact"):
        command(*flags, "--out", out)
    command(*shlex.split(results(out)["run"]["command"])[1:], "--out", tmp_path / "fresh")
    assert results(out) == results(tmp_path / "fresh")
    assert ml.Cache.open(out / "cache").frame.known.isna().tolist() == [True] * 4 + [False] * 20
    assert [file.name for file in out.rglob("*.partial")] == ["my notes.partial"]


def test_a_cache_may_grow_but_not_change_under_its_results(out, model):
    options = {"prompt": ml.Prompt(), "max_new_tokens": 2, "path": out / "cache"}
    ml.capture(model, ["Who is new?"], **options)
    cache = open_run(out)[0]
    assert len(cache) == 24
    ml.capture(model, [ml.Question(cache.questions[0].text, ["corrected"])], **options)
    with pytest.raises(ml.MetalocusError, match="no longer the one that its results came from"):
        command("report", out)


@pytest.mark.filterwarnings("ignore:.*graded by the rules")
@pytest.mark.parametrize("name", ["replay.parquet", "results.json", "cache", "abstainers"])
@pytest.mark.parametrize("into_format", [1, 2])
def test_a_part_of_another_run_is_refused(name, into_format, out, finished, tmp_path):
    source, target = (FORMAT_1, out) if into_format == 2 else (out, shutil.copytree(FORMAT_1, tmp_path / "old"))
    read = (lambda: open_abstainer(target, "entropy")) if name == "abstainers" else (lambda: open_run(target))
    read()
    if (source / name).is_dir():
        shutil.rmtree(target / name)
    (shutil.copytree if (source / name).is_dir() else shutil.copy)(source / name, target / name)
    with pytest.raises(ml.MetalocusError, match=r"(?i)repeat"):
        read()


def test_a_report_warns_when_todays_verdict_is_not_the_stored_one(out):
    stored = results(out)
    stored["claims"][0]["verdict"] = "another"
    (out / "results.json").write_text(json.dumps(stored))
    with pytest.warns(ml.MetalocusWarning, match="departs from .* entropy is now"):
        command("report", out)


def test_every_result_prints_on_cp1252_and_keeps_its_own_text(finished, model, monkeypatch):
    cache, replay, _ = open_run(finished[1])
    cache = cache.relabel("known", names=("知", "不知"))
    abstainer = ml.fit_abstainer(cache[:12], "kl_score")
    results = [ml.entropy_test(cache), replay.patch, abstainer.evaluate(cache[12:])]
    others = [cache, abstainer, replay.patch.effect, ml.show_attention(model, "日本?", [(0, 0)])]
    stream = io.TextIOWrapper(io.BytesIO(), encoding="cp1252", write_through=True)
    monkeypatch.setattr(sys, "stdout", stream)
    for result in results:
        print(result, repr(result), result.finding, f"{result.finding}", *result.caveats)
    print(*others, others)
    assert "\\u77e5" in stream.buffer.getvalue().decode("cp1252")
    assert "知" in results[0].finding
    assert "知" in results[0].html()
