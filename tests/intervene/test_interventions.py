import numpy as np
import pandas as pd
import pytest
import torch

import metalocus as ml
from metalocus.intervene.generate_result import Edits, summarise
from tests.oracle import Oracle, Sites, entropy

BARE = ml.Prompt("Q: {question}")
ASKED = [ml.Question(f"Where is {name} now?", ["x"]) for name in ("Xq", "Zjk", "V")]
SITES = [
    ml.Site("head", 0, 2, "all"),
    ml.Site("neuron", 1, 5),
    ml.Site("neuron", 1, 9),
    ml.Site("mlp_out", 0, position="subject"),
    ml.Site("attn_out", 2, position=-2),
]


def tokens_at(model, tokens, question, position):
    if position == "subject":
        end = next(n for n in range(len(tokens)) if model.tokenizer.decode(tokens[:n]).endswith(question.text[:-5]))
        return slice(end - 1, end)
    return {"all": slice(None), "last": slice(len(tokens) - 1, None), -2: slice(len(tokens) - 2, len(tokens) - 1)}[
        position
    ]


def answer(oracle, tokens, visits):
    """The first token's entropy, and three greedy tokens."""
    sites, new = Sites(oracle), []
    first = entropy(sites.run(tokens, *visits)[-1])
    while (
        len(new) < 3
        and (token := sites.run(torch.tensor([*tokens, *new]), *visits)[-1].argmax().item()) not in oracle.stops
    ):
        new.append(token)
    return pytest.approx(first, abs=1e-4), oracle.tokenizer.decode(new, skip_special_tokens=True).strip()


@pytest.mark.parametrize("family", ["qwen2", "gpt_neo"])
@pytest.mark.parametrize("how", ["mean", "zero", "steer"])
def test_edits_equal_hooks_through_the_answer(how, family, folder):
    model, oracle = ml.load_model(folder(family)), Oracle(folder(family))
    sites, prompts = Sites(oracle), [ml.to_tokens(model, question, BARE)[0] for question in ASKED]
    values, columns = {}, {}
    for site in SITES:
        read = [
            sites.read(t, site.component, site.layer)[tokens_at(model, t, q, site.position)]
            for t, q in zip(prompts, ASKED, strict=True)
        ]
        columns[site] = sites.columns(site.component, site.unit, read[0].shape[1])
        values[site] = torch.cat(read).mean(0)[columns[site]] * {"mean": 1, "zero": 0, "steer": 3}[how]
    options = {"prompt": BARE, "max_new_tokens": 3, "n_random": 2}
    result = (
        ml.generate(model, ASKED, steer=values, **options)
        if how == "steer"
        else ml.ablate(model, ASKED, SITES, how=how, **options)
    )

    for row, tokens, question in zip(result.frame.itertuples(), prompts, ASKED, strict=True):

        def edit(site, tokens=tokens, question=question):
            place = tokens_at(model, tokens, question, site.position), columns[site]
            return lambda own: own[place].add_(values[site]) if how == "steer" else own[place].copy_(values[site])

        assert (row.entropy, row.answer) == answer(oracle, tokens, [(s.component, s.layer, edit(s)) for s in SITES])
        assert (row.baseline_entropy, row.baseline_answer) == answer(oracle, tokens, [])
    assert result.random.draw.tolist() == [1] * 3 + [2] * 3
    assert not np.allclose(result.random.entropy[:3], result.frame.entropy)


def test_a_cache_brings_its_prompt_and_a_reference_gives_the_mean(model):
    cache = ml.capture(model, ASKED, prompt=BARE, max_new_tokens=2)
    frame = ml.ablate(model, cache[:2], ml.Site("resid_post", 2), reference=cache[2:], n_random=0).frame
    assert frame.baseline_answer.tolist() == cache.frame.answer[:2].tolist()
    assert frame.entropy.tolist() == pytest.approx([cache.frame.entropy[2]] * 2, abs=1e-4)
    assert not frame.baseline_known.any()
    with pytest.warns(ml.MetalocusWarning, match="mean over one question"):
        ml.ablate(model, cache[:1], SITES, n_random=0)
    assert "nothing was edited" in ml.generate(model, cache).finding


@pytest.mark.parametrize(("planted", "claimed"), [(0, 1), (40, 20)])
def test_the_finding_claims_only_what_goes_beyond_random_edits(planted, claimed):
    """Each of 20 edits moves all questions alike, by an amount with long tails, and takes its turn as the user's."""
    questions, rng, claims = [ml.Question(f"What is {n}?") for n in range(8)], np.random.default_rng(0), 0
    rows = pd.MultiIndex.from_product([range(8), range(-1, 20)], names=["row", "draw"]).to_frame(index=False)
    effects = rng.standard_t(2, 20)
    for turn in range(20):
        shifts = np.r_[0, np.roll(effects, turn)] + planted * (np.arange(21) == 1)
        rows = rows.assign(entropy=shifts[rows.draw + 1] + rng.normal(0, 1e-3, len(rows)), answer="")
        rows = rows.assign(known=True, is_cut_off=False)
        finding = summarise(rows, questions, Edits(SITES), np.arange(8), 0).finding
        claims += "raises entropy" in finding or "lowers entropy" in finding
    assert claims == claimed


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"ablate": [ml.Site("head", 0, 4)]}, "L0H4: There is no head 4.*0 to 3"),
        ({"ablate": [ml.Site("mlp_out", 3)]}, "no layer 3"),
        ({"ablate": [ml.Site("neuron", 0, 48)]}, "no neuron 48"),
        ({"ablate": [ml.Site("head", 0, 0, 200)]}, "Question 0.*no position 200"),
        ({"ablate": [(0, 1)]}, "must be Sites"),
        ({"ablate": SITES, "how": "median"}, "'mean' or 'zero'"),
        ({"steer": {ml.Site("resid_post", 1): torch.ones(5)}}, r"32 finite numbers.*shape \(5,\)"),
        ({"steer": {ml.Site("head", 1, 0): torch.full((8,), torch.nan)}}, "8 finite numbers.*NaN"),
        ({"ablate": {ml.Site("resid_post", 1): torch.ones(32)}}, "Sites alone.*Features"),
        ({"ablate": torch.ones(32)}, "Sites alone.*Features"),
        ({"steer": {ml.Site("resid_post", 1, position="subject_middle"): torch.ones(32)}, "questions": ["A"]}, "No q"),
        ({"steer": torch.ones(32)}, "map each Site"),
    ],
)
def test_bad_input_is_refused(options, words, model):
    with pytest.raises(ml.MetalocusError, match=words):
        ml.generate(model, **{"questions": ASKED} | options)


def test_a_site_is_a_checked_value():
    assert {ml.Site("head", np.int64(4), 2)} == {ml.Site("head", 4, 2, "last")}
    assert [str(ml.Site("head", 4, 2, "all")), repr(ml.Site("neuron", 7, 120))] == ["L4H2", "L7N120"]
    for bad in [("heads", 1), ("head", -1), ("mlp_out", 1, 2), ("head", 1, 2, "first"), ("head", 1, 0.5)]:
        with pytest.raises(ml.MetalocusError):
            ml.Site(*bad)


@pytest.mark.parametrize("options", [{"ablate": SITES, "how": "zero", "reference": ASKED}, {"how": "zero"}])
def test_an_argument_that_plays_no_part_brings_a_warning(options, model):
    with pytest.warns(ml.MetalocusWarning, match="no part"):
        ml.generate(model, ASKED, n_random=0, max_new_tokens=1, **options)


@pytest.mark.parametrize("position", ["all", "last", "subject"])
def test_a_users_function_is_answered_beside_its_baseline(position, model, oracle):
    d = torch.nn.functional.normalize(torch.arange(32.0).sin(), dim=0)

    def project_out(x):
        return x - (x @ d)[:, None] * d

    edit = {ml.Site("resid_post", 1, position=position): project_out}
    result = ml.generate(model, ASKED, edit=edit, prompt=BARE, max_new_tokens=3)
    for row, question in zip(result.frame.itertuples(), ASKED, strict=True):
        tokens = ml.to_tokens(model, question, BARE)[0]
        at = tokens_at(model, tokens, question, position)
        hook = ("resid_post", 1, lambda own, at=at: own[at].copy_(project_out(own[at])))
        assert (row.entropy, row.answer) == answer(oracle, tokens, [hook])
        assert (row.baseline_entropy, row.baseline_answer) == answer(oracle, tokens, [])
    assert "no random control" in result.finding
    assert result.random.empty
    assert np.isnan(result.p_random)
    with pytest.raises(ml.MetalocusError, match="as the model"):
        ml.generate(model, ASKED, edit=edit, ablate=SITES)
