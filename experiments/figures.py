"""Draw the figures of the README and the manual from data/results/. Needs Chrome or Chromium.

python experiments/figures.py
"""

import argparse
import json
from pathlib import Path

import pandas as pd
from paper_tables import SETS, Run
from study import MODELS, RESULTS

from metalocus.cache.cache import NAMES
from metalocus.intervene.patch_finding import condition_styles
from metalocus.views.export import image_bytes
from metalocus.views.style import GREY, INK, SERIES, axes, line, panels, rule

FIGURES = Path(__file__).parents[1] / "docs" / "figures"
INCHES = 7.2


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=RESULTS)
    parser.add_argument("--out", type=Path, default=FIGURES)
    args = parser.parse_args()
    for draw in (journey, locus_map, patching_by_block, escalation):
        save(draw(args.results), args.out / f"{draw.__name__.replace('_', '-')}.png")


def save(figure, path):
    path.write_bytes(image_bytes(figure, "png", INCHES))
    print(f"Wrote {path}")


def title_of(model):
    return Path(MODELS[model]).name.removesuffix("-Instruct").replace("-0425", "")


def journey(results):
    files = {model: results / "mechanism" / f"{model}-entropy_journey.json" for model in MODELS}
    files = {model: path for model, path in files.items() if path.exists()}
    figure = panels(list(map(title_of, files)), shared_yaxes=True, horizontal_spacing=0.03, height=380)
    places = {"differing": ("patched at the subject", SERIES[1]), "last": ("patched at the last token", INK)}
    for col, path in enumerate(files.values(), 1):
        for position, rows in pd.DataFrame(json.loads(path.read_bytes())["cells"]).groupby("position"):
            line(figure, rows["layer"], rows["recovered"], *places[position], band=(rows["low"], rows["high"]), col=col)
        rule(figure, 0, col)
        axes(figure, "Block", "Share of the doubt removed" * (col == 1), col)
    return figure.update_yaxes(tickformat=".0%")


def locus_map(results):
    layout = {"shared_yaxes": "all", "horizontal_spacing": 0.03, "vertical_spacing": 0.12}
    figure = panels([*map(title_of, MODELS), *[""] * len(MODELS)], rows=2, height=520, **layout)
    for row, (questions, name) in enumerate(SETS.items(), 1):
        for col, model in enumerate(MODELS, 1):
            blocks = Run(results / f"{model}-{questions}.json").table("variance").query("kind == 'resid_post'")
            band = blocks["r_beyond_low"], blocks["r_beyond_high"]
            line(figure, blocks["layer"], blocks["r_beyond"], "", INK, band=band, row=row, col=col, showlegend=False)
            locus = blocks.query("passes")
            dots = {"mode": "markers", "marker": {"size": 7}, "row": row, "col": col}
            line(figure, locus["layer"], locus["r_beyond"], "in the locus", SERIES[1], **dots)
            rule(figure, 0, col, row=row)
            axes(figure, "Block" * (row == len(SETS)), f"r of variance, {name}" * (col == 1), col, row=row)
    return figure


def patching_by_block(results):
    layout = {"shared_yaxes": True, "horizontal_spacing": 0.03, "vertical_spacing": 0.16, "row_heights": [0.65, 0.35]}
    figure = panels([*map(title_of, MODELS), *[""] * len(MODELS)], rows=2, height=560, **layout)
    for col, model in enumerate(MODELS, 1):
        tests = pd.read_csv(results / f"{model}-all_blocks.csv")
        for condition, rows in tests.groupby("condition", sort=False):
            name, colour = condition_styles(NAMES)[condition]
            line(figure, rows["layer"], rows["change"], name, colour, band=(rows["low"], rows["high"]), col=col)
        known = tests.query("condition == 'known_donor'")
        line(figure, known["layer"], 100 * known["donor_wins"], "", INK, row=2, col=col, showlegend=False)
        rule(figure, 0, col)
        axes(figure, "", "Change in entropy (nats)" * (col == 1), col)
        axes(figure, "Block", "Answer moved (%)" * (col == 1), col, row=2)
    return figure


def escalation(results):
    figure = panels(["SmolLM2-360M, escalating to 1.7B"])
    curves = pd.read_csv(results / "escalation.csv")
    for (route, rows), colour in zip(curves.groupby("route", sort=False), (GREY, *SERIES), strict=False):
        line(figure, rows["escalated"], rows["accuracy"], route, colour, dash="dot" if colour == GREY else "solid")
    axes(figure, "Share of questions escalated", "Accuracy")
    return figure.update_xaxes(tickformat=".0%").update_yaxes(tickformat=".0%")


if __name__ == "__main__":
    main()
