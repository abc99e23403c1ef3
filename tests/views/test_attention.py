import numpy as np
import pytest
import torch

import metalocus as ml
from tests.oracle import locality

QUESTIONS = ["What is the capital of Peru?", "Who composed the opera?"]


def test_patterns_equal_transformers_and_folding_keeps_every_rows_mass(model, oracle):
    view = ml.show_attention(model, QUESTIONS, heads=[(2, 3), (0, 1)])
    for side, folded, question in zip((view, view.versus), view.folded(), QUESTIONS, strict=True):
        tokens = ml.to_tokens(model, question)
        torch.testing.assert_close(side.patterns, oracle.run(tokens).patterns[[2, 0], [3, 1]], atol=1e-4, rtol=0)
        assert "".join(side.tokens) == model.tokenizer.decode(tokens[0])
        assert "".join(folded.tokens[2:]) == f"{question}<|im_end|>↵<|im_start|>assistant↵"
        assert np.allclose(folded.patterns.sum(-1), 1, atol=1e-4)


def test_heads_are_chosen_by_layer_or_by_name(model, oracle):
    scores = locality(oracle.run(ml.to_tokens(model, QUESTIONS[0])).patterns)
    assert ml.show_attention(model, QUESTIONS[0], 1).heads == [(1, head) for head in range(4)]
    assert ml.show_attention(model, QUESTIONS[0], "most local").heads[0] == divmod(scores.argmax().item(), 4)
    assert ml.show_attention(model, QUESTIONS[0], "most_global").heads[0] == divmod(scores.argmin().item(), 4)
    assert len(ml.show_attention(model, QUESTIONS[0]).heads) == 4


@pytest.mark.parametrize("heads", [3, [(0, 4)], [(-1, 0)], [], [1, 2, 3], "best", "most_different"])
def test_bad_heads_are_refused(heads, model):
    with pytest.raises(ml.MetalocusError):
        ml.show_attention(model, QUESTIONS[0], heads)
