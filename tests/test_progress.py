"""Progress bars in a real kernel, where tqdm would make widgets."""

import os

import nbformat
from nbclient import NotebookClient

CELLS = [
    "from metalocus.progress import ProgressBar, text_progress_bars\nfrom huggingface_hub.utils import tqdm as hub_bar",
    "for _ in ProgressBar(range(3), desc='Ours'): pass",
    "with text_progress_bars():\n    bar = hub_bar(total=3, desc='Theirs', disable=None)\n    bar.update(3)",
    "del bar\nfor _ in hub_bar(range(3), desc='The user’s'): pass",
]


def test_bars_are_text_during_our_calls_and_the_users_own_stay_widgets():
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, CELLS)))
    NotebookClient(notebook).execute(env={name: value for name, value in os.environ.items() if name != "TQDM_DISABLE"})
    _, ours, theirs, users = (cell.outputs for cell in notebook.cells)
    for outputs, title in ((ours, "Ours"), (theirs, "Theirs")):
        assert {output.get("name") for output in outputs} == {"stdout"}
        assert f"{title}: 100%" in "".join(output.text for output in outputs)
    assert ["application/vnd.jupyter.widget-view+json" in output.get("data", {}) for output in users] == [True]
