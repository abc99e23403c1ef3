from importlib.metadata import version

import numpy as np
import pytest
import torch

import metalocus as ml
from metalocus.capturing.session import Session
from tests import zoo
from tests.oracle import Oracle, Sites, entropy
from tests.parity import QUESTIONS

BARE = ml.Prompt()


@pytest.mark.parametrize("family", ["qwen2", "gpt2", "gemma2", "cohere", "granite", "opt", "bloom", "mpt"])
def test_the_lens_is_the_models_own_head_and_runs_no_block(family, folder):
    if family == "cohere" and version("transformer-lens").startswith("3."):
        pytest.skip("refused under TransformerLens 3")
    model, oracle, calls = ml.load_model(folder(family)), Oracle(folder(family)), []
    cache = ml.capture(
        model, [ml.Question(QUESTIONS[1], ["7"]), QUESTIONS[6]], prompt=ml.Prompt("{question}\n"), max_new_tokens=1
    )
    for block in model.blocks:
        block.register_forward_hook(lambda *_: calls.append(1))
    frame = ml.logit_lens(model, cache).frame
    assert not calls
    assert list(frame) == ["question", "layer", "entropy", "top_token", "gold_rank", "known"]
    assert frame.query("layer == 2").entropy.tolist() == pytest.approx(cache.frame.entropy.tolist(), abs=1e-4)
    assert frame.query("layer == 2").top_token.tolist() == cache.frame.first_token.tolist()
    assert frame.gold_rank[3:].isna().all()
    tokens = ml.to_tokens(model, QUESTIONS[1], cache.prompt)

    gold = Session(model, cache.prompt).text.first_tokens(["7"])
    for layer, resid in enumerate(oracle.run(tokens).resid):
        skipped = oracle.run(tokens, 2, lambda _, resid=resid: resid)
        assert frame.entropy[layer] == pytest.approx(skipped.entropy, abs=1e-4)
        assert frame.gold_rank[layer] == 1 + (skipped.logp > skipped.logp[gold].max()).sum()


def test_the_lens_finds_a_difference_only_where_there_is_one(model, folder):
    cache = ml.capture(model, [f"What is {n}?" for n in range(100, 160)], prompt=BARE, max_new_tokens=1)
    entropy = cache.frame.entropy
    assert "Entropy is higher for unknown" in ml.logit_lens(model, cache.relabel(entropy < entropy.median())).finding
    shuffles = (cache.relabel(np.random.default_rng(seed).random(60) < 0.5) for seed in range(20))
    assert sum("is higher" in ml.logit_lens(model, shuffled).finding for shuffled in shuffles) <= 2
    assert len(ml.logit_lens(model, QUESTIONS[:2]).frame) == 6
    with pytest.raises(ml.MetalocusError, match="another model"):
        ml.logit_lens(ml.load_model(folder("qwen2", seed=1)), cache)


@pytest.fixture(scope="module", params=["llama", "gpt2"])
def planted(request, tmp_path_factory):
    """A model in which neuron 7 of the last block writes, strongly, to a direction that no logit reads."""
    path = zoo.save(request.param, tmp_path_factory.mktemp("planted"))
    oracle = Oracle(path)
    norm = [module for module in oracle.model.modules() if "Norm" in type(module).__name__][-1]
    direction = torch.nn.functional.normalize(torch.tensor([1.0, -1.0] * 16), dim=0)
    with torch.no_grad():
        read, head = norm.weight * direction, oracle.model.lm_head.weight
        head -= torch.outer(head @ read, read) / read.square().sum()
        output = Sites(oracle).place("neuron", 2)[0].weight
        (output if request.param == "gpt2" else output.T)[7] = 25 * direction
    oracle.model.save_pretrained(path)
    return ml.load_model(path), oracle, norm


def test_the_ranking_is_the_variance_of_cosines(planted):
    model, oracle, norm = planted
    is_gpt2, weights = hasattr(norm, "bias"), Sites(oracle).place("neuron", 2)[0].weight.detach()
    weights, unembedding = weights if is_gpt2 else weights.T, (oracle.model.lm_head.weight * norm.weight).detach()
    if is_gpt2:
        weights, unembedding = (x - x.mean(1, keepdim=True) for x in (weights, unembedding))
    cosines = torch.cosine_similarity(weights[:, None], (unembedding - unembedding.mean(0))[None], dim=-1)
    found = ml.confidence_neurons(model)
    assert found.top(1) == [ml.Site("neuron", 2, 7)]
    assert np.allclose(found.frame.sort_values("unit").logit_variance, cosines.var(1, correction=0), atol=1e-5)
    assert "Weights alone confirm nothing" in found.finding


def test_the_frozen_norm_test_confirms_the_planted_neuron_and_no_other(planted, model):
    planted_model, oracle, _ = planted
    found, sites = ml.confidence_neurons(planted_model, QUESTIONS, k=1, prompt=BARE), Sites(oracle)
    prompts = [ml.to_tokens(planted_model, question, BARE)[0] for question in QUESTIONS]
    mean = torch.stack([sites.read(tokens, "neuron", 2)[-1, 7] for tokens in prompts]).mean()
    ablation = ("neuron", 2, lambda own: own[-1, 7].copy_(mean))
    changes = [entropy(sites.run(tokens, ablation)[-1]) - entropy(sites.run(tokens)[-1]) for tokens in prompts]
    assert found.frame.effect[0] == pytest.approx(np.abs(changes).mean(), abs=1e-4)
    assert found.frame.frozen_effect[0] == pytest.approx(0, abs=1e-4)
    assert "change entropy mostly through the final norm's scale" in found.finding
    assert "are not shown to act" in ml.confidence_neurons(model, QUESTIONS, k=3).finding


def test_the_lens_knows_another_model_in_half_precision(folder):
    own, other = (ml.load_model(folder("qwen2", **seed), dtype="bfloat16") for seed in ({}, {"seed": 1}))
    cache = ml.capture(own, QUESTIONS[:3], max_new_tokens=1)
    assert len(ml.logit_lens(own, cache).frame) == len(ml.logit_lens(ml.load_model(folder("qwen2")), cache).frame) == 9
    with pytest.raises(ml.MetalocusError, match=r"another model.*weights"):
        ml.logit_lens(other, cache)


def test_the_readouts_know_an_edited_model(model):
    edited = ml.edit(model, {ml.Site("resid_post", 2): lambda x: 2 * x})
    cache = ml.capture(edited, QUESTIONS[:3], max_new_tokens=1)
    assert len(ml.logit_lens(edited, cache).frame) == 9
    with pytest.raises(ml.MetalocusError, match="another model"):
        ml.logit_lens(model, cache)
    with pytest.raises(ml.MetalocusError, match="edited at L2 resid_post"):
        ml.confidence_neurons(edited, QUESTIONS)
