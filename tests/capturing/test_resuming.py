"""No lost work."""

import errno
import json
import multiprocessing
import os
import shutil
import signal
import time

import pandas as pd
import pytest
import torch

import metalocus as ml
from metalocus.capturing.observe import Observer
from metalocus.files import claimed

QUESTIONS = [ml.Question(f"What is {i} {'x' * (i % 5)}?", ["007"], "sums", extra={"entropy": i}) for i in range(48)]
OPTIONS = {"prompt": ml.Prompt(), "max_new_tokens": 4, "token_budget": 100}


def files(path):
    return {
        file.relative_to(path): file.read_bytes()
        for file in path.rglob("*")
        if file.is_file() and file.suffix != ".lock"
    }


def tables(path):
    return sorted(path.glob("shards/*.parquet"))


@pytest.fixture(scope="module")
def unbroken(model, tmp_path_factory):
    path = tmp_path_factory.mktemp("unbroken")
    ml.capture(model, QUESTIONS, path=path, **OPTIONS)
    assert len(tables(path)) >= 8
    return path


@pytest.fixture
def copied(unbroken, tmp_path):
    return shutil.copytree(unbroken, tmp_path / "moved")


@pytest.fixture
def computed(monkeypatch):
    """The questions that reach the model."""
    texts, original = [], Observer.__call__
    monkeypatch.setattr(
        Observer, "__call__", lambda self, jobs: texts.extend(job.question.text for job in jobs) or original(self, jobs)
    )
    return texts


def test_a_moved_read_only_cache_equals_one_in_memory(copied, model):
    for path in [*copied.rglob("*"), copied]:
        path.chmod(0o555)
    before = {path: path.stat().st_mtime_ns for path in [*copied.rglob("*"), copied]}
    opened, in_memory = ml.Cache.open(copied), ml.capture(model, QUESTIONS, **OPTIONS)
    pd.testing.assert_frame_equal(opened.frame, in_memory.frame)
    assert torch.equal(opened.resid(1, position="answer"), in_memory.resid(1, position="answer"))
    assert opened.frame.entropy_source.tolist() == list(range(48))
    assert before == {path: path.stat().st_mtime_ns for path in [*copied.rglob("*"), copied]}


def capture_in_child(model, path):
    torch.set_num_threads(1)
    ml.capture(model, QUESTIONS, path=path, **OPTIONS)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("moment", ["manifest.json", "shards/*.safetensors", 3])
def test_a_killed_capture_resumes_to_the_same_bytes(moment, unbroken, model, tmp_path, computed):
    child = multiprocessing.get_context("fork").Process(target=capture_in_child, args=(model, tmp_path))
    child.start()
    while child.is_alive() and not (len(tables(tmp_path)) >= moment if moment == 3 else any(tmp_path.glob(moment))):
        time.sleep(0.001)
    child.kill()
    child.join()
    assert child.exitcode == -signal.SIGKILL
    kept = sum(len(pd.read_parquet(file)) for file in tables(tmp_path))
    ml.capture(model, QUESTIONS, path=tmp_path, **OPTIONS)
    assert len(computed) == len(QUESTIONS) - kept
    assert files(tmp_path) == files(unbroken)


@pytest.mark.parametrize(
    ("fault", "seen"),
    [(OSError(errno.ENOSPC, "No space left on device"), ml.MetalocusError), (KeyboardInterrupt(), KeyboardInterrupt)],
)
def test_a_full_disk_or_an_interrupt_loses_one_batch(fault, seen, unbroken, model, tmp_path, monkeypatch):
    def fsync(_):
        if len(tables(tmp_path)) == 3:
            raise fault

    with monkeypatch.context() as patch, pytest.raises(seen):
        patch.setattr(os, "fsync", fsync)
        ml.capture(model, QUESTIONS, path=tmp_path, **OPTIONS)
    with pytest.warns(ml.MetalocusWarning, match="of its 48 questions"):
        assert 0 < len(ml.Cache.open(tmp_path)) < 48
    ml.capture(model, QUESTIONS, path=tmp_path, **OPTIONS)
    assert files(tmp_path) == files(unbroken)


@pytest.mark.parametrize("suffix", [".parquet", ".safetensors"])
@pytest.mark.parametrize(
    "damage", [lambda data: data[:100], lambda data: data[:-20] + bytes([data[-20] ^ 1]) + data[-19:]]
)
def test_a_damaged_shard_is_named_and_recomputed(suffix, damage, copied, unbroken, model, computed):
    file = tables(copied)[2].with_suffix(suffix)
    size = len(pd.read_parquet(tables(copied)[2]))
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(ml.MetalocusError, match=file.name):
        ml.variance_sweep(ml.Cache.open(copied).relabel([True, False] * 24))
    with pytest.warns(ml.MetalocusWarning, match=file.stem):
        ml.capture(model, QUESTIONS, path=copied, **OPTIONS)
    assert len(computed) == size
    assert files(copied) == files(unbroken)


def test_a_lost_shard_is_not_passed_over(copied):
    tables(copied)[0].unlink()
    with pytest.raises(ml.MetalocusError, match="shards are missing"):
        ml.Cache.open(copied)


def test_more_questions_extend_a_cache_and_fewer_lose_nothing(copied, model, computed):
    returned = ml.capture(model, ["Who?", QUESTIONS[5].text], path=copied, **OPTIONS)
    assert computed == ["Who?"]
    assert returned.frame.question.tolist() == ["Who?", QUESTIONS[5].text]
    assert ml.Cache.open(copied).questions == [*QUESTIONS, ml.Question("Who?")]


@pytest.mark.parametrize("change", ["model weights", "dtype", "prompt", "max_new_tokens", "hooks"])
def test_other_settings_are_refused_by_name(change, copied, unbroken, model, folder):
    if change in ("model weights", "dtype"):
        model = ml.load_model(folder("qwen2"), dtype="bfloat16" if change == "dtype" else None)
        next(model.blocks[1].mlp.parameters()).data[3, 3] += 1
    options = {"prompt": {"prompt": None}, "max_new_tokens": {"max_new_tokens": 5}, "hooks": {"hooks": ["mlp_out"]}}
    with pytest.raises(ml.MetalocusError, match=f"other settings: {change}"):
        ml.capture(model, QUESTIONS, path=copied, **OPTIONS | options.get(change, {}))
    assert files(copied) == files(unbroken)


def test_a_second_run_on_one_folder_is_turned_away(copied, model):
    with claimed(copied / "capture.lock"), pytest.raises(ml.MetalocusError, match="Another run"):
        ml.capture(model, ["Who?"], path=copied, **OPTIONS)


def test_a_users_own_file_is_not_overwritten(model, tmp_path):
    (tmp_path / "questions.parquet").write_text("mine")
    with pytest.raises(ml.MetalocusError, match="other data"):
        ml.capture(model, ["Who?"], path=tmp_path, **OPTIONS)
    assert (tmp_path / "questions.parquet").read_text() == "mine"


def test_unknown_keys_are_ignored_and_a_newer_format_says_to_upgrade(copied):
    manifest = json.loads((copied / "manifest.json").read_text())
    (copied / "manifest.json").write_text(json.dumps(manifest | {"later": 1}))
    assert len(ml.Cache.open(copied)) == 48
    (copied / "manifest.json").write_text(json.dumps({"format": 3}))
    with pytest.raises(ml.MetalocusError, match="Upgrade"):
        ml.Cache.open(copied)


def test_stored_size_does_not_grow_with_prompt_length(model, tmp_path):
    for name, question in {"short": "Who?", "long": "Who? " * 40}.items():
        ml.capture(model, [question], path=tmp_path / name, **OPTIONS)
    assert len({file.stat().st_size for file in tmp_path.rglob("*.safetensors")}) == 1


def test_a_hook_may_resume_its_own_cache_but_not_another_hooks(folder, tmp_path):
    model, strength = ml.load_model(folder("qwen2")), [1.0]
    model.add_hook("blocks.1.hook_resid_post", lambda resid, hook: resid + strength[0])
    for count in (1, 2):
        ml.capture(model, QUESTIONS[:count], path=tmp_path, **OPTIONS)
    strength[0] = 2.0
    with pytest.raises(ml.MetalocusError, match="hooks attached"):
        ml.capture(model, QUESTIONS[:3], path=tmp_path, **OPTIONS)
    assert len(ml.Cache.open(tmp_path)) == 2


def test_a_capture_that_finished_nothing_does_not_bind_its_folder(model, tmp_path):
    with pytest.raises(ml.MetalocusError, match="not called"):
        ml.capture(model, ["Why?"], path=tmp_path, hooks=["attn.hook_result"])
    ml.capture(model, ["Who?"], path=tmp_path, **OPTIONS)
    assert ml.Cache.open(tmp_path).frame.question.tolist() == ["Who?"]
