"""Each public name's docstring example runs, on the set-up that docs/reference.md states."""

import doctest
import runpy
from pathlib import Path

import pytest

import metalocus as ml

DOCS = Path(__file__).parents[1] / "docs"
REFERENCE = runpy.run_path(str(DOCS / "make_reference.py"))


@pytest.fixture(scope="module")
def names(tmp_path_factory):
    made = {}
    exec(REFERENCE["SETUP"], made)
    return made | {"folder": tmp_path_factory.mktemp("examples")}


@pytest.mark.filterwarnings("ignore::metalocus.MetalocusWarning")
@pytest.mark.parametrize("name", [name for name in ml.__all__ if not name.startswith("Metalocus")])
def test_the_example_runs(name, names):
    example = doctest.DocTestParser().get_doctest(getattr(ml, name).__doc__, dict(names), name, None, None)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted
    assert not failed


def test_the_reference_page_is_up_to_date():
    assert (DOCS / "reference.md").read_text(encoding="utf-8") == REFERENCE["page"](), "Run docs/make_reference.py"
