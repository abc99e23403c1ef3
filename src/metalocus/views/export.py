"""A figure or a table as the bytes of a file."""

import json
import re
from typing import Any

import pandas as pd
import pyarrow as pa
from plotly.graph_objects import Figure

from metalocus.errors import MetalocusError
from metalocus.files import parquet_bytes
from metalocus.views.layouts import stacked

IMAGES = ("pdf", "svg", "png")
COLUMN = 3.3  # inches
PIXELS_AN_INCH = 117  # at which the figures' 13-pixel text is 8 points
DOTS_AN_INCH = {"png": 300, "svg": 96, "pdf": 96}
PANEL_HEIGHT, ALL_PANELS = 160, 420  # pixels; so that four panels and their legend fit a page
FORMULA = r"^(?=\s*[=+\-@＝＋－＠]|[\t\r])"  # where a spreadsheet would start to compute


def image_bytes(figure: Figure, kind: str, inches: float) -> bytes:
    import kaleido
    from kaleido.errors import BrowserClosedError, BrowserFailedError, ChromeNotFoundError

    drawn, width = json.loads(figure.to_json()), round(inches * PIXELS_AN_INCH)
    if width < drawn["layout"]["meta"]["least_width"]:
        drawn["layout"] = stacked(drawn, min(PANEL_HEIGHT, ALL_PANELS // drawn["layout"]["meta"]["panels"]))
    options = {"format": kind, "width": width, "height": round(drawn["layout"]["height"])}
    try:
        scale = DOTS_AN_INCH[kind] / PIXELS_AN_INCH
        return kaleido.calc_fig_sync(drawn, options | {"scale": scale}, kopts={"mathjax": False})
    except (ChromeNotFoundError, BrowserFailedError, BrowserClosedError, FileNotFoundError) as error:
        raise MetalocusError(
            f"A .{kind} file is drawn by Chrome or Chromium, and none could be started. Install one, as with "
            "`plotly_get_chrome` or `apt install chromium`, or set BROWSER_PATH. Or save as .html, which needs none."
        ) from error


def csv_bytes(frame: pd.DataFrame) -> bytes:
    """UTF-8 as Excel expects it, with an apostrophe before any text that it would run as a formula."""
    cells = {name: frame[name].map(_as_text) for name in frame if not pd.api.types.is_numeric_dtype(frame[name])}
    safe = frame.assign(**cells).rename(columns=_as_text)
    return safe.to_csv(index=False, lineterminator="\r\n").encode("utf-8-sig")


def exact_bytes(frame: pd.DataFrame) -> bytes:
    """Parquet. A column of `Site`s, or of both numbers and words as positions can be, becomes text."""
    mixed = [name for name in frame if pd.api.types.infer_dtype(frame[name]) in ("mixed", "mixed-integer")]
    return parquet_bytes(pa.Table.from_pandas(frame.astype(dict.fromkeys(mixed, "string")), preserve_index=False))


def _as_text(value: Any) -> Any:
    return re.sub(FORMULA, "'", value) if isinstance(value, str) else value
