"""Each page's examples run, and the built site is whole and works offline."""

import re
import subprocess
import sys
import threading
from functools import cache

import pytest
from bs4 import BeautifulSoup

import metalocus as ml
from metalocus.backends import load
from metalocus.study import run
from tests.grading.test_judge import Endpoint
from tests.manual.examples import DOCS, examples_of, run_page
from tests.views.browser import needs_chromium

README = "../README.md"
PAGES = sorted(page.relative_to(DOCS).as_posix() for page in DOCS.rglob("*.md"))
SET_UP_OF_THE_DOCSTRINGS = "reference/api.md"  # tests/test_examples.py runs it
WITH_EXAMPLES = [page for page in (README, *PAGES) if any(example.runs for example in examples_of(DOCS / page))]


def as_a_case(page):
    saves_a_picture = any(re.search(r'\.(pdf|svg|png)"', example.text) for example in examples_of(DOCS / page))
    return pytest.param(page, marks=[needs_chromium] * saves_a_picture)


@pytest.fixture(scope="module")
def _each_model_is_loaded_once():
    load_model, load_once = load.load_model, cache(load.load_model)

    def load_shared(name, **options):
        is_as_published = isinstance(name, str) and not any(options.values())
        return load_once(name) if is_as_published else load_model(name, **options)

    with pytest.MonkeyPatch.context() as patch:
        for module in (load, run):
            patch.setattr(module, "load_model", load_shared)
        yield


@pytest.fixture
def judge():
    """A stand-in for a strong model: an answer is right if its last word is in the passage."""
    with Endpoint() as server:
        server.reply = lambda asked: "yes" if asked["answer"].split()[-1] in asked.get("passage", "") else "no"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.mark.filterwarnings("ignore::metalocus.MetalocusWarning")
@pytest.mark.usefixtures("_each_model_is_loaded_once")
@pytest.mark.parametrize("page", [as_a_case(page) for page in WITH_EXAMPLES if page != SET_UP_OF_THE_DOCSTRINGS])
def test_the_examples_run(page, judge, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_page(DOCS / page, {"http://127.0.0.1:8080/v1": judge.url})


def test_the_readme_the_tutorial_and_every_guide_have_an_example_that_runs():
    assert {README, "tutorial.md", *(page for page in PAGES if page.startswith("guides/"))} <= set(WITH_EXAMPLES)


def test_the_home_page_links_to_every_other():
    linked = re.findall(r"\]\(([\w/-]+\.md)", (DOCS / "index.md").read_text(encoding="utf-8"))
    assert {"index.md", *linked} == set(PAGES)


@pytest.mark.parametrize(
    ("blocks", "error"),
    [
        ("```python\nx = 1\n```\n```python\nx / 0\n```", ZeroDivisionError),
        ("<!-- not run: -->\n```python\n1 / 0\n```", ZeroDivisionError),
        ("```pycon\n>>> 1 + 1\n3\n```", AssertionError),
        ("```sh\nmetalocus report --no-such-flag\n```", AssertionError),
    ],
)
def test_a_broken_example_fails_unless_it_is_marked_with_a_reason(blocks, error, tmp_path):
    page = tmp_path / "page.md"
    page.write_text(f"# Title\n\n{blocks}")
    with pytest.raises(error):
        run_page(page)
    page.write_text(re.sub(r"```\w", r"<!-- not run: it is broken -->\n\g<0>", f"# Title\n\n{blocks}"))
    assert not examples_of(page)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    subprocess.run([sys.executable, "-m", "mkdocs", "build", "--quiet", "-d", folder], cwd=DOCS.parent, check=True)
    return {
        page.relative_to(folder).as_posix(): BeautifulSoup(page.read_text(encoding="utf-8"), "html.parser")
        for page in folder.rglob("*.html")
    }


def test_the_reference_has_every_public_name_and_shows_examples_as_code(site):
    reference = site["reference/api.html"]
    assert {heading["id"] for heading in reference.select("h2.doc-heading")} == {f"metalocus.{n}" for n in ml.__all__}
    assert not reference.select("blockquote")


def test_the_site_loads_nothing_from_elsewhere(site):
    loaded = {tag.get("src") or tag["href"] for page in site.values() for tag in page.select("[src], link[href]")}
    assert loaded
    assert [address for address in loaded if "//" in address] == []
