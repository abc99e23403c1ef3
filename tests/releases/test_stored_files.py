"""What users stored, and what a released README told them to type, keeps working."""

import json
import shutil
from pathlib import Path

import pytest

import metalocus as ml
from metalocus.abstain.scores import METHODS
from metalocus.study.run import reopen_study

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("run", sorted(ROOT.glob("tests/fixtures/format-*")), ids=lambda path: path.name)
def test_a_stored_run_opens_whole(run):
    """Each fixture was written once, by the release that brought its format. Never make one again."""
    expected, results = (json.loads((run / name).read_text()) for name in ("expected.json", "results.json"))
    cache = ml.Cache.open(run / "cache")
    assert cache.frame.answer.tolist() == expected["answers"]
    assert cache.resid(1, position="answer")[:, 0].tolist() == expected["resid"]
    assert cache.frame.known.sum() == results["run"]["n_known"]
    for method in METHODS:
        abstainer = ml.Abstainer.load(run / "abstainers" / f"{method}.safetensors")
        assert abstainer.score(cache).tolist() == pytest.approx(expected["scores"][method], abs=1e-4)
    assert reopen_study(run).claims[4].effect.value == pytest.approx(results["claims"][4]["effect"]["value"])


def test_a_format_1_cache_extends_and_its_abstainers_answer(model, tmp_path):
    run = shutil.copytree(ROOT / "tests/fixtures/format-1", tmp_path / "run")
    expected, before = json.loads((run / "expected.json").read_text()), ml.Cache.open(run / "cache")
    added = ml.capture(model, ["Who is new?"], prompt=before.prompt, max_new_tokens=2, path=run / "cache")
    after = ml.Cache.open(run / "cache")
    assert after.frame.answer.tolist() == [*expected["answers"], added.frame.answer[0]]
    assert after.frame.known[:-1].tolist() == before.frame.known.tolist()
    for method in METHODS:
        answered = ml.Abstainer.load(run / "abstainers" / f"{method}.safetensors").answer(model, before.questions)
        assert answered.score.tolist() == pytest.approx(expected["scores"][method], abs=1e-3)


def test_a_format_1_cache_goes_on_showing_the_text_alone(model, tmp_path):
    path = shutil.copytree(ROOT / "tests/fixtures/format-1/cache", tmp_path / "cache")
    before = ml.Cache.open(path)
    with pytest.warns(ml.MetalocusWarning, match="format 1"):
        asked = [ml.Question("Who is new?", context="A passage.")]
        added = ml.capture(model, asked, prompt=ml.Prompt(), max_new_tokens=2, path=path)
    assert added.frame.prompt_tokens[0] == ml.to_tokens(model, "Who is new?", before.prompt).shape[1]


def test_a_format_2_run_keeps_its_longer_tasks_and_answers(model):
    run = ROOT / "tests/fixtures/format-2"
    expected, cache = json.loads((run / "expected.json").read_text()), ml.Cache.open(run / "cache")
    assert [repr(question) for question in cache[[-1, 0, 1, 2]].questions] == expected["questions"]
    assert cache.tokens.token.tolist() == expected["tokens"]
    assert cache.manifest.grader == "alias"
    assert reopen_study(run).replay.carriers.cells.value.tolist() == pytest.approx(expected["heads"])
    for method in METHODS:
        abstainer = ml.Abstainer.load(run / "abstainers" / f"{method}.safetensors")
        answered = abstainer.answer(model, cache.questions, drift=abstainer.drift())
        assert answered.score.tolist() == pytest.approx(expected["scores"][method], abs=1e-3)


def test_a_certified_abstainer_of_two_prompts_keeps_its_certificate_and_answers(model):
    """Release 5a4c28d fitted it with risk=0.3, on questions with and without a passage."""
    fixtures = ROOT / "tests/fixtures"
    expected = json.loads((fixtures / "certified-5a4c28d.json").read_text())
    abstainer = ml.Abstainer.load(fixtures / "certified-5a4c28d.safetensors")
    assert abstainer.certified
    assert abstainer.threshold == expected["threshold"]
    questions = [ml.Question(text, context=context) for text, context in expected["questions"]]
    for prompt, then in zip(abstainer.prompts, expected["answers"], strict=True):
        answered = abstainer.answer(model, questions, prompt=prompt)
        assert answered.score.tolist() == pytest.approx(then["score"], abs=1e-3)
        assert answered.abstained.tolist() == then["abstained"]
        assert answered.answer.dropna().tolist() == then["answer"]


def test_a_format_3_abstainer_opens_whole():
    """Only abstainers have a format 3. This one was fitted on the format 2 cache."""
    fixtures = ROOT / "tests/fixtures"
    abstainer = ml.Abstainer.load(fixtures / "abstainer-format-3.safetensors")
    expected = json.loads((fixtures / "abstainer-format-3.json").read_text())
    assert abstainer.threshold == expected["threshold"]
    scores = abstainer.score(ml.Cache.open(fixtures / "format-2/cache"))
    assert scores.tolist() == pytest.approx(expected["scores"], abs=1e-4)


def test_the_example_of_a_released_readme_runs():
    model = ml.load_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    cache = ml.capture(model, ml.load_questions("facts", limit=300))
    assert "within" in str(ml.variance_sweep(cache))
    assert "block 20" in ml.patch_sweep(model, ml.make_pairs(cache, n=20))._repr_html_()


@pytest.mark.parametrize("run", sorted(ROOT.glob("tests/fixtures/format-*")), ids=lambda path: path.name)
def test_an_old_abstainer_that_is_saved_again_is_the_same(run, tmp_path):
    old, cache = ml.Abstainer.load(run / "abstainers/answer_probe.safetensors"), ml.Cache.open(run / "cache")
    old.save(tmp_path / "again")
    new = ml.Abstainer.load(tmp_path / "again")
    assert (str(new), new.threshold, new.score(cache).tolist()) == (str(old), old.threshold, old.score(cache).tolist())
    assert new.was_calibrated_for(ml.Question("Who?"))
    assert new.form_differences(ml.Question("Who?", history=[{"role": "system", "content": "Be odd."}]), ml.Prompt())
