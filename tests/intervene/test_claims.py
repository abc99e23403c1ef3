"""What an intervention's words claim: the controls, the rank test, power, and agreement with interval and figure."""

import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import binomtest

import metalocus as ml
from metalocus.backends.backend import Backend
from metalocus.engine.batch import Batch
from metalocus.intervene.cells import TokenGroup
from metalocus.intervene.controls import Coverage, random_sets, rank_p
from metalocus.intervene.generate_result import Edits, summarise
from metalocus.intervene.trace_data import PairTrace, TraceData
from metalocus.intervene.trace_result import Trace
from metalocus.stats.paired import paired_means, pairs_needed
from metalocus.study.tracing import USUAL_TRACED
from metalocus.text.align import Subject
from tests import worlds

BARE = ml.Prompt()
AT = {"last": Coverage(True, False, False), "subject": Coverage(False, True, False), "all": Coverage(True, True, True)}
PAIRS = [(torch.tensor([5, 20 + n, 40, 44]), torch.tensor([5, 60 + n, 40, 44])) for n in range(12)]
ASKED = [ml.Question(f"What is {n}?", ["x"]) for n in range(8)]


class Shape:
    """As much of a backend as drawing sites needs."""

    def __init__(self, n_layers, n_heads):
        self.n_layers, self.n_heads = n_layers, n_heads

    def has_component(self, *_):
        return True

    def n_units(self, *_):
        return self.n_heads


def trace_of(gaps, changes, component="resid_post"):
    """`changes` maps each position to an array of [pair, layer, unit], with NaN for a pair that lacks it."""
    tokens = {"subject_middle": [2], "subject": [3], "last": [5]}
    _, n_layers, n_units = next(iter(changes.values())).shape
    pairs = []
    for number, gap in enumerate(gaps):
        own = {position: by_pair[number] for position, by_pair in changes.items() if np.isfinite(by_pair[number]).all()}
        groups = [TokenGroup(position, tokens[position][0], tokens[position]) for position in own]
        stacked = np.stack(list(own.values()), axis=-1)
        pairs.append(PairTrace(number, number, gap, 0.0, Subject(6, (1, 2, 3)), list("abcdef"), groups, stacked))
    sizes = {"layers": list(range(n_layers)), "n_layers": n_layers, "n_units": n_units, "n_left_out": 0}
    return Trace(TraceData(component=component, metric="kl", method="patch", seed=0, pairs=pairs, **sizes))


def test_controls_are_distinct_and_keep_the_size_the_tokens_and_the_nearest_blocks():
    chosen = [ml.Site("head", 6, 0), ml.Site("head", 6, 0, "all"), ml.Site("head", 7, 3)]
    sets = random_sets(Shape(12, 12), chosen, 19, np.random.default_rng(0), AT)
    heads = [(site.layer, site.unit) for sites in [chosen, *sets] for site in sites[1:]]
    assert len(set(heads)) == 40
    assert all(replace(last, position="all") == everywhere for last, everywhere, _ in sets)
    assert all((first.layer, third.layer) == (6, 7) for first, _, third in sets[:11])
    assert {layer for layer, _ in heads} == {5, 6, 7, 8}


def test_no_control_is_true_by_construction_or_out_of_the_last_tokens_reach():
    def layers(site):
        return {other.layer for (other,) in random_sets(Shape(6, 4), [site], 19, np.random.default_rng(0), AT)}

    assert layers(ml.Site("resid_post", 2)) == {0, 1, 3, 4}
    assert layers(ml.Site("resid_post", 2, position="subject")) == {1, 3, 4}
    assert layers(ml.Site("mlp_out", 2, position="subject")) == {0, 1, 3, 4}
    assert layers(ml.Site("mlp_out", 2)) == {0, 1, 3, 4, 5}


@pytest.mark.parametrize(("n_layers", "n_heads", "size"), [(8, 4, 1), (3, 4, 2), (12, 12, 2), (6, 8, 6)])
def test_a_blindly_chosen_set_seldom_beats_its_controls_and_the_best_one_does(n_layers, n_heads, size):
    rng, shape, claims = np.random.default_rng(0), Shape(n_layers, n_heads), []

    def p(places):
        sites = [ml.Site("head", *divmod(int(place), n_heads)) for place in places]
        totals = [
            sum(effects[s.layer, s.unit] for s in own) for own in [sites, *random_sets(shape, sites, 19, rng, AT)]
        ]
        return rank_p(totals[0], np.array(totals[1:]))

    for _ in range(200):
        effects = rng.pareto(1, (n_layers, n_heads))
        claims.append(p(rng.choice(effects.size, size, replace=False)) <= 0.05)
    assert np.mean(claims) <= 0.08
    assert p(np.argsort(-effects, axis=None)[:size]) == 0.05


def test_a_model_with_few_heads_reports_the_floor_on_p(model):
    assert Backend(model).n_layers * Backend(model).n_heads == 12
    result = ml.ablate(model, ASKED, ml.Site("head", 1, 0), how="zero", prompt=BARE, max_new_tokens=1)
    assert result.random.groupby("draw").entropy.sum().nunique() == 11
    assert result.p_random >= 1 / 12
    rows = answers(range(-1, 12)).assign(entropy=lambda rows: 1.0 * (rows.draw == 0))
    finding = summarise(rows, ASKED, Edits([ml.Site("head", 1, 0)]), np.arange(8), 0).finding
    assert "only 11 other such sets of sites, so no p can be below 0.083" in finding


def answers(draws):
    rows = pd.MultiIndex.from_product([range(8), draws], names=["row", "draw"]).to_frame(index=False)
    return rows.assign(entropy=1.0, answer="x", known=pd.array([True] * len(rows), dtype="boolean"), is_cut_off=False)


@pytest.mark.parametrize("n_changed", [0, 1, 4, 8])
def test_the_share_of_changed_answers_has_a_binomial_interval(n_changed):
    rows = answers([-1, 0])
    rows.loc[(rows.draw == 0) & (rows.row < n_changed), "answer"] = "y"
    effects = summarise(rows, ASKED, Edits([ml.Site("head", 1, 0)]), np.arange(8), 0).effects.set_index("measure")
    expected = [n_changed / 8, *binomtest(n_changed, 8).proportion_ci(method="wilson")]
    assert effects.loc["changed", ["mean", "low", "high"]].tolist() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("is_right", [False, True])
def test_wrong_answers_that_were_cut_off_are_owned_up_to(is_right, model):
    options = {"prompt": BARE, "max_new_tokens": 1, "n_random": 0, "grader": lambda question, answer: is_right}
    finding = ml.ablate(model, ASKED, ml.Site("head", 1, 0), **options).finding
    n_cut_off = (ml.capture(model, ASKED, prompt=BARE, max_new_tokens=1).frame.stop == "length").sum()
    assert (f"cut off {n_cut_off} of the wrong answers before the edit" in finding) == (not is_right)
    assert ("cut off" in finding) == (not is_right)


def test_wrong_answers_that_ended_by_themselves_need_no_excuse():
    rows = answers([-1, 0]).assign(known=lambda rows: ~rows.known)
    assert "cut off" not in summarise(rows, ASKED, Edits([ml.Site("head", 1, 0)]), np.arange(8), 0).finding


def test_an_answer_that_an_edit_ruins_counts_as_wrong(model):
    """The grader passes the unedited answers, and can make nothing of any other."""
    asked, site = [*ASKED, ml.Question("What has no gold answer?")], ml.Site("resid_post", 1)
    before = ml.generate(model, ASKED, prompt=BARE, max_new_tokens=3).frame.set_index("question").answer
    result = ml.generate(
        model,
        asked,
        steer={site: 3 * torch.ones(32)},
        grader=lambda question, answer: True if before.get(question.text) == answer else None,
        prompt=BARE,
        max_new_tokens=3,
        n_random=0,
    )
    n_right = result.frame.known.sum()
    assert n_right < 8
    assert result.frame.known.isna().sum() == 9 - n_right
    assert f"accuracy goes from 100% to {n_right / 8:.0%}" in result.finding
    assert f"counting as wrong {8 - n_right} that" in result.finding
    assert result.effects.set_index("measure")["mean"]["accuracy"] == pytest.approx(n_right / 8 - 1)


@settings(max_examples=30)
@given(st.lists(st.sampled_from([-1.0, 0.0, 1.0]), min_size=6, max_size=25))
def test_an_interval_stays_within_the_data_and_agrees_with_its_test(changes):
    test = paired_means(np.array(changes)[:, None]).iloc[0]
    assert min(changes) <= test.low <= test["mean"] + 1e-9 <= test.high + 2e-9 <= max(changes) + 2e-9
    assert (test.low > 0 or test.high < 0) == (test.p <= 0.05)


def test_accuracy_cannot_fall_by_more_than_all_of_it():
    rows = answers([-1, 0]).query("row < 3")
    rows["known"] = pd.array((rows.draw < 0) | (rows.row == 0), dtype="boolean")
    result = summarise(rows, ASKED[:3], Edits([ml.Site("head", 1, 0)], n_random=0), np.arange(3), 0)
    assert result.effects.set_index("measure").low["accuracy"] == -1
    assert "from 100% to 33%." in result.finding
    assert "is not tested" in result.finding


def test_the_advised_number_of_pairs_has_the_power_that_it_promises():
    rng = np.random.default_rng(0)
    n = round(pairs_needed(rng.normal(0.4, 1, 100_000)))
    assert 0.65 < (paired_means(rng.normal(0.4, 1, (n, 300)))["p"] <= 0.05).mean() < 0.9


def test_one_source_against_many_targets_is_one_unit_as_ids_too(model):
    traced = ml.trace(model, [(PAIRS[0][0], target) for _, target in PAIRS], "attn_out", metric="kl")
    assert "those that share a prompt count as one" in traced.finding
    assert not traced.cells.significant.any()
    assert ml.trace(model, PAIRS, "attn_out", metric="kl").cells.significant.any()


def test_a_cell_that_few_pairs_have_says_so_and_sets_neither_headline_nor_scale():
    rng = np.random.default_rng(0)
    gaps = rng.uniform(1, 2, 16)
    gaps[:2] = 0.1
    middle = np.where(np.arange(16)[:, None, None] < 2, np.full((16, 3, 1), 0.479), np.nan)
    traced = trace_of(gaps, {"subject_middle": middle, "last": np.outer(gaps, [0.1, 0.6, 1])[..., None]})
    assert "479%" not in traced.finding
    assert "most of all block 1 at the last token (60%)" in traced.finding
    assert "the subject's middle tokens (2 of 16 pairs)" in traced.finding
    assert traced.top(1) == [ml.Site("resid_post", 1)]
    figure = traced.plot()
    assert figure.layout.coloraxis.cmax == pytest.approx(0.6)
    assert "on only 2 of 16 pairs" in figure.data[0].hovertext[1][0]


def test_a_small_sure_cell_is_not_headlined_over_the_one_that_carries_the_effect():
    changes = np.zeros((12, 2, 4))
    changes[:, 0, 1], changes[:3, 1, 2] = 0.007, 3.6
    finding = trace_of(np.ones(12), {"last": changes}, "head").finding
    assert finding.startswith("The patches with the largest effects cannot be told from chance")
    assert finding.index("L1H2 (90%)") < finding.index("0.7%")
    assert re.search(r"about \d+ pairs would show it", finding)


def test_with_no_gap_the_figure_draws_no_shares_and_marks_nothing():
    traced = trace_of(np.tile([1.0, -0.98], 8), {"last": np.full((16, 2, 4), 0.04)}, "head")
    assert "nothing to recover" in traced.finding
    assert not traced.cells.significant.any()
    assert traced.plot().layout.coloraxis.colorbar.title.text == "Change in the metric"
    assert "recovers" not in str(traced.plot().data[0].hovertext)


def test_a_runs_traces_find_a_planted_mechanism_at_their_default_size_and_nothing_in_noise():
    """32 blocks of 15 heads. The gap's spread, and a head's, are those of a 360M model's logit difference."""

    def world(seed, strength):
        rng, n = np.random.default_rng(seed), USUAL_TRACED
        gaps = rng.normal(14, 6.4, n)
        arrived = np.outer(gaps, strength * (np.arange(32) >= 26))[..., None]
        stream = {"subject": strength * gaps[:, None, None] - arrived, "last": arrived}
        stream = {position: own + rng.normal(0, 1, own.shape) for position, own in stream.items()}
        heads = rng.standard_t(3, (n, 32, 15)) / 10
        heads[:, 26, 10] += strength * rng.normal(3.5, 3, n)
        return trace_of(gaps, stream).finding, trace_of(gaps, {"last": heads}, "head").finding

    found = [world(seed, 1) for seed in range(10)]
    assert all(stream.startswith("At block 26, what tells") for stream, _ in found)
    assert sum("most of all L26H10" in heads for _, heads in found) >= 8
    assert sum(heads.startswith("Patching L26H10 makes") for _, heads in found) >= 8
    in_noise = [words for seed in range(10) for words in world(seed, 0)]
    assert sum(bool(re.search("recover part|moves from|^Patching", words)) for words in in_noise) <= 1


def test_steering_finds_a_steep_direction_at_the_default_size():
    assert sum(worlds.steering_claims(seed, effect=5) for seed in range(10)) >= 9


def test_an_effect_within_the_rounding_of_half_precision_is_not_claimed(folder, monkeypatch):
    """The engine is made to round coarsely: every trial that runs a block again is off by 30."""
    model, measure = ml.load_model(folder("qwen2"), dtype="bfloat16"), Batch.measure
    texts = [(f"What is {n}?", f"Who is {n} then?") for n in range(10)]
    steer = {ml.Site("resid_post", 2): 50 * torch.ones(32)}
    options = {"prompt": BARE, "n_random": 0}
    calls = [
        lambda: ml.trace(model, PAIRS, "attn_out", metric="kl"),
        lambda: ml.find_circuit(model, PAIRS, "attn_out", metric="kl", n_random=0),
        lambda: ml.patch_sweep(model, texts, layers=1, alphas=[1], controls=(), metric="kl", prompt=BARE),
        lambda: ml.steer_sweep(model, ASKED, 50 * torch.ones(32), 2, [1], **options),
        lambda: ml.generate(model, ASKED, steer=steer, max_new_tokens=1, **options),
    ]
    assert not any("rounding" in call().finding for call in calls)

    def coarse(batch, trials, metric):
        return measure(batch, trials, metric) + 30 * any(trial.edits for trial in trials)

    monkeypatch.setattr(Batch, "measure", coarse)
    for call in calls:
        assert "rounding in half precision moves it by 30" in call().finding
