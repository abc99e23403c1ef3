"""The report and a notebook in a real browser, with every outside request blocked."""

import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager

import nbformat
import numpy as np
import pytest
from playwright.sync_api import sync_playwright

import metalocus as ml
from tests import synthetic

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
pytestmark = pytest.mark.skipif(not CHROMIUM and not os.environ.get("CI"), reason="Chromium is not on PATH")
HOSTILE = "</script><s>&lt;<img src=x onerror=alert(1)> $x$ %{y}"
NAMES = ("<s>real", "&lt;fake")


@contextmanager
def opened(url, height=800):
    """A page at laptop width. Leaving the block checks that it raised no error and asked for nothing outside."""
    with sync_playwright() as playwright:
        quiet = ["--disable-gpu", "--disable-background-networking", "--disable-component-update"]
        page = playwright.chromium.launch(executable_path=CHROMIUM, args=quiet).new_page(
            viewport={"width": 1280, "height": height}
        )
        page.set_default_timeout(120_000)
        faults = []
        page.on("pageerror", lambda error: faults.append(error.stack))
        page.on("dialog", lambda dialog: (faults.append("an injected script ran"), dialog.dismiss()))
        page.route(
            lambda to: not to.startswith(("file:", "http://127.0.0.1")),
            lambda route: (faults.append(route.request.url), route.abort()),
        )
        page.goto(url)
        yield page
        assert faults == []
        assert page.locator("s, img[src=x]").count() == 0


def wait_for_views(page, plots, head_views):
    page.wait_for_function(f"document.querySelectorAll('.js-plotly-plot .cartesianlayer').length >= {plots}")
    page.wait_for_function(
        f"[...document.querySelectorAll('.circuits-vis')].filter(v => v.querySelector('canvas')).length >= {head_views}"
    )


@pytest.fixture(scope="module")
def cache_path(model, tmp_path_factory):
    path = tmp_path_factory.mktemp("lab") / "cache"
    questions = [ml.Question(f"{i} {HOSTILE}", [f"{HOSTILE}{i}"], HOSTILE) for i in range(40)]
    ml.capture(model, questions, prompt=ml.Prompt(), max_new_tokens=2, path=path)
    return path


def test_the_report_draws_offline_and_shows_text_as_typed(cache_path, model, tmp_path):
    cache = ml.Cache.open(cache_path).relabel([True, False] * 20, names=NAMES)
    table = cache._rows.table  # a random model will not say this by itself
    cache._rows.table = table.set_column(table.column_names.index("answer"), "answer", [[HOSTILE] * 40])
    with opened(ml.report(cache, tmp_path / "report.html", model=model).as_uri()) as page:
        wait_for_views(page, plots=8, head_views=2)
        verdicts = page.locator("#verdicts").bounding_box()
        assert verdicts["y"] + verdicts["height"] < 800
        assert page.locator(".legendtext").first.text_content().startswith(NAMES[0])
        assert HOSTILE in page.locator(".annotation-text").last.text_content()

        page.evaluate(
            "metalocus.plotly.then(Plotly => Plotly.Fx.hover("
            "document.querySelector('.js-plotly-plot'), [{curveNumber: 1, pointNumber: 0}], 'x2y2'))"
        )
        assert page.locator(".hovertext").text_content().count(HOSTILE) == 4

        page.fill("#search", "17 </script>")
        assert page.locator("#rows td").all_text_contents()[:6] == [
            "17",
            f"17 {HOSTILE}",
            HOSTILE,
            HOSTILE,
            f"{HOSTILE}17",
            NAMES[1],
        ]


def test_the_report_is_small_at_2000_questions(tmp_path):
    assert ml.report(synthetic.cache(np.arange(2000) % 2 == 0), tmp_path / "report.html").stat().st_size < 12e6


def test_a_notebook_draws_offline_in_jupyterlab(cache_path, folder):
    cells = [
        f"import metalocus as ml\nmodel = ml.load_model({str(folder('qwen2'))!r})\n"
        f"cache = ml.Cache.open('cache').relabel([True, False] * 20, names={NAMES!r})\ncache",
        "ml.entropy_test(cache)",
        "ml.show_attention(model, cache.questions[0], prompt=cache.prompt)",
    ]
    lab = cache_path.parent
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    nbformat.write(
        nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)), metadata=kernel),
        lab / "views.ipynb",
    )
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = [
        *("--no-browser", "--allow-root", "--ip=127.0.0.1", f"--port={port}", "--IdentityProvider.token=test"),
        *("--LabApp.expose_app_in_browser=True", "--LabApp.news_url=None", "--LabApp.extension_manager=readonly"),
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    ]
    homes = {f"JUPYTER_{name}_DIR": str(lab / name) for name in ("CONFIG", "DATA", "RUNTIME")}
    with subprocess.Popen([sys.executable, "-m", "jupyterlab", *flags], cwd=lab, env=os.environ | homes) as server:
        try:
            while server.poll() is None and not list(lab.glob("RUNTIME/jpserver-*.json")):
                time.sleep(0.2)
            with opened(f"http://127.0.0.1:{port}/lab/tree/views.ipynb?token=test", height=3000) as page:
                page.wait_for_function(
                    "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status == 'idle'"
                )
                page.evaluate("jupyterapp.commands.execute('notebook:run-all-cells').then(() => {})")
                wait_for_views(page, plots=2, head_views=1)
                assert page.locator(".metalocus td").first.text_content() == HOSTILE
                assert page.locator(".metalocus b").last.text_content() == f"0 {HOSTILE}"
                assert page.locator(".js-plotly-plot .main-svg").first.bounding_box()["width"] > 600
                page.screenshot(path=lab / "jupyterlab.png")
        finally:
            server.terminate()
