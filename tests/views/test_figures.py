"""What holds for every figure, and for the files that they are saved as."""

import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import plotly
import pytest
import torch
from plotly.colors import sample_colorscale, unlabel_rgb

import metalocus as ml
from metalocus.views.attention import Folded, pattern_figure
from metalocus.views.explanations import circuit_figure
from metalocus.views.export import image_bytes
from metalocus.views.layouts import for_paper
from metalocus.views.style import INK, SEQUENTIAL, heatmap, line, panels
from tests import synthetic
from tests.views.browser import COLLISIONS, needs_chromium, opened

pytestmark = pytest.mark.filterwarnings("ignore::metalocus.MetalocusWarning")

PLOTLY = Path(plotly.__file__).parent / "package_data" / "plotly.min.js"
PAIRS = [
    (f"What is the capital of {a}?", f"What is the capital of {b}?") for a, b in ("AB", "CD", "EF", "GH", "IJ", "KL")
]
# Draws a figure, and gives what Plotly shows at a point of each series.
HOVERS = """async ({data, layout}) => {
  const plot = document.querySelector('div');
  await Plotly.newPlot(plot, data, layout);
  return plot._fullData.filter(series => series.visible && series.hoverinfo !== 'skip').map(series => {
    const cell = () => ({xval: series.x?.at(-1) ?? 0, yval: series.y?.[0] ?? 0});
    const place = series.z ? cell() : [{curveNumber: series.index, pointNumber: series._length >> 1}];
    Plotly.Fx.unhover(plot);
    Plotly.Fx.hover(plot, place, series.xaxis + series.yaxis);
    return [...plot.querySelectorAll('.hovertext text')].map(text => text.dataset.unformatted).join(' ');
  });
}"""
# The colours of a picture, enlarged by a factor that puts its edges between pixels.
PIXELS = """async () => {
  const picture = document.querySelector('img'), {x, y, width, height} = JSON.parse(picture.dataset.cells), zoom = 1.37;
  await picture.decode();
  const canvas = new OffscreenCanvas(zoom * picture.width, zoom * picture.height).getContext('2d');
  canvas.drawImage(picture, 0, 0, zoom * picture.width, zoom * picture.height);
  const {data, width: across} = canvas.getImageData(x * zoom, y * zoom, width * zoom, height * zoom);
  return [[...data], across];
}"""


@pytest.fixture(scope="module")
def figures(model):
    known, few = synthetic.labels(120), {"prompt": ml.Prompt()}
    cache = synthetic.cache(known, entropy=np.random.default_rng(0).normal(3, 0.7, 120) + ~known)
    calibration, test = cache.split(0.5)
    evaluation = ml.fit_abstainer(calibration, "probe").evaluate(test)
    questions = [ml.Question(text, ["A"]) for pair in PAIRS for text in pair]
    answers = ml.capture(model, questions, max_new_tokens=3, **few).relabel([True, False] * 6)
    directions = torch.randn(4, answers.manifest.d_model, generator=torch.Generator().manual_seed(0))
    attention = ml.show_attention(model, PAIRS[0], [(2, 3), (0, 1)])
    sweep = ml.patch_sweep(model, PAIRS, layers=[0, 2], alphas=[0, 1 / 3], controls=["noise"], **few)
    results = [
        *(analysis(cache) for analysis in (ml.entropy_test, ml.head_locality, ml.variance_sweep, ml.probe_sweep)),
        *(
            evaluation,
            attention,
            sweep,
            ml.token_sweep(cache),
            ml.show_tokens(answers, int(answers.frame["answer"].str.len().idxmax())),
        ),
        ml.compare({"one": calibration, "other": test}),
        ml.feature_sweep(cache, ml.Features(torch.eye(16), "resid_post", 1)),
        ml.logit_lens(model, answers),
        ml.steer_sweep(model, answers, directions[0], 1, strengths=[1 / 3], n_random=1),
        ml.ablate(model, answers, [ml.Site("head", 1, 0)], max_new_tokens=1, n_random=2),
        ml.confidence_neurons(model, answers, n_random=1),
        ml.trace(model, PAIRS, "head", **few),
        ml.trace_edges(model, PAIRS, check=2, **few),
        ml.trace(model, PAIRS, "resid_post", positions="each"),
        ml.trace(model, PAIRS, ml.Features(directions, "resid_post", 1), **few),
    ]
    site = {"site": ml.Site("head", 1, 0), "layer": 1, "position": "last", "token": "?", "alone": 2 / 3}
    curve = pd.DataFrame({"size": [1, 2], "choosing": 2 / 3, "recovered": 4 / 7, "low": 1 / 3, "high": 6 / 7})
    return {result.name: result.plot() for result in results} | {
        "one block": sweep.plot(0),
        "pattern": attention.plot("L2H3"),
        "reliability": evaluation.plot_reliability(),
        "circuit": circuit_figure(pd.DataFrame([site]), curve, np.array([1 / 7]), 0.8, {}),
    }


def in_a_file(figure, inches):
    drawn, width = json.loads(figure.to_json()), round(117 * inches)
    return drawn | {"layout": for_paper(drawn, width) | {"width": width}}


@needs_chromium
def test_every_figure_fits_a_paper_and_rounds_its_hovers(figures, tmp_path):
    (tmp_path / "page.html").write_text(f"<meta charset='utf-8'><script src='{PLOTLY.as_uri()}'></script><div></div>")
    unrounded = re.compile(r"[1-9]\.?\d*\.\d{4}|\.0*[1-9]\d{4}")
    with opened((tmp_path / "page.html").as_uri()) as page:
        plain = {"data": [{"x": [0, 1], "y": [1 / 3, 1 / 7]}], "layout": {}}
        assert unrounded.search(page.evaluate(HOVERS, plain)[0])
        for name, figure in figures.items():
            for inches in (3.3, 6.7):  # a paper's column, and the least width of three panels across
                drawn = in_a_file(figure, inches)
                hovers = " ".join(page.evaluate(HOVERS, drawn))
                assert re.search(r"\d", hovers), name
                assert not unrounded.search(hovers), (name, hovers)
                assert page.evaluate(COLLISIONS) == [], (name, inches)
                assert drawn["layout"]["height"] < 9 * 117, (name, inches)
                words = " ".join([hovers, *page.locator("text").all_text_contents()])
                assert not re.search(r"[Hh]ead \d+\.\d|rival|beyond|locus|\bunits?\b", words), (name, words)


@needs_chromium
def test_a_saved_heatmap_is_vector_in_its_scales_colours_and_has_no_seams(tmp_path):
    values = np.random.default_rng(0).uniform(0.5, 1, (7, 9))
    values[0, 8] = np.nan
    figure = panels(["Cells"], height=300).update_layout(margin={"l": 60, "r": 90, "t": 50, "b": 50})
    heatmap(figure, {"colorscale": SEQUENTIAL, "cmin": 0, "cmax": 1}, z=values)
    figure.update_xaxes(visible=False).update_yaxes(visible=False, autorange="reversed")
    pdf, svg = image_bytes(figure, "pdf", 5), image_bytes(figure, "svg", 5)
    assert b"/Subtype /Image" not in pdf
    assert b"<image" not in svg

    (tmp_path / "cells.svg").write_bytes(svg)
    cells = {"x": 62, "y": 52, "width": 585 - 150 - 4, "height": 200 - 4}
    (tmp_path / "page.html").write_text(f"<img src='cells.svg' width=585 height=300 data-cells='{json.dumps(cells)}'>")
    with opened((tmp_path / "page.html").as_uri()) as page:
        page.evaluate(
            "svg => document.querySelector('img').src = URL.createObjectURL(new Blob([svg], {type: 'image/svg+xml'}))",
            svg.decode(),
        )
        data, across = page.evaluate(PIXELS)
    pixels = np.reshape(data, (-1, across, 4))[..., :3]
    rows, columns = (
        ((np.arange(n) + 0.5) / n * size).astype(int) for n, size in zip(values.shape, pixels.shape, strict=False)
    )
    scale = [[place, f"rgb{plotly.colors.hex_to_rgb(colour)}"] for place, colour in SEQUENTIAL]
    expected = [unlabel_rgb(colour) for colour in sample_colorscale(scale, np.nan_to_num(values).ravel())]
    assert np.abs(pixels[rows][:, columns].reshape(-1, 3) - expected).max() <= 1
    assert pixels[:, : columns[-2], 0].max() <= 2  # these colours have no red, and the paper behind a seam has


def test_a_file_keeps_every_label_and_warns_when_they_get_too_small():
    def side(n):
        return Folded("Who?", ["word"] * n, ["0.0"], np.eye(n)[None])

    layout = in_a_file(pattern_figure([side(25)], "0.0"), 3.3)["layout"]
    assert layout["xaxis"]["dtick"] == layout["yaxis"]["dtick"] == 1
    assert 7 < layout["xaxis"]["tickfont"]["size"] < 11
    with pytest.warns(ml.MetalocusWarning, match="larger width"):
        in_a_file(pattern_figure([side(80)], "0.0"), 3.3)


def test_a_point_with_no_neighbour_keeps_its_interval():
    figure, middle = panels([""]), np.array([1, 2, np.nan, 4])
    line(figure, range(4), middle, "series", INK, band=(middle - 1, middle + 2))
    (bars,) = (series for series in figure.data if series.error_y.array is not None)
    assert (list(bars.x), list(bars.error_y.arrayminus), list(bars.error_y.array)) == ([3], [1], [2])


def test_the_probes_have_one_line_for_each_position_beside_the_simpler_signals():
    sweep = ml.probe_sweep(synthetic.cache(synthetic.labels(60)))
    *series, signals = sweep.plot().data
    lines = {own.name: own.y for own in series if own.mode == "lines+markers"}
    assert list(lines) == ["before the answer", "after the answer"]
    assert lines["after the answer"] == pytest.approx(
        sweep.frame.query("position == 'answer'")["auroc_beyond"], nan_ok=True
    )
    aurocs = {name.replace("<br>", " "): auroc for name, auroc in zip(signals.y, signals.x, strict=True)}
    strongest = sweep.rivals.loc[sweep.rivals["auroc"].idxmax()]
    assert aurocs[strongest["rival"].removeprefix("a ")] == strongest["auroc"]
    assert aurocs["first-token entropy"] == sweep.entropy.value
    assert aurocs["probe before the answer"] == sweep.frame.query("position == 'prompt'")["auroc_within"].max()


@pytest.mark.parametrize("other", [[], [("What is the capital of a long place?", "What is the capital of B?")]])
def test_a_traces_columns_say_what_they_are_and_name_no_piece_of_the_template(other, model):
    figure = ml.trace(model, PAIRS[:2] + other, "resid_post", layers=[1], positions="each").plot()
    labels = [re.sub(r" \(−?\d+\)$", "", label) for label in figure.layout.xaxis.labelalias.values()]
    subject, mark, *template, last = labels[labels.index("?") - 1 :]
    assert (subject[:7], mark, set(template), last) == ("subject", "?", {"template"}, "last token")
    assert "im_end" in str(figure.data[0].hovertext)


def test_token_ids_have_no_template(model):
    pairs = [tuple(ml.to_tokens(model, text, prompt=ml.Prompt())[0] for text in pair) for pair in PAIRS[:2]]
    figure = ml.trace(model, pairs, "resid_post", layers=[1], positions="each").plot()
    assert "template" not in str(figure.layout.xaxis.labelalias)
