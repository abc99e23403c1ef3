"""HTML that draws itself with no network, in a notebook or a file.

Each fragment carries the libraries that it needs, compressed, and a page unpacks each library once. Plotly's own
notebook renderer is blank when the kernel and the server are in different environments, and circuitsvis's loads
from a CDN and escapes nothing.
"""

import gzip
import json
from base64 import b64encode
from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from uuid import uuid4

import jinja2
import pandas as pd
from markupsafe import Markup
from plotly.graph_objects import Figure

from metalocus.views.attention import Folded, HeadPicker
from metalocus.views.tokens import ColouredAnswer

_BUNDLES = {"plotly": "package_data/plotly.min.js", "circuitsvis": "dist/cdn/iife.js"}


def render(template: str, **context: Any) -> str:
    return _environment().get_template(template).render(**context)


def result_html(
    finding: str,
    figure: Figure,
    caveats: Sequence[str],
    heads: Sequence[Folded] = (),
    picker: HeadPicker | None = None,
    table: pd.DataFrame | None = None,
    answer: ColouredAnswer | None = None,
) -> str:
    beside = {"heads": heads, "picker": picker, "table": table, "answer": answer}
    return render("result.html", finding=finding, figure=figure, caveats=caveats, **beside)


def page_html(title: str, fragment: str) -> str:
    """One of this module's fragments as a file of its own."""
    return render("page.html", title=title, fragment=Markup(fragment))


def cache_html(summary: str, frame: pd.DataFrame, names: tuple[str, str]) -> str:
    groups = frame.assign(known=frame["known"].astype("Float64")).groupby(
        frame["category"].fillna("no category"), sort=False
    )
    table = groups.agg(questions=("question", "size"), share=("known", "mean"), entropy=("entropy", "mean"))
    sample = frame[["question", "answer", "gold", "known", "entropy"]].head(5)
    return render("cache.html", summary=summary, categories=table.head(20), sample=sample, names=names)


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("metalocus.views"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(bundle=_bundle, new_id=lambda: f"metalocus-{uuid4().hex}")
    environment.filters.update(plotly=lambda figure: json.loads(figure.to_json()), cell=_cell)
    return environment


@cache
def _bundle(package: str) -> str:
    spec = find_spec(package)  # importing circuitsvis would probe the internet
    script = Path(str(spec and spec.origin)).parent / _BUNDLES[package]
    return b64encode(gzip.compress(script.read_bytes(), compresslevel=6, mtime=0)).decode()


def _cell(value: Any) -> str:
    return "" if pd.isna(value) else f"{value:.3g}" if isinstance(value, float) else str(value)
