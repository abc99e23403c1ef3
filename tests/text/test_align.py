import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import metalocus as ml
from metalocus.text.align import Alignment, subjects
from tests.parity import assert_near

prompts = st.lists(st.integers(0, 3), min_size=1, max_size=8).map(np.array)


@given(prompts, prompts)
def test_an_alignment_keeps_order_joins_the_ends_and_matches_equal_tokens_outside_the_subject(source, target):
    alignment = Alignment.of(source, target)
    matched = {t: s for t in range(len(target)) if (s := alignment.counterpart(t)) is not None}
    assert list(matched.values()) == sorted(set(matched.values()))
    assert matched[len(target) - 1] == len(source) - 1
    assert all(source[s] == target[t] for t, s in matched.items() if t not in alignment.subject.differing)
    assert set(alignment.changeable) == {t for t in matched if t >= alignment.subject.start}


def test_a_subject_is_what_departs_from_most_of_its_category():
    texts = ["<of Peru?>", "<of Chile?>", "<of Mali?>", "<odd one!>", "<alone?>", "<alone?>"]
    found = subjects([np.frombuffer(text.encode(), dtype=np.uint8) for text in texts], "aaaabb", frame=(1, 1))
    assert [t[s.start : s.stop] for t, s in zip(texts, found, strict=True)] == [
        "Peru",
        "Chile",
        "Mali",
        "dd one!",
        "alone?",
        "alone?",
    ]


def test_capture_keeps_the_subjects_last_token_also_when_extended(model, oracle, tmp_path):
    asked = [ml.Question(f"Where is {name} now?", category="place") for name in ("Xq", "Zjk", "V", "Qqz")]
    ml.capture(model, asked[:3], path=tmp_path, max_new_tokens=1)
    ml.capture(model, asked[3:], path=tmp_path, max_new_tokens=1)
    cache = ml.Cache.open(tmp_path).relabel([True, True, False, False])
    for row, question in enumerate(asked):
        tokens = ml.to_tokens(model, question)
        end = next(
            n for n in range(tokens.shape[1]) if model.tokenizer.decode(tokens[0, :n]).endswith(question.text[:-5])
        )
        assert_near(cache.resid(1, position="subject")[row], oracle.run(tokens[:, :end]).resid[1], 1e-4)
    kept = cache.resid(1, position="subject")
    assert cache.direction(1, position="subject") == pytest.approx(kept[:2].mean(0) - kept[2:].mean(0))
