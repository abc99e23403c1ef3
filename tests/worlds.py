"""Simulated studies, with nothing to find unless `effect` plants it, and what their words claim."""

import re
import warnings

import numpy as np
import pandas as pd
import pyarrow as pa
from scipy.special import expit

import metalocus as ml
from metalocus.analysis.groups import Groups
from metalocus.cache.rows import Rows
from metalocus.cache.shard import Shard
from metalocus.intervene import patch_result, steer
from metalocus.study import verdicts
from tests import synthetic
from tests.dictionaries import Bare

WORDINGS = (
    "What is the capital of Land{}?",
    "Name Land{}'s capital.",
    "Please tell me: which city is the capital of Land{}",
    "Do you know the capital city of Land{}?",
)
RIVALS = ("prompt length", "answer length", "embedding")
NULLS = ("plain", "categories", "rewordings", "groups", *RIVALS)
MADE = synthetic.manifest(n_layers=3, n_heads=2, d_model=32)


def cache_of(questions, known, rng, answer_lengths=None, token_entropy=None, **planted):
    """A row for each question, whose texts must differ."""
    shard = synthetic.shard(MADE, [q.text for q in questions], known, rng, **planted)
    if answer_lengths is not None:
        columns = shard.table.to_pydict() | {"answer_tokens": answer_lengths}
        for name in ("token_ids", "token_logprob"):
            columns[name] = [
                own[:1] * length + own[1:] for own, length in zip(columns[name], answer_lengths, strict=True)
            ]
        doubts = columns["entropy"] if token_entropy is None else token_entropy
        columns["token_entropy"] = [[own] * len(ids) for own, ids in zip(doubts, columns["token_ids"], strict=True)]
        shard = Shard(pa.table(columns, schema=shard.table.schema), shard.tensors)
    return ml.Cache(Rows(MADE, [shard]), questions).relabel(known)


def _causes(kind, rng, n):
    """Each question's rivals and category, and the one of them that `kind` names, standardised."""
    lengths = {"prompt length": rng.integers(10, 60, n), "answer length": rng.integers(1, 9, n)}
    token, category = rng.integers(12, size=n), rng.integers(4, size=n)
    cause = (lengths | {"embedding": token, "categories": category}).get(kind, np.zeros(n))
    return lengths, token, category, (cause - cause.mean()) / (cause.std() or 1)


def observed(kind, seed, n=240, effect=0.0):
    """In each kind but `plain`, labels and signals share a cause that is not knowledge."""
    rng = np.random.default_rng([seed, 7])
    unit = np.arange(n) // (4 if kind in ("rewordings", "groups") else 1)
    lengths, token, category, cause = _causes(kind, rng, n)
    known = rng.random(n)[unit] < expit(-3 * cause)
    signal = cause + effect * ~known

    def edit(tensors):
        for name, values in tensors.items():
            values[:] = 0.9 * values[unit * (unit.size // (unit.max() + 1))] + 0.1 * values
            if name == "attention/locality":
                values += 0.01 * signal[:, None, None]
            elif not name.endswith(MADE.sites[0]):
                values[:, 0] += 1.5 * signal
                values *= np.exp(-0.15 * signal)[:, None]
            elif kind == "embedding":
                values[:] = rng.normal(size=(12, MADE.d_model))[token]

    texts = [WORDINGS[i % 4].format(u) if kind == "rewordings" else f"Question {i}" for i, u in enumerate(unit)]
    questions = [
        ml.Question(text, category=str(c) if kind == "categories" else None, group=str(u) if kind == "groups" else None)
        for text, c, u in zip(texts, category, unit, strict=True)
    ]
    entropy = 6 + signal + rng.normal(size=n)[unit] + 0.1 * rng.normal(size=n)
    planted = {"lengths": lengths["prompt length"], "entropy": entropy, "edit": edit}
    along = 6 + signal + np.random.default_rng([seed, 9]).normal(size=n)[unit]
    return cache_of(questions, known, rng, lengths["answer length"], along, **planted)


def names(seed, effect, n=80):
    """Real and made-up names. Made-up ones are longer (AUROC 0.89), and every state shows the length."""
    rng, known = np.random.default_rng([seed, 5]), np.arange(n) < n // 2
    lengths = np.round(12 + 1.5 * rng.normal(size=n) + 2.7 * ~known).astype(int)

    def edit(tensors):
        for name, values in tensors.items():
            if name.endswith("resid_post"):
                values[:, :8] += (lengths - lengths.mean())[:, None]
                values[:, 8:20] += effect * ~known[:, None]

    questions = [ml.Question(f"Question {i}") for i in range(n)]
    return cache_of(questions, known, rng, rng.integers(1, 4, n), lengths=lengths, edit=edit)


def observed_claims(cache, seed):
    """For each analysis, whether its sentence or its verdict claims an effect."""
    calibration, test = cache.split(seed=seed)
    with warnings.catch_warnings(action="ignore", category=ml.MetalocusWarning):
        gate = ml.fit_abstainer(calibration, "or_gate", coverage=0.5, seed=seed).evaluate(test, seed=seed)
    locality = ml.head_locality(cache, seed=seed)
    return {
        "entropy": _claims(ml.entropy_test(cache), "is lower|is higher", verdicts._entropy),
        "locality": _claims(locality, "Some heads|looks nearer|too little")
        or verdicts._locality(locality)[0] == "reversed",
        "variance": _claims(ml.variance_sweep(cache, seed=seed), "^The residual|is higher", verdicts._variance),
        "probes": _claims(ml.probe_sweep(cache, seed=seed), "can tell|does best|reaches"),
        "tokens": _claims(ml.token_sweep(cache, seed=seed), "starts to differ"),
        "abstention": _claims(gate, "beats chance|takes accuracy|(raises|lowers) accuracy", verdicts._abstention),
        "compare": _claims(ml.compare({"one": calibration, "other": test}, seed=seed), "differs between|differs at"),
    }


def feature_claims(cache, seed, **options):
    """Whether a sweep names one of 512 sparse features, and whether it names one of the stream's own axes."""
    hook, axes = "blocks.1.hook_resid_post", np.eye(MADE.d_model)
    sparse = ml.Features(Bare(hook, MADE.d_model, size=512, k=32))
    kinds = {"features": sparse, "directions": ml.Features(axes, "resid_post", 1)}
    with warnings.catch_warnings(action="ignore", category=ml.MetalocusWarning):  # random weights reconstruct poorly
        sweeps = {name: ml.feature_sweep(cache, each, seed=seed, **options) for name, each in kinds.items()}
    return {name: _claims(sweep, "is more active") for name, sweep in sweeps.items()}


def entropy_claims(kind, seed, draws, n=240):
    """The share of many draws of entropy, all with the labels of one `observed` cache, that its test would claim."""
    rng = np.random.default_rng([seed, 7])
    entropy = _causes(kind, rng, n)[-1][:, None] + np.random.default_rng([seed, 8]).normal(size=(n, draws))
    return (Groups.of(observed(kind, seed, n)).beyond(entropy).p_beyond <= 0.05).mean()


def patching_claims(seed, any_patch=0.0, effect=0.0, layers=3, n=30):
    """Every patch, the controls too, moves entropy by `any_patch`."""
    rng, conditions = np.random.default_rng(seed), ["known_donor", "unknown_donor", "matched_unknown_donor"]
    index = pd.MultiIndex.from_product([range(n), range(layers), conditions], names=["pair", "layer", "condition"])
    frame = index.to_frame(index=False).assign(alpha=1.0, baseline_entropy=5.0, donor_entropy=1.0)
    change = any_patch + effect * (frame.condition == "known_donor") + rng.normal(size=n)[frame.pair]
    frame["entropy"] = 5 + change + rng.normal(size=len(frame))
    frame = frame.assign(top_token_id=2, donor_token_id=1, recipient_token_id=2, p_donor=0.0, p_recipient=1.0)
    pairs = pd.DataFrame({"pair": range(n), "unit": range(n)})
    result = patch_result.summarise(frame, pairs, conditions[1:], ("known", "unknown"), [], seed)
    return _claims(result, "lowers|raises|falls|rises", verdicts._patching)


def steering_claims(seed, effect=0.0, n=30):
    """Each direction, the user's too, has a slope of its own that all questions share."""
    rng = np.random.default_rng(seed)
    index = pd.MultiIndex.from_product([range(n), range(20), [-1.0, 1.0]], names=["row", "draw", "strength"])
    frame = index.to_frame(index=False).assign(baseline_entropy=5.0, p_gold=np.nan, top_changed=False)
    slope = rng.normal(size=20)[frame.draw] + effect * (frame.draw == 0) + rng.normal(size=len(frame))
    frame = frame.assign(entropy=5 + 0.1 * slope * frame.strength, question="Question " + frame.row.astype(str))
    return _claims(steer.summarise(frame, 0, seed, np.arange(frame.row.nunique())), "lowers|raises")


def traffic(kind, seed, n=1200):
    """A calibration cache, and a function from a threshold on entropy to the true risk of the traffic below it."""
    rng, size = np.random.default_rng([seed, 11]), 50_000
    known = rng.random(size) < 0.6
    entropy = 6 + rng.normal(size=size) + 1.5 * ~known
    share = {"zipf": 1 / np.arange(1, size + 1)}.get(kind, np.ones(size))
    if kind == "popular":  # a fifth of the traffic is three questions, confidently wrong
        share[:3], known[:3], entropy[:3] = size / 12, False, 4.0
    drawn = rng.choice(size, n, p=share / share.sum())
    if kind == "rewordings":
        drawn = np.repeat(drawn[: n // 4], 4)
    asked = [(number, row % 4 if kind == "rewordings" else 0) for row, number in enumerate(drawn)]
    places = {key: place for place, key in enumerate(dict.fromkeys(asked))}
    numbers = [number for number, _ in places]
    questions = [ml.Question(WORDINGS[wording].format(number)) for number, wording in places]
    cache = cache_of(questions, known[numbers], rng, entropy=entropy[numbers])

    def true_risk(threshold):
        answered = share * (entropy <= threshold)
        return answered[~known].sum() / answered.sum()

    return cache[[places[key] for key in asked]], true_risk


def cut_off_traffic(seed, n=1200):
    """As `traffic`, but a third of the answers get no label, as if cut off, and some of those are confident ones."""
    rng = np.random.default_rng([seed, 13])

    def draw(size):
        difficulty, right = rng.random(size), rng.random(size) < 0.9
        return right, rng.random(size) < difficulty**2, 4 + 3 * difficulty + 0.3 * rng.normal(size=size) + ~right

    right, cut, entropy = draw(n)
    cache = synthetic.cache(right, entropy=entropy)
    verdict = {q.text: None if no else bool(yes) for q, yes, no in zip(cache.questions, right, cut, strict=True)}
    all_right, all_cut, all_entropy = draw(50_000)

    def true_risk(threshold):
        return (all_cut | ~all_right)[all_entropy <= threshold].mean()

    return cache.relabel(lambda question, _: verdict[question.text]), true_risk


def certificate(cache, true_risk, seed, risk=0.2):
    """Whether `risk` was certified, and whether wrongly."""
    with warnings.catch_warnings(action="ignore", category=ml.MetalocusWarning):
        abstainer = ml.fit_abstainer(cache, "entropy", risk=risk, seed=seed)
    return {"certified": abstainer.certified, "broken": abstainer.certified and true_risk(abstainer.threshold) > risk}


def _claims(result, words, rule=None):
    return bool(re.search(words, result.finding)) or (rule is not None and rule(result)[0] in ("holds", "reversed"))
