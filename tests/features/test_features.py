"""`Features` by itself, with no model."""

import copy
import pickle
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import metalocus as ml
from metalocus.sites import names_of
from tests.dictionaries import KINDS, Bare, sae, with_features_set

X = 3 * torch.randn(7, 32, generator=torch.Generator().manual_seed(1)) + 1


def set_everywhere(features, x, values, adds=False):
    tokens, units = np.repeat(np.arange(len(x)), len(values)), np.tile(list(values), len(x))
    return features.written(x, tokens, units, torch.tensor([*values.values()]).repeat(len(x)), adds=adds)


@pytest.mark.parametrize("kind", [*KINDS, "bare"])
def test_reading_and_setting_equal_the_autoencoders_own_and_leave_it_as_it_was(kind):
    dictionary = Bare() if kind == "bare" else sae(kind)
    before = dict(vars(dictionary))
    features = ml.Features(dictionary)
    assert (features.component, features.layer, features.width, len(features)) == ("resid_post", 1, 32, 48)
    activations, values = features.encode(X), {3: 2.0, int(features.encode(X)[0].argmax()): 0.0}
    edited = set_everywhere(features, X, values)
    assert vars(dictionary).keys() == before.keys()
    assert all(vars(dictionary)[name] is value for name, value in before.items())
    assert not activations.requires_grad
    assert not edited.requires_grad
    torch.testing.assert_close(activations, dictionary.encode(X).detach())
    torch.testing.assert_close(edited, with_features_set(dictionary, X, values), atol=1e-4, rtol=1e-4)


def test_a_dictionary_of_centred_weights_reads_centred_residuals():
    dictionary = sae(model_from_pretrained_kwargs={"center_writing_weights": True})
    centred = X - X.mean(dim=1, keepdim=True)
    torch.testing.assert_close(ml.Features(dictionary).encode(X), dictionary.encode(centred).detach())
    assert not torch.allclose(ml.Features(sae()).encode(X), dictionary.encode(centred))


@pytest.mark.parametrize("used_before", [False, True])
def test_a_dictionary_of_all_heads_takes_them_side_by_side(used_before):
    dictionary, by_head = sae(hook="blocks.2.attn.hook_z", config={"reshape_activations": "hook_z"}), X.view(7, 4, 8)
    if used_before:
        dictionary.encode(by_head)
    edited = set_everywhere(ml.Features(dictionary), X, {5: 1.5})
    torch.testing.assert_close(edited, with_features_set(dictionary, by_head, {5: 1.5}).flatten(1))


def test_a_dictionary_of_one_head_touches_that_head_alone():
    dictionary, expected = sae(hook="blocks.2.attn.hook_z", width=8, hook_head_index=2), X.clone()
    expected[:, 16:24] = with_features_set(dictionary, X[:, 16:24], {5: 1.5})
    torch.testing.assert_close(set_everywhere(ml.Features(dictionary), X, {5: 1.5}), expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_a_dictionary_computes_in_its_own_dtype(dtype):
    dictionary = sae("standard").to(dtype)
    torch.testing.assert_close(ml.Features(dictionary).encode(X), dictionary.encode(X).detach().float())
    torch.testing.assert_close(ml.Features(dictionary).rows([4]), dictionary.W_dec[4:5].detach().float())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_a_huge_bias_does_not_blur_the_rows(dtype):
    """Gemma 3's residual stream has numbers in the ten thousands, and so has the bias of a dictionary for it."""
    published, bare = sae("without b_dec"), Bare()
    published.b_dec.data[3] = 3e4
    bare.reader, bare.writer = bare.reader.to(dtype), bare.writer.to(dtype)
    bare.decode = lambda activations: activations @ bare.writer + published.b_dec
    for dictionary, rows in ((published.to(dtype), published.W_dec), (bare, bare.writer)):
        torch.testing.assert_close(ml.Features(dictionary).rows(range(48)), rows.detach().float(), atol=5e-3, rtol=0)


@pytest.mark.parametrize("kind", ["layer_norm", "directions"])
def test_a_function_of_a_whole_dictionary_sets_each_feature(kind):
    features = ml.Features(X[:5] + 4, "resid_post", 1) if kind == "directions" else ml.Features(sae(kind, size=5))
    values = dict(enumerate([0.0, 1.0, 2.0, 0.0, 4.0]))
    edited = features.replaced(X, None, 5, torch.tensor([*values.values()]).expand(7, 5))
    if kind == "directions":
        torch.testing.assert_close(edited @ features.rows(range(5)).T, torch.tensor([[*values.values()]] * 7))
    else:
        torch.testing.assert_close(edited, with_features_set(sae(kind, size=5), X, values))


def test_a_direction_can_be_pickled():
    site = ml.Features(X, "resid_post", 1)[2]
    again = pickle.loads(pickle.dumps(site))
    assert again == site
    assert torch.equal(set_everywhere(again.component, X, {2: 0.0}), set_everywhere(site.component, X, {2: 0.0}))


@settings(max_examples=25)
@given(st.integers(0, 99), st.integers(1, 6), st.booleans())
def test_zeroing_directions_projects_out_their_span(seed, count, repeats):
    vectors = np.random.default_rng(seed).normal(size=(count, 32)) + 2  # far from orthogonal
    features = ml.Features(np.vstack([vectors, -3 * vectors[: int(repeats)]]), "resid_post", 0)
    basis = torch.linalg.qr(torch.from_numpy(vectors).T).Q.float()
    edited = set_everywhere(features, X, dict.fromkeys(range(len(features)), 0.0))
    torch.testing.assert_close(edited, X - X @ basis @ basis.T, atol=1e-4, rtol=1e-4)


def test_a_direction_is_read_and_raised_along_its_unit_vector():
    vector = torch.arange(32.0)
    features, unit = ml.Features(vector, "mlp_out", 2), vector / vector.norm()
    torch.testing.assert_close(features.encode(X)[:, 0], X @ unit)
    torch.testing.assert_close(set_everywhere(features, X, {0: 2.0}, adds=True), X + 2 * unit)


def test_sites_have_plain_names_and_show_their_dictionary_only_beside_another():
    first, vectors = Bare(), torch.eye(32)
    made = [ml.Features(first), ml.Features(Bare(seed=1)), ml.Features(Bare("blocks.1.hook_mlp_out"))]
    made += [ml.Features(own, name, 1) for own in (vectors, -vectors) for name in ("resid_post", "mlp_out")]
    sites = [features[3] for features in made] + [ml.Site("neuron", 1, 3)]
    assert len(set(sites)) == len(set(names_of(sites))) == len(sites)
    assert {ml.Features(first)[3], ml.Features(vectors.numpy(), "resid_post", 1)[np.int64(3)]} <= set(sites)
    moved = sites[0].at("subject")
    assert (moved.layer, moved.unit, moved.position, moved.at("last")) == (1, 3, "subject", sites[0])
    assert repr(moved) == "L1 feature 3@subject"
    alone = [moved, made[0][4], sites[3], sites[-1]]
    assert names_of(alone) == ["L1 feature 3", "L1 feature 4", "L1 direction 3", "L1N3"]
    assert names_of(sites[:2])[0] == f"L1 feature 3 ({made[0].tag})"
    assert repr(made[0]) == f"Features: 48 features of L1 resid_post ({made[0].tag})"


def test_encoding_takes_few_tokens_at_a_time():
    features = ml.Features(Bare(width=4, size=100_000))
    assert max(chunk.numel() for chunk in features.encode_in_chunks(torch.ones(100, 4))) <= 2**22


class Normalising(Bare):
    def encode(self, x):
        self.size = x.norm(dim=-1, keepdim=True)
        return super().encode(x / self.size)

    def decode(self, activations):
        return super().decode(activations) * self.size


class Curved(Bare):
    def decode(self, activations):
        return super().decode(activations).tanh()


class OfAnyWidth(Bare):
    encode = decode = staticmethod(torch.relu)


def transcoder():
    sae_lens = pytest.importorskip("sae_lens")
    config = sae_lens.TranscoderConfig(
        d_in=8, d_sae=16, d_out=8, apply_b_dec_to_input=False, metadata=sae().cfg.metadata
    )
    return sae_lens.Transcoder(config)


def in_training():
    sae_lens = pytest.importorskip("sae_lens")
    config = sae_lens.BatchTopKTrainingSAEConfig(d_in=32, d_sae=64, k=4, metadata=sae().cfg.metadata)
    return sae_lens.BatchTopKTrainingSAE(config)


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda: ml.Features(transcoder()), "transcoder"),
        (lambda: ml.Features(in_training()), "save_inference_model"),
        (lambda: ml.Features(Normalising()), "normalize_activations"),
        (lambda: ml.Features(Curved()), "one fixed row for each feature"),
        (lambda: ml.Features(OfAnyWidth()), "Set its cfg.d_in"),
        (lambda: ml.Features(Bare("blocks.1.hook_resid_mid")), "cannot read or edit"),
        (lambda: ml.Features(Bare("hook_embed")), "cannot read or edit"),
        (lambda: ml.Features(Bare(None)), "hook_name"),
        (lambda: ml.Features(Bare(), "mlp_out", 1), "was trained on block 1's resid_post"),
        (lambda: ml.Features(SimpleNamespace()), "Features takes"),
        (lambda: ml.Features(torch.ones(2, 4)), "no place"),
        (lambda: ml.Features(torch.ones(2, 4), "stream", 1), "no component"),
        (lambda: ml.Features(torch.ones(2, 4), "resid_post", -1), "layer"),
        (lambda: ml.Features(torch.ones(2, 2, 4), "resid_post", 1), "shape"),
        (lambda: ml.Features("words", "resid_post", 1), "must be numbers"),
        (lambda: ml.Features([[1, 2], [0, 0]], "resid_post", 1), "Direction 1 is all zeros"),
        (lambda: ml.Features([1, float("nan")], "resid_post", 1), "NaN"),
        (lambda: ml.Features(Bare())[48], "no feature 48.*0 to 47"),
        (lambda: ml.Features(Bare())[-1], "no feature -1"),
        (lambda: ml.Features(Bare())[1.5], "no feature 1.5"),
        (lambda: ml.Site(ml.Features(Bare()), 2, 0), "belong to block 1"),
        (lambda: ml.Features(Bare())[0].at("middle"), "no position"),
        (lambda: ml.Features(Bare()).encode(torch.ones(2, 16)), "width of 32.*width of 16"),
    ],
)
def test_bad_input_is_refused_with_its_cause(mistake, words):
    with pytest.raises(ml.MetalocusError, match=words):
        mistake()


@pytest.mark.parametrize(
    ("hook", "place"),
    [
        ("model.layers.7", ("resid_post", 7)),
        ("blocks.3.hook_in", ("resid_pre", 3)),
        ("blocks.0.attn.hook_v", ("value", 0)),
    ],
)
def test_hooks_are_placed_under_each_librarys_name(hook, place):
    features = ml.Features(Bare(hook))
    assert (features.component, features.layer) == place


@pytest.mark.filterwarnings("error")
def test_a_poor_reconstruction_brings_a_warning_and_one_huge_token_decides_nothing():
    good = sae("without b_dec", size=64)
    with torch.no_grad():  # the positive and negative part of each number but the first
        good.W_dec.copy_(torch.cat([torch.eye(32), -torch.eye(32)]) * (torch.arange(32) > 0))
        good.W_enc.copy_(good.W_dec.T)
        good.b_enc.zero_(), good.b_dec.zero_()
    with_a_huge_token = torch.cat([1e4 * torch.eye(32)[:1], X])
    ml.Features(good).warn_if_poor(with_a_huge_token)
    poor = copy.deepcopy(good)
    poor.W_dec.data *= 0.1
    with pytest.warns(ml.MetalocusWarning, match="reconstruction .* is poor.*another model or site"):
        ml.Features(poor).warn_if_poor(with_a_huge_token)
    poor.cfg.normalize_activations = "expected_average_only_in"
    with pytest.warns(ml.MetalocusWarning, match="may not be folded"):
        ml.Features(poor).warn_if_poor(X)
