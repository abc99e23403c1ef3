"""Results in JupyterLab, offline, on a laptop's screen. The tests share one notebook, which has been run."""

import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager

import nbformat
import pytest

import metalocus as ml
from tests.views.browser import HOSTILE, NAMES, click_cell, needs_chromium, opened, wait_until_in_view

pytestmark = needs_chromium
NOTEBOOK = "window.jupyterapp?.shell.currentWidget"
CACHE, ENTROPY, TOKENS, ATTENTION = range(4)


@contextmanager
def jupyterlab(folder):
    """Gives the address of a notebook in `folder`, with {} for its name."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = [
        *("--no-browser", "--allow-root", "--ip=127.0.0.1", f"--port={port}", "--IdentityProvider.token=test"),
        *("--LabApp.expose_app_in_browser=True", "--LabApp.news_url=None", "--LabApp.extension_manager=readonly"),
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    ]
    environment = os.environ | {f"JUPYTER_{name}_DIR": str(folder / name) for name in ("CONFIG", "DATA", "RUNTIME")}
    environment.pop("TQDM_DISABLE", None)
    with subprocess.Popen([sys.executable, "-m", "jupyterlab", *flags], cwd=folder, env=environment) as server:
        try:
            while server.poll() is None and not list(folder.glob("RUNTIME/jpserver-*.json")):
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}/lab/tree/{{}}.ipynb?token=test&reset"
        finally:
            server.terminate()


def command(page, name, on=None, **arguments):
    if on is not None:
        page.evaluate(f"jupyterapp.shell.currentWidget.content.activeCellIndex = {on}")
    page.evaluate("([name, args]) => jupyterapp.commands.execute(name, args).then(() => {})", [name, arguments])


def cell(page, number):
    """Scrolled to, since JupyterLab leaves out the cells that are far from the screen."""
    page.wait_for_function(f"{NOTEBOOK}?.content?.widgets?.length > {number}")
    page.evaluate(f"{NOTEBOOK}.content.scrollToItem({number}, 'start').catch(() => {{}})")
    return page.locator(f".jp-Cell[data-windowed-list-index='{number}']")


def wait_for_attention(output):
    for figure in (output.locator(".plot").first, *(output.locator(".pattern").nth(side) for side in (0, 1))):
        figure.locator(".cartesianlayer").wait_for(state="attached")


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    return tmp_path_factory.mktemp("lab")


@pytest.fixture(scope="module")
def page(model, folder, lab):
    questions = [ml.Question(f"{i} {HOSTILE}", [f"{HOSTILE}{i}"], HOSTILE) for i in range(40)]
    ml.capture(model, questions, prompt=ml.Prompt(), max_new_tokens=2, path=lab / "cache")
    sources = [
        f"import metalocus as ml\nmodel = ml.load_model({str(folder('qwen2'))!r})\n"
        f"cache = ml.Cache.open('cache').relabel([True, False] * 20, names={NAMES!r})\ncache",
        "ml.entropy_test(cache)",
        "ml.show_tokens(cache, 0)",
        "ml.show_attention(model, ['<s>Who?', 'Why is it?'], 1, prompt=cache.prompt)",
    ]
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    cells = list(map(nbformat.v4.new_code_cell, sources))
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=kernel), lab / "views.ipynb")
    with jupyterlab(lab) as address, opened(address.format("views")) as page:
        page.wait_for_function(f"{NOTEBOOK}?.sessionContext?.session?.kernel?.status == 'idle'")
        command(page, "notebook:run-all-cells")
        wait_for_attention(cell(page, ATTENTION))
        command(page, "docmanager:save")
        (lab / "as-run.ipynb").write_bytes((lab / "views.ipynb").read_bytes())
        yield page


def test_a_figure_costs_two_megabytes_and_no_output_is_a_widget(page, lab):
    cells = nbformat.read(lab / "as-run.ipynb", 4).cells
    assert "Loading weights: 100%" in "".join(output.get("text", "") for output in cells[CACHE].outputs)
    assert "jupyter.widget" not in nbformat.writes(nbformat.v4.new_notebook(cells=cells))
    sizes = [len(cells[number].outputs[-1].data["text/html"]) for number in (CACHE, ENTROPY, ATTENTION)]
    assert sizes == pytest.approx([0, 2e6, 2.5e6], abs=2e5)


def test_a_click_on_a_head_brings_both_questions_patterns_into_view(page):
    output = cell(page, ATTENTION)
    assert output.locator(".side b").first.text_content() == "<s>Who?"
    click_cell(page, output.locator(".plot").first, 1, 2)
    wait_until_in_view(output.locator(".heads"))
    assert output.locator(".head").input_value() == "1.2"
    left, right = (side.bounding_box() for side in output.locator(".side").all())
    assert left["y"] == right["y"]


def test_text_and_buttons_are_dark_on_light_in_the_dark_theme(page):
    command(page, "apputils:change-theme", theme="JupyterLab Dark")
    page.locator("body[data-jp-theme-light=false]").wait_for(state="attached")
    output = cell(page, CACHE)
    assert output.locator(".metalocus td").first.text_content() == HOSTILE
    contrast = """element => {
      const brightness = colour => colour.match(/\\d+/g).slice(0, 3).reduce((sum, part) => sum + part / 3, 0);
      let behind = element;
      while (getComputedStyle(behind).backgroundColor === 'rgba(0, 0, 0, 0)') behind = behind.parentElement;
      return brightness(getComputedStyle(behind).backgroundColor) - brightness(getComputedStyle(element).color);
    }"""
    for part in ("button", "th", "td", "p"):
        assert output.locator(f".metalocus {part}").first.evaluate(contrast) > 140


def test_a_figure_draws_whatever_becomes_of_the_other_cells(page):
    command(page, "notebook:copy-cell", on=ATTENTION)
    command(page, "notebook:paste-cell-below")
    wait_for_attention(cell(page, ATTENTION + 1))

    command(page, "notebook:clear-cell-output", on=TOKENS)
    command(page, "notebook:delete-cell", on=ENTROPY)
    command(page, "docmanager:save")
    page.reload()
    for number in (2, 3):
        wait_for_attention(cell(page, number))

    page.wait_for_function(f"{NOTEBOOK}.sessionContext.session?.kernel?.connectionStatus == 'connected'")
    command(page, "notebook:clear-all-cell-outputs")
    command(page, "notebook:run-cell", on=2)  # in the kernel that has shown figures before
    wait_for_attention(cell(page, 2))

    command(page, "notebook:create-output-view", on=2)
    wait_for_attention(page.locator(".jp-LinkedOutputView"))
    command(page, "application:close")


def test_a_notebook_that_is_not_trusted_shows_the_finding_and_says_what_to_do(page, lab):
    notebook = nbformat.read(lab / "as-run.ipynb", 4)
    notebook.cells = [notebook.cells[ATTENTION], notebook.cells[CACHE]]  # which voids its signature
    nbformat.write(notebook, lab / "received.ipynb")
    command(page, "docmanager:open", path="received.ipynb")
    outputs = page.get_by_role("tabpanel", name="received.ipynb").locator(".metalocus")
    output = outputs.first
    output.get_by_text("Trust Notebook").wait_for()
    outputs.locator("table").first.wait_for()
    assert "attends most" in output.locator("p").first.inner_text()
    assert outputs.locator(":is(button, select)").count() == 3
    assert outputs.locator(":is(button, select):visible").count() == 0  # they would do nothing

    page.evaluate("void jupyterapp.commands.execute('notebook:trust')")
    page.get_by_role("button", name="Trust").last.click()
    wait_for_attention(output)
    assert "Trust Notebook" not in output.inner_text()
