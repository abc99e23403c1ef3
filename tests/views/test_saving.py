import re
import struct
from functools import partial

import pandas as pd
import pytest

import metalocus as ml
from metalocus.cli.compare import compare
from metalocus.cli.report import report
from tests import synthetic
from tests.views.browser import HOSTILE, drag, needs_chromium, opened, wait_for_views

PAIRS = [(f"{HOSTILE} {i}?", f"What is {i} x?") for i in range(6)]


@pytest.fixture(scope="module")
def sweep(model):
    return ml.patch_sweep(model, PAIRS, layers=[0, 2], alphas=[0, 1], controls=["noise"], prompt=ml.Prompt())


def test_a_frame_is_exact_as_parquet_and_inert_as_csv(sweep, model, tmp_path):
    sweep.save(tmp_path / "rows.parquet")
    pd.testing.assert_frame_equal(pd.read_parquet(tmp_path / "rows.parquet"), sweep.frame, check_dtype=False)
    sweep.save(tmp_path / "rows.CSV")
    rows = pd.read_csv(tmp_path / "rows.CSV")
    assert rows.donor.tolist() == [f"'{text}" for text in sweep.frame.donor]
    assert rows.change.tolist() == pytest.approx(sweep.frame.change.tolist())
    assert (rows.change < 0).any()


@needs_chromium
def test_a_figure_fits_a_papers_column(tmp_path):
    result = ml.variance_sweep(synthetic.cache(synthetic.labels(60)))
    result.save(tmp_path / "figure.pdf")
    width, height = re.search(rb"/MediaBox \[0 0 ([\d.]+) ([\d.]+)", (tmp_path / "figure.pdf").read_bytes()).groups()
    assert float(width) / 72 == pytest.approx(3.3, abs=0.05)
    assert float(height) / 72 < 6
    result.save(tmp_path / "figure.png", width=7.2)
    png = (tmp_path / "figure.png").read_bytes()
    assert int.from_bytes(png[16:20]) == pytest.approx(7.2 * 300, abs=3)
    assert int.from_bytes(png.partition(b"pHYs")[2][:4]) * 0.0254 == pytest.approx(300, abs=0.1)
    result.save(tmp_path / "figure.JPEG")
    jpeg = (tmp_path / "figure.JPEG").read_bytes()
    assert struct.unpack_from(">H4x5s2xBHH", jpeg) == (0xFFD8, b"JFIF\0", 1, 300, 300)  # 1: in inches


def test_a_missing_browser_and_bad_options_say_what_to_do(sweep, tmp_path, monkeypatch):
    monkeypatch.setenv("BROWSER_PATH", str(tmp_path / "absent"))
    bad = {"a.svg": ({}, "plotly_get_chrome"), "a.doc": ({}, ".pdf"), "a.pdf": ({"width": 600}, "inches")}
    for name, (options, words) in (bad | {"a.csv": ({"layer": 0}, "whole result")}).items():
        with pytest.raises(ml.MetalocusError, match=words):
            sweep.save(tmp_path / name, **options)
    assert not list(tmp_path.iterdir())


def test_every_file_is_what_its_name_says(sweep, model, tmp_path):
    cache, attention = synthetic.cache(synthetic.labels(40)), ml.show_attention(model, "Who?", 0)
    for name in ("x.gif", "x.EPS", "x.tiff", "x.txt"):
        for save in (
            sweep.save,
            attention.save,
            partial(ml.report, cache),
            partial(report, tmp_path),
            partial(compare, []),
        ):
            with pytest.raises(ml.MetalocusError, match=r"\.html"):
                save(tmp_path / name)
    for name in ("report.pdf", "report.jpg"):
        with pytest.raises(ml.MetalocusError, match=r"\.html"):
            ml.report(cache, tmp_path / name)
    assert not list(tmp_path.iterdir())
    for name in ("page", "page.htm", "head-22.3", "qwen-0.5b"):
        attention.save(tmp_path / name)
        assert (tmp_path / name).read_text(encoding="utf-8").startswith("<!doctype html>")


def test_blocks_that_are_not_adjacent_keep_their_intervals_and_no_line_joins_them(sweep):
    heatmap, *series = sweep.plot().data
    assert list(heatmap.y) == [0, 2]
    assert {drawn.mode for drawn in series} == {"markers"}
    for drawn, (_, rows) in zip(series, sweep.tests.groupby("condition", sort=False), strict=False):
        assert list(drawn.x) == [0, 2]
        assert drawn.y - drawn.error_y.arrayminus == pytest.approx(rows["low"].to_numpy())
        assert drawn.y + drawn.error_y.array == pytest.approx(rows["high"].to_numpy())


@needs_chromium
def test_a_page_shows_any_blocks_curves_and_keeps_its_ticks_on_a_zoom(sweep, tmp_path):
    sweep.save(tmp_path / "sweep.html")
    with opened((tmp_path / "sweep.html").as_uri()) as page:
        wait_for_views(page, 1)
        page.select_option(".choice", "block 2")
        page.get_by_text("Patching block 2").wait_for()
        drag(page, page.locator(".plot"), (0.21, 0), (0.26, 0))
        page.wait_for_function("document.querySelector('.plot').layout.xaxis.range[1] < 0.3")
        assert page.locator(".xtick").count() > 2
