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
from tests.views.browser import (
    COLLISIONS,
    HOSTILE,
    NAMES,
    click_cell,
    drag,
    needs_chromium,
    on_screen,
    opened,
    swipe_up,
    wait_for_views,
    wait_until_in_view,
)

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


def is_inside(inner, outer):
    return all(
        outer[start] - 1 <= inner[start] and inner[start] + inner[size] <= outer[start] + outer[size] + 1
        for start, size in (("x", "width"), ("y", "height"))
    )


@needs_chromium
class TestOnALaptop:
    @pytest.fixture(scope="class")
    @classmethod
    def page(cls, report):
        with opened(report.as_uri(), height=720) as page:
            wait_for_views(page, 11, head_views=6)
            yield page

    def test_figures_fit_and_have_names_of_their_own(self, page):
        plots = page.locator(".plot")
        assert plots.count() == 11
        assert page.evaluate(COLLISIONS) == []
        names = plots.evaluate_all("plots => plots.map(plot => plot._context.toImageButtonOptions.filename)")
        assert len(set(names)) == len(names)
        legends = page.locator(".legendtext").all_text_contents()
        assert f"{NAMES[0]} donor" in legends
        assert not re.search("known|_", " ".join(legends))
        assert [side[:9] for side in page.locator(".side b").all_text_contents()[:2]] == ["<s>real: ", "&lt;fake:"]

    @pytest.mark.parametrize(("name", "both_fit"), [("head-locality", False), ("trace-head", True)])
    def test_a_click_on_a_head_brings_its_patterns_into_view_side_by_side_if_both_fit(self, page, name, both_fit):
        """The first figure's patterns show all of these long questions, and the trace's only where they differ."""
        chart = page.locator(f"[data-chart][data-name={name}]")
        click_cell(page, chart.locator(".plot"), 3, 1)
        heads = chart.locator(".heads")
        wait_until_in_view(heads, share=min(0.99, 690 / heads.bounding_box()["height"]))  # as much as the screen holds
        assert chart.locator(".pattern .annotation-text").all_text_contents() == ["L1H3"] * 2
        left, right = chart.locator(".side").evaluate_all("sides => sides.map(side => side.offsetTop)")
        assert (left == right) == both_fit
        assert chart.locator(".pattern").evaluate_all("own => own.every(box => box.scrollWidth <= box.clientWidth)")

    def test_the_section_on_attention_shows_any_head_and_saves_it(self, page):
        chart = page.locator("[data-chart][data-name=attention]")
        assert chart.locator(".head option").count() == 12
        chart.locator(".head").select_option(label="L2H1")
        with page.expect_download() as download:
            chart.locator(".pattern").last.get_by_role("button", name="Download").click()
        assert download.value.suggested_filename == "attention-L2H1-2.svg"
        assert "L2H1" in download.value.path().read_text(encoding="utf-8")

    def test_a_double_click_undoes_a_zoom_every_time(self, page):
        plot = page.locator("[data-name=head-locality] .plot")
        ranges = "plot => JSON.stringify([plot._fullLayout.xaxis.range, plot._fullLayout.yaxis.range])"
        whole = plot.evaluate(ranges)
        for width in (1100, 1280):
            drag(page, plot, (0, 0), (2, 1))
            page.wait_for_function(f"plot => ({ranges})(plot) != '{whole}'", arg=plot.element_handle())
            page.set_viewport_size({"width": width, "height": 720})
            page.wait_for_function("plot => plot.layout.width == plot.clientWidth", arg=plot.element_handle())
            page.mouse.dblclick(*on_screen(plot, 1, 0.5))
            page.wait_for_function(f"plot => ({ranges})(plot) == '{whole}'", arg=plot.element_handle())

    def test_a_token_shows_its_numbers_by_keyboard(self, page):
        page.locator("#rows tr").first.press("Enter")
        page.keyboard.press("Tab")
        page.keyboard.press("ArrowRight")
        assert page.text_content(".tip") == page.locator(".opened span").first.get_attribute("title")

    def test_printed_figures_fit_the_paper(self, page):
        page.emulate_media(media="print")
        page.evaluate("dispatchEvent(new Event('beforeprint'))")
        page.set_viewport_size({"width": 700, "height": 1000})  # A4, less its margins
        titles = page.locator(".js-plotly-plot :is(.annotation-text, .cbaxis, .xaxislayer-above)")
        assert max(titles.evaluate_all("parts => parts.map(part => part.getBoundingClientRect().right)")) <= 700
        assert min(page.locator(".plot").evaluate_all("plots => plots.map(plot => plot.offsetHeight)")) > 100
        assert page.evaluate(COLLISIONS) == []


@needs_chromium
class TestOnAPhone:
    SCREEN = {"x": 0, "y": 0, "width": 390, "height": 800}  # noqa: RUF012

    @pytest.fixture(scope="class")
    @classmethod
    def page(cls, report):
        with opened(report.as_uri(), width=390, touch=True) as page:
            wait_for_views(page, 11)
            yield page

    def test_figures_fit_below_their_toolbars(self, page):
        assert page.evaluate(COLLISIONS) == []
        assert page.evaluate("document.documentElement.scrollWidth") == 390
        for plot in page.locator(".plot").all():
            toolbar, drawing = plot.locator(".modebar").bounding_box(), plot.locator(".main-svg").first.bounding_box()
            assert is_inside(toolbar, plot.bounding_box())
            assert toolbar["y"] + toolbar["height"] <= drawing["y"] + 1

    def test_a_tap_shows_a_whole_tooltip(self, page):
        plot = page.locator(".plot").first
        point = plot.locator(".scatterlayer .point").first
        point.scroll_into_view_if_needed()
        place = point.bounding_box()
        page.touchscreen.tap(place["x"] + place["width"] / 2, place["y"] + place["height"] / 2)
        tooltip = plot.locator(".hovertext")
        assert "Zürich" in tooltip.text_content()
        assert is_inside(tooltip.bounding_box(), plot.bounding_box())
        assert is_inside(tooltip.locator("text").bounding_box(), tooltip.locator("path").bounding_box())

    def test_a_question_shows_its_answers_and_a_tap_its_tokens_numbers(self, page, cache):
        row = page.locator("#rows tr").first
        row.tap()
        assert all(is_inside(cell.bounding_box(), self.SCREEN) for cell in row.locator("td").all())
        page.locator(".opened span").last.tap()
        entropy = re.search(r"entropy ([\d.]+)", page.text_content(".tip"))[1]
        assert float(entropy) == pytest.approx(cache.tokens.query("row == 0").entropy.iloc[-1], abs=0.01)
        assert is_inside(page.locator(".tip").bounding_box(), self.SCREEN)

    def test_a_swipe_over_a_figure_scrolls_the_page(self, page):
        plot = page.locator("[data-name=head-locality] .plot")
        start, before = on_screen(plot, 1, 0), page.evaluate("scrollY")
        swipe_up(page, *start)
        page.wait_for_function(f"scrollY > {before + 50}")
        assert plot.evaluate("plot => plot._fullLayout.yaxis.range") == [-0.5, 2.5]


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

        for search in ("3", "row 3", "#3"):  # other rows hold a 3 in their text
            page.fill("#search", search)
            assert cells.first.text_content() == "3"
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


def test_it_gives_each_caveat_once(report, cache):
    caveats = [item.get_text() for item in BeautifulSoup(report.read_text(encoding="utf-8"), "html.parser")("li")]
    assert len(set(caveats)) == len(caveats)
    assert {*ml.entropy_test(cache).caveats, *ml.head_locality(cache).caveats} <= set(caveats)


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
