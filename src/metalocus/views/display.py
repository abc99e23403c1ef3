"""HTML that draws itself with no network, in a notebook or a file.

Each fragment holds its own data and libraries, compressed, so that it draws whatever becomes of a notebook's other
outputs. Plotly's own MIME type would be smaller, but it is blank when the kernel and the server are in different
environments, and cannot open a head's attention on a click. circuitsvis's own display loads from a CDN.
"""

import gzip
import json
from base64 import b64encode
from functools import cache
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from uuid import uuid4

import jinja2
import numpy as np
import pandas as pd
from markupsafe import Markup

from metalocus.views.export import FORMULA
from metalocus.views.layouts import stacked
from metalocus.views.parts import Chart, Table, View

PANEL_HEIGHT = 210
_BUNDLES = {  # each library's file, and what its code defines
    "plotly": ("package_data/plotly.min.js", "module.exports"),
    "circuitsvis": ("dist/cdn/iife.js", "CircuitsVis"),
}


def render(template: str, **context: Any) -> str:
    return _environment().get_template(template).render(**context)


def view_html(view: View) -> str:
    return render("result.html", view=view)


def page_html(title: str, fragment: str) -> str:
    """One of this module's fragments as a file of its own."""
    return render("page.html", title=title, fragment=Markup(fragment))


def cache_html(summary: str, frame: pd.DataFrame, names: tuple[str, str], ungraded: np.ndarray) -> str:
    """A category's share counts its `ungraded` answers as wrong."""
    groups = frame.assign(known=frame["known"].astype("Float64").mask(ungraded, 0)).groupby(
        frame["category"].fillna("no category"), sort=False
    )
    means = groups.agg(questions=("question", "size"), share=("known", "mean"), entropy=("entropy", "mean"))
    headings = ["category", "questions", f"share {names[0]}", "mean entropy (nats)"]
    categories = means.head(20).reset_index().set_axis(headings, axis=1)
    sample = frame[["question", "answer", "gold", "known", "entropy"]].head(5)
    return render("cache.html", summary=summary, tables=[Table("categories", categories), Table("sample", sample)])


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("metalocus.views"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(bundle=_bundle, new_name=lambda: f"metalocus-{uuid4().hex}", FORMULA=FORMULA)
    environment.filters.update(cell=_cell, packed_chart=_packed_chart, packed_table=_packed_table)
    return environment


@cache
def _bundle(package: str) -> dict[str, str]:
    file, exported = _BUNDLES[package]
    spec = find_spec(package)  # importing circuitsvis would probe the internet
    code = (Path(str(spec and spec.origin)).parent / file).read_text(encoding="utf-8")
    return {"version": version(package), "exported": exported, "packed": _packed(code)}


def _packed_chart(chart: Chart) -> str:
    figures = [json.loads(figure.to_json()) for figure in chart.figures.values()]
    both_layouts = [figure | {"stacked": stacked(figure, PANEL_HEIGHT)} for figure in figures]
    return _packed(json.dumps({"figures": both_layouts, "picker": chart.picker and chart.picker.props()}))


def _packed_table(frame: pd.DataFrame) -> str:
    return _packed(frame.to_json(orient="split", index=False, double_precision=15, default_handler=str))


def _packed(text: str) -> str:
    return b64encode(gzip.compress(text.encode(), compresslevel=6, mtime=0)).decode()


def _cell(value: Any) -> str:
    return "" if pd.isna(value) else f"{value:.3g}" if isinstance(value, float) else str(value)
