"""The report as a reader uses it."""

import csv
import re

import numpy as np
import pytest
from bs4 import BeautifulSoup

import metalocus as ml
from metalocus.study.experiments import observe
from metalocus.study.replay import Replay
from metalocus.study.report import Study
from tests import synthetic
from tests.views.browser import COLLISIONS, HOSTILE, NAMES, click_cell, needs_chromium, opened, wait_for_views

pytestmark = pytest.mark.filterwarnings("ignore::metalocus.MetalocusWarning")


@pytest.fixture(scope="module")
def cache(model):
    questions = [ml.Question(f"{HOSTILE} Zürich {i}", [f"{HOSTILE}{i}"], HOSTILE) for i in range(40)]
    cache = ml.capture(model, questions, prompt=ml.Prompt(), max_new_tokens=2).relabel([True, False] * 20, names=NAMES)
    table = cache._rows.table  # a random model will not say this by itself
    cache._rows.table = table.set_column(table.column_names.index("answer"), "answer", [[HOSTILE] * 40])
    return cache


@pytest.fixture(scope="module")
def report(cache, model, tmp_path_factory):
    return ml.report(cache, tmp_path_factory.mktemp("report") / "report.html", model=model)


def visible_text(path):
    page = BeautifulSoup(path.read_text(encoding="utf-8"), "html.parser")
    return page.main.get_text(" ")


def downloaded(page, name):
    with page.expect_download() as download:
        page.get_by_role("button", name=f"Download {name}.csv").click()
    assert download.value.suggested_filename == f"{name}.csv"
    with download.value.path().open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


@needs_chromium
def test_figures_fit_a_laptop_and_a_phone_and_open_heads(report):
    with opened(report.as_uri()) as page:
        plots = page.locator(".plot")
        wait_for_views(page, plots.count(), head_views=6)
        assert plots.count() == 11
        assert page.evaluate(COLLISIONS) == []
        names = plots.evaluate_all("plots => plots.map(plot => plot._context.toImageButtonOptions.filename)")
        assert len(set(names)) == len(names)
        legends = page.locator(".legendtext").all_text_contents()
        assert f"{NAMES[0]} donor" in legends
        assert not re.search("known|_", " ".join(legends))
        assert [side[:9] for side in page.locator(".side b").all_text_contents()[:2]] == ["<s>real: ", "&lt;fake:"]

        for number in (1, -1):  # the map of locality, and the trace of heads
            chart = plots.nth(number).locator("..")
            assert chart.locator(".head option").count() == 12
            for head, block in ((3, 1), (0, 2)):
                click_cell(page, plots.nth(number), head, block)
                assert chart.locator(".head").input_value() == f"{block}.{head}"
                page.wait_for_timeout(600)

        page.set_viewport_size({"width": 390, "height": 800})
        fits = "plot => plot._fullLayout.width <= Math.max(390, plot.layout.meta.narrowest)"  # a wider one scrolls
        page.wait_for_function(f"[...document.querySelectorAll('.plot')].every({fits})")
        assert page.evaluate(COLLISIONS) == []
        assert page.evaluate("document.documentElement.scrollWidth") == 390


@needs_chromium
def test_the_questions_sort_search_open_and_download(report, cache):
    frame = cache.frame
    with opened(report.as_uri()) as page:
        cells = page.locator("#rows tr").first.locator("td")
        page.click("#sure")
        wrong = frame[~frame.known].sort_values("entropy")
        assert cells.first.text_content() == str(wrong.index[0])
        rows = downloaded(page, "questions")
        assert [row["question"] for row in rows] == [f"'{text}" for text in wrong.question]
        assert [float(row["entropy"]) for row in rows] == pytest.approx(wrong.entropy.tolist(), abs=1e-4)
        page.get_by_role("button", name="Entropy (nats)").click()
        assert cells.first.text_content() == str(wrong.index[-1])

        page.fill("#search", "  ZURICH   17 ")
        assert cells.all_text_contents()[:6] == ["17", frame.question[17], HOSTILE, HOSTILE, f"{HOSTILE}17", NAMES[1]]
        cells.first.click()
        assert page.locator(".opened span").all_text_contents() == cache.tokens.query("row == 17").token.tolist()
        page.goto("about:blank")
        page.go_back()
        page.wait_for_selector("#rows tr")
        assert (page.input_value("#search"), page.text_content("#count")) == ("  ZURICH   17 ", "1–1 of 1")
        assert len(downloaded(page, "head-locality")) == 12


def test_it_speaks_in_words(report):
    text = visible_text(report).partition("How this run was made")[0]
    assert not re.search(r"\bnan\b|or_gate|kl_score|_donor|random_direction", text)
    assert f"{NAMES[0]} stands where the paper has Known" in text


@pytest.mark.parametrize(
    "options",
    [{"lengths": np.repeat([9, 20], 20)}, {"categories": ["a"] * 20 + ["b"] * 20}, {"entropy": np.ones(40)}],
    ids=["separated", "confounded", "constant"],
)
def test_what_cannot_be_measured_is_not_printed_as_nan(options, tmp_path):
    page = ml.report(synthetic.cache(np.arange(40) < 20, **options), tmp_path / "report.html")
    assert not re.search(r"\bnan\b", visible_text(page))


def test_a_verdict_and_its_section_have_one_source_whatever_the_target(tmp_path):
    known = synthetic.labels(2000)
    cache = synthetic.cache(known, entropy=np.random.default_rng(0).normal(size=2000) + 5 + ~known)
    study = Study(cache, observe(cache, seed=0, coverage=0.9), Replay(), {})
    study.write_page(tmp_path / "report.html")
    text = visible_text(tmp_path / "report.html")
    assert text.count(study.claims[3].reason) == text.count(study.claims[3].evidence) == 1
    assert all(
        f"{study.seen.papers_gate.accuracy:.1%}" in words
        for words in (study.claims[3].reason, study.claims[3].evidence)
    )
    assert "your target, a coverage of 90%" in text
    assert (tmp_path / "report.html").stat().st_size < 4e6
