import numpy as np
import pytest
import torch

import metalocus as ml
from tests.oracle import locality
from tests.views.browser import COLLISIONS, needs_chromium, opened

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


def test_a_whole_pattern_is_drawn_for_a_head_however_it_is_named(model):
    view = ml.show_attention(model, QUESTIONS, heads=[(2, 3), (0, 1)])
    for head in ("L0H1", (0, 1), ml.Site("head", 0, 1)):
        for cells, side in zip(view.plot(head).data, view.folded(), strict=True):
            assert np.array_equal(cells.z, side.patterns[1])
    with pytest.raises(ml.MetalocusError, match="Choose from L2H3, L0H1"):
        view.plot("L1H1")


@needs_chromium
def test_on_a_phone_a_pattern_has_every_label_a_scale_and_a_camera(model, tmp_path):
    view = ml.show_attention(model, " ".join(QUESTIONS * 2), heads=[(2, 3), (0, 1)])
    side = view.folded()[0]
    view.save(tmp_path / "view.html")
    with opened((tmp_path / "view.html").as_uri(), width=390) as page:
        page.select_option(".head", label="L0H1")
        pattern = page.locator(".pattern")
        pattern.get_by_text("L0H1").wait_for()
        for labels in (
            pattern.locator(".xtick text"),
            pattern.locator(".ytick text"),
            page.locator(".plot .xtick text"),
        ):
            assert sorted(label.replace("␣", " ") for label in labels.all_text_contents()) == sorted(side.tokens)
        assert np.allclose(pattern.evaluate("plot => plot.data[0].z"), side.patterns[1], atol=0.005)
        assert pattern.locator(".colorbar").count() == 1
        assert page.evaluate(COLLISIONS) == []
        assert page.evaluate("document.documentElement.scrollWidth") == 390
        with page.expect_download() as download:
            pattern.locator("[data-title^=Download]").click()
        assert "L0H1" in download.value.suggested_filename
        assert b"<image" not in download.value.path().read_bytes()
        page.wait_for_selector(".circuits-vis canvas")


@pytest.mark.parametrize("heads", [3, [(0, 4)], [(-1, 0)], [], [1, 2, 3], "best", "most_different"])
def test_bad_heads_are_refused(heads, model):
    with pytest.raises(ml.MetalocusError):
        ml.show_attention(model, QUESTIONS[0], heads)
