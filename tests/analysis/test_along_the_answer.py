"""`token_sweep` finds where the groups part, and only there; `show_tokens` shows text as text."""

import numpy as np
import pyarrow as pa
import pytest
from bs4 import BeautifulSoup
from sklearn.metrics import roc_auc_score

import metalocus as ml
from metalocus.cache.rows import Rows
from metalocus.cache.shard import Shard
from tests import synthetic


def cache_with(entropy, locality, known, lengths):
    plain = synthetic.cache(known)
    (shard,) = plain._rows.shards
    ragged = {"token_entropy": entropy, "token_logprob": -entropy, "token_locality": locality, "token_ids": entropy * 0}
    columns = shard.table.to_pydict() | {"answer_tokens": lengths}
    columns |= {name: [row[:n] for row, n in zip(values, lengths, strict=True)] for name, values in ragged.items()}
    return ml.Cache(Rows(plain.manifest, [Shard(pa.table(columns), shard.tensors)]), plain.questions)


def test_the_onset_is_where_the_difference_was_planted():
    rng, known = np.random.default_rng(0), synthetic.labels(200)
    entropy, locality = rng.random((2, 200, 16))
    entropy[~known, 4:] += 1
    sweep = ml.token_sweep(cache_with(entropy, locality, known, np.full(200, 16)))
    assert sweep.onset == 6
    assert "within the answer's first 6 tokens. There it is higher for unknown" in sweep.finding
    assert "No difference in attention to nearby tokens" in sweep.finding
    for row in sweep.frame.query("measure == 'entropy'").itertuples():
        assert row.auroc == pytest.approx(roc_auc_score(~known, entropy[:, : row.tokens].mean(1)))
    locality[known] += 0.5
    finding = ml.token_sweep(cache_with(entropy, locality, known, np.full(200, 16))).finding
    assert "tokens starts to differ between them at the answer's first token. There it is higher for known" in finding


def test_longer_wrong_answers_alone_give_no_finding():
    """Both measures fall along every answer, so their means follow its length."""
    claims = 0
    for seed in range(20):
        rng, known = np.random.default_rng(seed), synthetic.labels(120, seed=seed)
        entropy, locality = rng.random((2, 120, 12)) + np.linspace(2, 0, 12)
        lengths = rng.integers(2, 9, 120) + 3 * ~known
        claims += "starts to differ" in ml.token_sweep(cache_with(entropy, locality, known, lengths), seed=seed).finding
    assert claims <= 1


def test_an_answer_is_shown_as_text_and_coloured_by_doubt(model):
    response = "<b>x</b> & </script>"
    cache = ml.capture(model, ["Why?", ml.Question("<i>Who?", ["x"], response=response)], max_new_tokens=2)
    shown = ml.show_tokens(cache, -1)
    page = BeautifulSoup(shown._repr_html_(), "html.parser")
    assert page.select_one(".answer").text == response
    assert page.find("i") is None
    assert shown.frame.logprob.tolist() == cache.tokens.query("row == 1").logprob.tolist()
    assert f"position {shown.frame.entropy.argmax()}" in shown.finding


def test_one_answer_is_called_right_or_wrong_unless_the_groups_are_the_users_own():
    cache = synthetic.cache(np.array([True, False]))
    assert "The answer in row 0 is marked right" in ml.show_tokens(cache, 0).finding
    assert "The answer in row 1 is marked wrong" in ml.show_tokens(cache, 1).finding
    own = cache.relabel([True, False], names=("real", "invented"))
    assert "row 1 is in the group “invented”" in ml.show_tokens(own, 1).finding
    assert "answered right" in str(cache)
    assert "answered right" not in str(own)
    with pytest.raises(ml.MetalocusError, match="row"):
        ml.show_tokens(cache, 2)
