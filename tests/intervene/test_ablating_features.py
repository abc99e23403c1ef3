"""Features and directions in `ablate`, `generate`, `edit` and `activations`, against hooks on plain transformers."""

import numpy as np
import pytest
import torch

import metalocus as ml
from metalocus.backends.backend import Backend
from metalocus.intervene.controls import Coverage, random_sets, rank_p
from metalocus.intervene.feature_controls import feature_controls
from tests.dictionaries import Bare, sae, with_features_set
from tests.intervene.test_interventions import ASKED, BARE, answer, tokens_at
from tests.oracle import Oracle, Sites

pytestmark = pytest.mark.filterwarnings("ignore:The dictionary's reconstruction")

BRIEFLY = {"prompt": BARE, "max_new_tokens": 3}
SLANTED = torch.randn(3, 32, generator=torch.Generator().manual_seed(0)) + 1
UNIT = SLANTED / SLANTED.norm(dim=1, keepdim=True)
MANY = [f"Where is {first}{second} now?" for first in "XQZV" for second in "jkw"]


def assert_answers(result, model, oracle, visits):
    """`visits(tokens, question)` are the oracle's hooks for one question."""
    for row, question in zip(result.frame.itertuples(), ASKED, strict=True):
        tokens = ml.to_tokens(model, question, BARE)[0]
        assert (row.entropy, row.answer) == answer(oracle, tokens, visits(tokens, question))
    assert (result.frame.entropy - result.frame.baseline_entropy).abs().max() > 1e-3


def at(where, function):
    def visit(activation):
        activation[where] = function(activation[where])

    return visit


def read(model, oracle, component, layer, position):
    prompts = [ml.to_tokens(model, question, BARE)[0] for question in ASKED]
    whole = [Sites(oracle).read(tokens, component, layer) for tokens in prompts]
    return torch.cat([x[tokens_at(model, t, q, position)] for x, t, q in zip(whole, prompts, ASKED, strict=True)])


@pytest.mark.parametrize("family", ["qwen2", "gpt_neo"])
@pytest.mark.parametrize(("position", "how"), [("subject", "zero"), ("last", "mean"), ("all", "zero")])
def test_ablating_directions_replaces_their_span_through_the_answer(position, how, family, folder):
    model, oracle = ml.load_model(folder(family)), Oracle(folder(family))
    two, third = ml.Features(SLANTED[:2], "resid_post", 0), ml.Features(SLANTED[2], "resid_post", 0)
    sites = [site.at(position) for site in (*two, *third)]
    result = ml.ablate(model, ASKED, sites, how=how, n_random=2, **BRIEFLY)

    basis = torch.linalg.qr(SLANTED.T).Q
    goal = read(model, oracle, "resid_post", 0, position).mean(0) * (how == "mean")

    def visits(tokens, question):
        where = tokens_at(model, tokens, question, position)
        return [("resid_post", 0, at(where, lambda x: x + (goal - x) @ basis @ basis.T))]

    assert_answers(result, model, oracle, visits)
    assert result.random.groupby("draw").entropy.mean().nunique() == 2


@pytest.mark.parametrize("how", ["zero", "mean"])
def test_features_of_two_blocks_are_set_from_their_live_activations(how, model, oracle):
    places = {("mlp_out", 0): sae("layer_norm", "blocks.0.hook_mlp_out"), ("resid_post", 1): sae("rescaled top-k")}
    means = {place: own.encode(read(model, oracle, *place, "last")).mean(0).detach() for place, own in places.items()}
    chosen = {place: mean.topk(3).indices.tolist() for place, mean in means.items()}
    sites = [ml.Features(places[place])[unit] for place, units in chosen.items() for unit in units]
    result = ml.generate(model, ASKED, ablate=sites, how=how, n_random=1, **BRIEFLY)

    def setting(place):
        values = {unit: means[place][unit] * (how == "mean") for unit in chosen[place]}
        return lambda x: with_features_set(places[place], x, values)

    def visits(tokens, _):
        return [(*place, at(slice(len(tokens) - 1, None), setting(place))) for place in places]

    assert_answers(result, model, oracle, visits)


def test_steering_raises_a_feature_and_adds_a_directions_unit_vector(model, oracle):
    dictionary, directions = sae("constant_norm"), ml.Features(SLANTED, "attn_out", 0)
    steer = {ml.Features(dictionary)[7]: 4, directions[1].at("all"): torch.tensor(-2.0)}
    result = ml.generate(model, ASKED, steer=steer, n_random=2, **BRIEFLY)

    def raised(x):
        return with_features_set(dictionary, x, {7: dictionary.encode(x)[:, 7] + 4})

    def visits(tokens, _):
        onward = slice(len(tokens) - 1, None)
        return [("attn_out", 0, at(slice(None), lambda x: x - 2 * UNIT[1])), ("resid_post", 1, at(onward, raised))]

    assert_answers(result, model, oracle, visits)
    assert result.random.draw.nunique() == 2


def test_a_function_gets_a_features_activation_and_sets_it(model, oracle):
    dictionary = Bare("blocks.1.attn.hook_z")
    features, heads = ml.Features(dictionary), read(model, oracle, "head", 1, "all")
    unit = int(dictionary.encode(heads).mean(0).argmax())
    result = ml.generate(model, ASKED, edit={features[unit].at("all"): lambda x: 5 * x}, **BRIEFLY)

    def amplified(x):
        return with_features_set(dictionary, x, {unit: 5 * dictionary.encode(x)[:, unit]})

    assert_answers(result, model, oracle, lambda *_: [("head", 1, at(slice(None), amplified))])


def test_one_function_of_two_directions_makes_two_models(model):
    first, second = (ml.edit(model, {ml.Features(one, "resid_post", 1)[0]: torch.relu}) for one in SLANTED[:2])
    cache = ml.capture(first, ASKED, **BRIEFLY)
    with pytest.warns(ml.MetalocusWarning, match="other hooks or edits"):
        ml.generate(second, cache)


def test_a_finding_names_a_direction_and_its_position_in_words(model):
    first, second = ml.Features(SLANTED[:2], "resid_post", 1)
    for sites, words in (
        ([first], "L1 direction 0 is not"),
        ([first.at("subject"), second.at("subject")], "L1 direction 0, L1 direction 1 at the subject's last token is"),
        ([first.at(1), second], "L1 direction 0 at token 1, L1 direction 1 at the last token is"),
    ):
        assert f"mean-ablating {words}" in ml.ablate(model, ASKED, sites, n_random=0, **BRIEFLY).finding


def test_activations_of_features_are_the_encoders(model, oracle):
    dictionary = Bare()
    features = ml.Features(dictionary)
    sites = [features[5].at("all"), features[9].at("all"), ml.Site(features, 1, position="all")]
    found, expected = (
        ml.activations(model, ASKED, sites, prompt=BARE),
        dictionary.encode(read(model, oracle, "resid_post", 1, "all")),
    )
    for site, columns in zip(sites, ([5], [9], slice(None)), strict=True):
        torch.testing.assert_close(found[site], expected[:, columns], atol=1e-4, rtol=1e-4)
    assert ml.activations(model, ASKED, features, prompt=BARE)[ml.Site(features, 1)].shape == (3, 48)


def drawn(model, rates, units, n=19, **options):
    features, rng = ml.Features(Bare(size=len(rates))), np.random.default_rng(0)
    sites = [features[unit] for unit in units]
    alike = feature_controls(sites, lambda *_: rates, n, rng, **options)
    sets = random_sets(Backend(model), sites, n, rng, {"last": Coverage(True, False, False)}, features=alike)
    return np.array([[site.unit for site in each] for each in sets]).reshape(-1, len(units))


def test_a_features_controls_fire_about_as_often(model):
    rates = np.geomspace(0.001, 1, 2000)
    controls = drawn(model, rates, [500, 1500])
    assert len(set(controls.ravel()) - {500, 1500}) == 38
    np.testing.assert_allclose(rates[controls], np.tile(rates[[500, 1500]], (19, 1)), rtol=0.05)


def test_features_that_hardly_fire_are_no_controls_except_for_steering(model):
    rates = np.array([0.8, 0.5, 1.0, 0.45] + [0.1] * 20 + [0.0] * 20)
    assert sorted(drawn(model, rates, [0]).ravel()) == [1, 2, 3]
    assert len(drawn(model, rates, [0], may_fire_less=True)) == 19


def test_a_blindly_chosen_feature_seldom_beats_its_controls_though_common_features_do_more():
    rng, features = np.random.default_rng(0), ml.Features(Bare(size=500))
    rates, n_claimed = np.geomspace(0.001, 1, 500).round(2), 0
    for unit in rng.choice(np.flatnonzero(rates), 400):
        effects = rates * rng.exponential(size=len(rates))
        ((_, candidates),) = feature_controls([features[unit]], lambda *_: rates, 19, rng)
        others = [other for *_, other in candidates if other != unit][:19]
        n_claimed += rank_p(effects[unit], effects[others]) <= 0.05
    assert 8 <= n_claimed <= 30  # 20 are expected


def test_a_direction_that_sets_entropy_is_shown_to_and_a_random_one_is_not(model, oracle):
    site, options = ml.Site("resid_post", 2), {"how": "zero", "prompt": BARE, "max_new_tokens": 1}
    stream = ml.activations(model, MANY, site, prompt=BARE)[site].requires_grad_()
    logp = oracle.model.lm_head(oracle.model.model.norm(stream)).log_softmax(-1)
    (slope,) = torch.autograd.grad((logp.exp() * logp).sum(), stream)
    planted = sum(vector / vector.norm() for vector in (slope.mean(0), stream.detach().mean(0)))
    shown, blind = (ml.ablate(model, MANY, ml.Features(v, "resid_post", 2), **options) for v in (planted, SLANTED[0]))
    assert shown.p_random == 0.05 < blind.p_random
    assert "raises entropy" in shown.finding
    assert "19 random directions" in shown.finding
    assert "raises entropy" not in blind.finding
    assert "lowers entropy" not in blind.finding


def test_an_ablation_that_is_far_larger_than_its_controls_says_so(model):
    site, options = ml.Site("resid_post", 2), {"how": "zero", "prompt": BARE, "max_new_tokens": 1}
    main = ml.Features(ml.activations(model, MANY, site, prompt=BARE)[site].mean(0), "resid_post", 2)
    result = ml.ablate(model, MANY, main, **options)
    assert "times as far" in result.caveats[-1]
    assert "times as far" not in ml.ablate(model, MANY, ml.Features(SLANTED[0], "resid_post", 2), **options).caveats[-1]


def test_a_silent_feature_changes_nothing_and_that_is_said(model):
    dictionary = Bare()
    dictionary.reader[4] = 0
    result = ml.ablate(model, ASKED, ml.Features(dictionary)[4], how="zero", n_random=2, **BRIEFLY)
    np.testing.assert_allclose(result.frame.entropy, result.frame.baseline_entropy, atol=1e-5)
    assert "never fires" in result.caveats[-1]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (lambda: {"ablate": ml.Features(Bare(width=16))[0]}, "width of 16.*width of 32"),
        (lambda: {"ablate": ml.Features(torch.ones(48), "resid_post", 1)}, "width of 48.*width of 32"),
        (lambda: {"ablate": ml.Features(Bare("blocks.9.hook_resid_post"))[0]}, "no layer 9"),
        (lambda: {"ablate": ml.Features(sae(hook="blocks.1.attn.hook_z", width=8, hook_head_index=4))[0]}, "head 4"),
        (lambda: {"ablate": ml.Features(sae(hook="blocks.1.attn.hook_z", width=4, hook_head_index=0))[0]}, "head 0"),
        (lambda: {"steer": {ml.Features(Bare())[0]: torch.ones(32)}}, "multiple of its decoder row"),
        (lambda: {"steer": {ml.Features(Bare())[0]: float("nan")}}, "finite"),
        (lambda: {"steer": {ml.Site(ml.Features(Bare()), 1): 2}}, "single features"),
    ],
)
def test_what_does_not_fit_the_model_is_refused_before_any_work(options, words, model, monkeypatch):
    monkeypatch.setattr("metalocus.capturing.session.Session.run", None)
    with pytest.raises(ml.MetalocusError, match=words):
        ml.generate(model, ASKED, **options(), **BRIEFLY)
