import json

import numpy as np
import pandas as pd
import pytest
import torch

import metalocus as ml
from metalocus.views.edges import NODE_SIZE, EdgeDrawing
from metalocus.views.layouts import for_paper
from tests.views.browser import COLLISIONS, click_cell, needs_chromium, opened, wait_for_views

PAIRS = [(torch.tensor([5, 20 + n, 40, 44]), torch.tensor([5, 60 + n, 40, 44])) for n in range(12)]


@pytest.fixture(scope="module")
def traced(model):
    return ml.trace_edges(model, PAIRS, metric="kl", check=2, steps=1)


def test_each_edge_is_one_line_between_its_ends(traced):
    lines = [line for line in traced.plot(40).data if line.legendgroup and line.showlegend is False]
    assert sum(int(torch.tensor(line.x).isnan().sum()) for line in lines) == 40
    assert {line.line.dash == "solid" for line in lines} == set(traced.cells.head(40).recovered > 0)


def test_an_edge_into_a_shared_value_ends_under_its_heads(model):
    (line, *_) = ml.trace_edges(model, PAIRS[:1], senders="L0H3", receivers="L2H1.v", method="patch").plot().data
    assert (line.x[0], line.y[0], line.x[-2], line.y[-2]) == (3, 0, 2.5, 0.5)


def test_a_line_bends_around_a_head_that_is_not_its_end(model):
    def middle_of_the_first_line(*senders):
        traced = ml.trace_edges(model, PAIRS[:1], senders=senders, receivers=["L2H1.q"], method="patch")
        lines = [line for line in traced.plot().data if line.legendgroup and line.showlegend is False]
        points = np.concatenate([np.column_stack([line.x, line.y]) for line in lines]).reshape(len(senders), -1, 2)
        return next(own[5] for own in points if own[0, 1] == 0)

    past_nothing, past_a_head = (middle_of_the_first_line("L0H1", other) for other in ("L1H3", "L1H1"))
    assert np.linalg.norm(past_nothing - (1, 1)) < 0.2
    assert np.linalg.norm(past_a_head - (1, 1)) > 0.3


def test_a_figure_for_a_paper_is_tall_enough_to_keep_its_nodes_apart():
    edges = pd.DataFrame({"sender_layer": range(30), "receiver": "logits", "receiver_layer": pd.NA, "change": 1.0})
    edges["sender"] = [f"L{block}H0" for block in range(30)]
    layout = for_paper(json.loads(EdgeDrawing(9, 1, []).figure(edges, "change", "Edges").to_json()), 320)
    low, high = layout["yaxis"]["range"]
    assert (layout["height"] - layout["margin"]["t"] - layout["margin"]["b"]) / (high - low) > NODE_SIZE


def test_features_of_one_block_are_drawn_apart(model):
    directions = ml.Features(torch.eye(32)[:3], "resid_post", 1)
    figure = ml.trace_edges(model, PAIRS[:1], senders=directions, receivers="logits", method="patch").plot()
    assert len({(x, y) for x, y in zip(figure.data[-1].x, figure.data[-1].y, strict=True)}) == 4


@needs_chromium
def test_a_click_on_a_head_opens_its_attention(traced, tmp_path):
    traced.save(tmp_path / "edges.html")
    with opened((tmp_path / "edges.html").as_uri()) as page:
        wait_for_views(page, 1)
        page.locator(".pattern .cartesianlayer").first.wait_for()
        assert page.evaluate(COLLISIONS) == []
        assert page.locator("select.head").input_value() != "1.2"
        click_cell(page, page.locator(".plot").first, 2, 1)
        page.wait_for_function("document.querySelector('select.head').value === '1.2'")


def test_a_direction_is_tagged_only_beside_another_dictionary_of_its_block(model):
    one, other = (ml.Features(torch.eye(32)[row], "resid_post", 1) for row in range(2))

    def senders(*sites):
        return set(ml.trace_edges(model, PAIRS[:1], senders=sites, receivers="logits", method="patch").cells.sender)

    assert senders(one[0].at(-1)) == {"L1 direction 0@-1"}
    assert senders(one[0], other[0]) == {f"L1 direction 0 ({own.tag})" for own in (one, other)}
