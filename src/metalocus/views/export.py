"""A figure or a table as the bytes of a file."""

import asyncio
import json
import re
import struct
import zlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
from plotly.graph_objects import Figure

from metalocus.errors import InputError, MetalocusError
from metalocus.files import parquet_bytes
from metalocus.views.layouts import PIXELS_AN_INCH, for_paper

IMAGES = ("pdf", "svg", "png", "jpg")
OTHER_SPELLINGS = {"htm": "html", "jpeg": "jpg"}
COLUMN = 3.3  # inches
BITMAP_DOTS, VECTOR_DOTS = 300, 96  # an inch
VECTOR_SCRIPTS = [Path(__file__).parent / "templates" / name for name in ("vector.js", "kaleido.js")]
FORMULA = r"^(?=\s*[=+\-@＝＋－＠]|[\t\r])"  # where a spreadsheet would start to compute


def file_kind(path: Path, kinds: Sequence[str]) -> str:
    """Which of `kinds` a file's name asks for. A name with no format's ending, such as `qwen2.5`, is a page's."""
    ending = path.suffix.lower().removeprefix(".")
    kind = OTHER_SPELLINGS.get(ending, ending) if ending[:1].isalpha() else "html"
    if kind not in kinds:
        raise InputError(
            f"Cannot save as {path.name!r}. End the name in {'one of ' * (len(kinds) > 1)}.{', .'.join(kinds)}."
        )
    return kind


def image_bytes(figure: Figure, kind: str, inches: float) -> bytes:
    import kaleido
    from kaleido.errors import BrowserClosedError, BrowserFailedError, ChromeNotFoundError

    drawn, width = json.loads(figure.to_json()), round(inches * PIXELS_AN_INCH)
    drawn["layout"] = for_paper(drawn, width)
    scale = (VECTOR_DOTS if kind in ("pdf", "svg") else BITMAP_DOTS) / PIXELS_AN_INCH
    options: Any = {"format": kind, "width": width, "height": round(drawn["layout"]["height"]), "scale": scale}
    page = kaleido.PageGenerator(mathjax=False, others=[script.as_uri() for script in VECTOR_SCRIPTS])
    try:
        # A notebook's thread has an event loop already, and `calc_fig_sync` ignores our page if the user runs a server.
        with ThreadPoolExecutor(1) as thread:
            data = thread.submit(asyncio.run, kaleido.calc_fig(drawn, options, kopts={"page_generator": page})).result()
    except (ChromeNotFoundError, BrowserFailedError, BrowserClosedError, FileNotFoundError) as error:
        raise MetalocusError(
            f"A .{kind} file is drawn by Chrome or Chromium, and none could be started. Install one, as with "
            "`plotly_get_chrome` or `apt install chromium`, or set BROWSER_PATH. Or save as .html, which needs none."
        ) from error
    return _with_resolution(data, kind)


def csv_bytes(frame: pd.DataFrame) -> bytes:
    """UTF-8 as Excel expects it, with an apostrophe before any text that it would run as a formula."""
    cells = {name: frame[name].map(_as_text) for name in frame if not pd.api.types.is_numeric_dtype(frame[name])}
    safe = frame.assign(**cells).rename(columns=_as_text)
    return safe.to_csv(index=False, lineterminator="\r\n").encode("utf-8-sig")


def exact_bytes(frame: pd.DataFrame) -> bytes:
    """Parquet. A column of `Site`s, or of both numbers and words as positions can be, becomes text."""
    mixed = [name for name in frame if pd.api.types.infer_dtype(frame[name]) in ("mixed", "mixed-integer")]
    return parquet_bytes(pa.Table.from_pandas(frame.astype(dict.fromkeys(mixed, "string")), preserve_index=False))


def _with_resolution(image: bytes, kind: str) -> bytes:
    """With a bitmap's dots an inch recorded, so that LaTeX and Word give it the size that was asked for."""
    if kind == "png":
        after_header, dots_a_metre = 33, round(BITMAP_DOTS / 0.0254)
        chunk = struct.pack(">4sIIB", b"pHYs", dots_a_metre, dots_a_metre, 1)
        return image[:after_header] + struct.pack(">I13sI", 9, chunk, zlib.crc32(chunk)) + image[after_header:]
    if kind == "jpg":
        after_version, in_inches = 13, 1  # in the JFIF header
        density = struct.pack(">BHH", in_inches, BITMAP_DOTS, BITMAP_DOTS)
        return image[:after_version] + density + image[after_version + len(density) :]
    return image


def _as_text(value: Any) -> Any:
    return re.sub(FORMULA, "'", value) if isinstance(value, str) else value
