"""An analysis reads the position that it is given, and only the blocks that have what it reads."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.stats import mannwhitneyu

import metalocus as ml
from tests import synthetic

KNOWN = synthetic.labels(120)


def at_the_subject(tensors):
    for name in [name for name in tensors if name.startswith("answer/")]:
        tensors[name.replace("answer", "subject")] = np.roll(tensors[name], 1, axis=0)
    tensors["subject/blocks.2.hook_resid_post"][KNOWN, 3] += 5


@pytest.fixture(scope="module")
def cache():
    return synthetic.cache(KNOWN, edit=at_the_subject)


def test_variance_is_swept_where_it_is_asked_for(cache):
    sweep, states = ml.variance_sweep(cache, position="subject"), cache.resid(2, position="subject").double().numpy()
    row, variance = sweep.frame.query("layer == 2").iloc[0], states.var(axis=1, ddof=1)
    assert (sweep.locus, ml.variance_sweep(cache).locus) == ([2], [])
    assert "variance at the subject differs" in sweep.finding
    assert "higher for known questions at block 2" in sweep.finding
    assert row.u == mannwhitneyu(variance[KNOWN], variance[~KNOWN]).statistic
    assert row.known_mean == pytest.approx(variance[KNOWN].mean())
    assert row.known_norm == pytest.approx(np.linalg.norm(states[KNOWN], axis=1).mean())
    assert ml.variance_sweep(cache, position="last").frame.equals(ml.variance_sweep(cache).frame)


def test_a_probe_and_its_direction_read_any_position(cache):
    there, usual = (ml.probe_sweep(cache, layers=[1, 2], **options) for options in ({"position": "subject"}, {}))
    assert there.frame.query("passes")[["layer", "position"]].to_numpy().tolist() == [[2, "subject"]]
    assert "from unknown ones at the subject. At the subject, it does best at block 2" in there.finding
    assert not usual.frame.passes.any()
    assert there.direction(2, position="subject").argmax() == 3
    assert torch.allclose(there.direction(2, position="subject"), usual.direction(2, position="subject"), atol=1e-4)
    assert torch.equal(usual.direction(2, position="last"), usual.direction(2))
    with pytest.raises(ml.MetalocusError, match="position='subject'"):
        there.direction(2)
    assert len(ml.probe_sweep(cache, layers=[2], position=["subject", "last", "prompt", "answer"]).plot().data) > 3


def test_the_token_at_a_position_does_not_pass_for_knowledge():
    rng = np.random.default_rng(0)
    token, vectors = rng.integers(8, size=200), rng.normal(size=(8, 16))

    def edit(tensors):
        for name in [name for name in tensors if name.startswith("answer/")]:
            noise = 0 if name.endswith("resid_pre") else tensors[name]
            tensors[name.replace("answer", "subject")] = (vectors[token] + noise) * (1 + token[:, None] % 2)

    cache = synthetic.cache(rng.random(200) < np.where(token % 2, 0.85, 0.15), edit=edit)
    variance, probes = ml.variance_sweep(cache, position="subject"), ml.probe_sweep(cache, position="subject")
    assert variance.frame.paper_locus.all()
    assert probes.frame.auroc.min() > 0.7
    assert not variance.locus
    assert not probes.frame.passes.any()


@pytest.mark.parametrize("analysis", [ml.variance_sweep, ml.probe_sweep])
@pytest.mark.parametrize(
    ("position", "words"), [("all", "must be one of"), (3, "must be one of"), ("thought", "thinking")]
)
def test_a_position_that_the_cache_lacks_is_refused(analysis, position, words, cache):
    with pytest.raises(ml.MetalocusError, match=words):
        analysis(cache, position=position)


def hybrid(without):
    """A cache with attention's outputs, in which the blocks `without` attention hold NaN."""
    outputs = [f"blocks.{block}.hook_attn_out" for block in range(6)]

    def edit(tensors):
        tensors["attention/locality"][KNOWN, 5, 1] += 0.03
        tensors["attention/locality"][:, without] = np.nan
        for block in without:
            tensors[f"prompt/{outputs[block]}"][:] = tensors[f"answer/{outputs[block]}"][:] = np.nan

    made = synthetic.manifest()
    return synthetic.cache(KNOWN, edit=edit, made=replace(made, sites=made.sites + outputs))


def test_a_hybrid_is_analysed_at_the_blocks_that_have_attention():
    cache, whole = hybrid([0, 1, 3, 4]), ml.head_locality(hybrid([])).frame.query("layer in (2, 5)")
    result = ml.head_locality(cache)
    assert result.frame[["layer", "head", "r_beyond"]].to_numpy() == pytest.approx(
        whole[["layer", "head", "r_beyond"]].to_numpy()
    )
    assert (result.most_different[0], result.most_global[0]) == ((5, 1), (2, 0))
    assert "attention only at blocks 2, 5" in result.finding
    assert result.plot().layout.yaxis.ticktext == (2, 5)
    for sweep in (ml.variance_sweep(cache), ml.probe_sweep(cache, position="prompt")):
        assert sweep.frame.query("kind == 'attn_out'").layer.tolist() == [2, 5]
        assert "4 sites are left out" in " ".join(sweep.caveats)
    assert np.isfinite(ml.fit_abstainer(cache, "probe", coverage=0.5).score(cache)).all()
    with pytest.raises(ml.MetalocusError, match="no attention"):
        ml.probe_sweep(cache, layers=["blocks.0.hook_attn_out"])


def test_a_captured_hybrid_is_analysed_whole(folder):
    questions = [f"What is {i} {'x' * (i % 3)}?" for i in range(40)]
    cache = ml.capture(ml.load_model(folder("lfm2")), questions, max_new_tokens=2).relabel(np.arange(40) % 2 == 0)
    assert set(ml.head_locality(cache).frame.layer) == {1}
    assert set(ml.token_sweep(cache).frame.measure) == {"entropy", "locality"}


def test_a_model_with_no_attention_is_told_so():
    cache = hybrid(list(range(6)))
    with pytest.raises(ml.MetalocusError, match="No block of synthetic has attention"):
        ml.head_locality(cache)
    assert "no attention" in ml.token_sweep(cache).caveats[-1]
    assert [trace.name for trace in ml.show_tokens(cache, 0).plot().data] == ["entropy", "surprisal"]
