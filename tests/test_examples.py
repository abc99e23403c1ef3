"""Each public name's docstring example runs, on the set-up that docs/reference/api.md states."""

import pytest

import metalocus as ml
from tests.manual.examples import DOCS, run_doctest, run_page


@pytest.fixture(scope="module")
def names(tmp_path_factory):
    return run_page(DOCS / "reference/api.md") | {"folder": tmp_path_factory.mktemp("examples")}


@pytest.mark.filterwarnings("ignore::metalocus.MetalocusWarning")
@pytest.mark.parametrize("name", [name for name in ml.__all__ if not name.startswith("Metalocus")])
def test_the_example_runs(name, names):
    run_doctest(getattr(ml, name).__doc__, dict(names), name)
