"""Twenty results in JupyterLab, offline."""

import os
import socket
import subprocess
import sys
import time

import nbformat

import metalocus as ml
from tests.views.browser import HOSTILE, NAMES, needs_chromium, opened, wait_for_views

IS_IDLE = "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status == 'idle'"


def command(page, name):
    page.evaluate(f"jupyterapp.commands.execute('{name}').then(() => {{}})")


@needs_chromium
def test_a_notebook_is_small_and_draws_after_a_reload(model, folder, tmp_path):
    lab, questions = tmp_path, [ml.Question(f"{i} {HOSTILE}", [f"{HOSTILE}{i}"], HOSTILE) for i in range(40)]
    ml.capture(model, questions, prompt=ml.Prompt(), max_new_tokens=2, path=lab / "cache")
    cells = [
        f"import metalocus as ml\nmodel = ml.load_model({str(folder('qwen2'))!r})\n"
        f"cache = ml.Cache.open('cache').relabel([True, False] * 20, names={NAMES!r})\ncache",
        "ml.entropy_test(cache)",
        "ml.show_attention(model, cache.questions[0], prompt=cache.prompt)",
        "for row in range(18):\n    display(ml.show_tokens(cache, row))",
    ]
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
                page.wait_for_function(IS_IDLE)
                command(page, "notebook:run-all-cells")
                wait_for_views(page, plots=3, head_views=1)
                assert page.locator(".metalocus td").first.text_content() == HOSTILE
                assert page.locator(".side b").text_content() == f"0 {HOSTILE}"
                assert page.locator(".js-plotly-plot .main-svg").first.bounding_box()["width"] > 600

                page.evaluate("jupyterapp.shell.currentWidget.content.activeCellIndex = 1")
                command(page, "notebook:run-cell")  # which replaces the output that held Plotly
                command(page, "docmanager:save")
                page.reload()
                wait_for_views(page, plots=3, head_views=1)
                assert page.locator(".plot").count() == 20
                assert (lab / "views.ipynb").stat().st_size < 20 * 2.1e6
        finally:
            server.terminate()
