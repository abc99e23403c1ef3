"""Make the pictures that the README, docs and notebooks show. Needs Chromium on PATH.

python figures/make.py                   # docs/results.md's, from the aggregates in data/results/
python figures/make.py --run runs/demo   # those, and the gallery, from `make demo`'s run and its model
"""

import argparse
import json
import shutil
import tempfile
from pathlib import Path

import pandas as pd
from playwright.sync_api import sync_playwright

import metalocus as ml
from metalocus.cache.cache import NAMES
from metalocus.intervene.patch_result import condition_styles
from metalocus.study.folder import open_run
from metalocus.views.display import page_html, view_html
from metalocus.views.parts import Chart, View
from metalocus.views.style import GREY, INK, SERIES, axes, line, panels, rule

HERE = Path(__file__).parent
RESULTS, STILLS = HERE.parent / "data" / "results", HERE.parent / "notebooks" / "figures"
SIZES = ("135M", "360M", "1.7B")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--run", type=Path)
    args = parser.parse_args()
    own = (journey, locus_map, patching_by_block, second_prompt, sites, escalation)
    pictures = {HERE.parent / "docs" / "figures" / figure.__name__.replace("_", "-"): figure() for figure in own}
    pictures |= {STILLS / name: picture for name, picture in gallery(args.run).items()} if args.run else {}
    with sync_playwright() as playwright, tempfile.TemporaryDirectory() as folder:
        flags = ["--disable-gpu", "--disable-background-networking"]
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
        for path, picture in pictures.items():
            view = View("", [Chart.of(path.name, picture)]) if hasattr(picture, "layout") else picture.view()
            file = Path(folder, f"{path.name}.html")
            file.write_text(page_html(path.name, view_html(view)), encoding="utf-8")
            page = browser.new_page(viewport={"width": 1200, "height": 1600})  # a full-page shot blanks circuitsvis
            page.goto(file.as_uri())
            page.wait_for_selector(".circuits-vis canvas" if "circuitsvis" in view.libraries else ".cartesianlayer")
            page.wait_for_timeout(1500 if "circuitsvis" in view.libraries else 200)
            page.locator(".metalocus > div").screenshot(path=path.with_suffix(".png"))
            page.close()


def gallery(run):
    cache, replay, _ = open_run(run)
    model, locality, pairs = ml.load_model(cache.manifest.model), ml.head_locality(cache), ml.make_pairs(cache)
    calibration, test = cache.split(0.5)
    evaluation = ml.fit_abstainer(calibration, "answer_probe", coverage=0.4).evaluate(test)
    fit, held_out = cache.split(0.8)
    cells = json.loads((HERE.parent / "notebooks" / "4-your-own-groups.ipynb").read_bytes())["cells"]
    notebook = {"ml": ml, "model": model}
    exec(next(source for cell in cells if "cache.relabel" in (source := "".join(cell["source"]))), notebook)
    return {
        "entropy": ml.entropy_test(cache).plot(),
        "locality": locality.plot(),
        "variance": ml.variance_sweep(cache).plot(),
        "probes": ml.probe_sweep(cache).plot(),
        "abstention": evaluation.plot(),
        "reliability": evaluation.plot_reliability(),
        "attention": ml.show_attention(model, pairs[0], heads=locality.most_different),
        "patching": replay.patch.plot(),
        "patching-map": ml.patch_sweep(
            model, pairs[:20], layers="all", alphas=[0, 0.5, 1], controls=["unknown_donor"]
        ).plot(),
        "steering": ml.steer_sweep(model, held_out[:30], fit.direction(20), layer=20, strengths=[-2, 0, 2]).plot(),
        "own-groups": ml.entropy_test(notebook["groups"]).plot(),
    }


def frame_of(size, questions, experiment):
    return pd.DataFrame(
        json.loads((RESULTS / f"{size}-{questions}.json").read_bytes())["experiments"][experiment]["frame"]
    )


def effect_line(figure, x, rows, name, colour, col):
    marker = {"size": 7, "symbol": rows["passes"].map({True: "circle", False: "circle-open"})}
    band = rows["r_beyond_low"], rows["r_beyond_high"]
    line(figure, x, rows["r_beyond"], name, colour, band=band, col=col, mode="lines+markers", marker=marker)


def journey():
    figure = panels([f"SmolLM2-{size}" for size in SIZES], shared_yaxes=True, horizontal_spacing=0.03, height=380)
    places = {"differing": ("the subject's tokens", SERIES[1]), "last": ("the last token", INK)}
    for col, size in enumerate(SIZES, 1):
        cells = pd.DataFrame(json.loads((RESULTS / "mechanism" / f"{size}-entropy_journey.json").read_bytes())["cells"])
        for position, rows in cells.groupby("position"):
            line(figure, rows["layer"], rows["recovered"], *places[position], band=(rows["low"], rows["high"]), col=col)
        rule(figure, 0, col)
        axes(figure, "Block", "Share of the gap in entropy recovered" * (col == 1), col)
    return figure.update_yaxes(tickformat=".0%")


def escalation():
    figure = panels(["SmolLM2-360M, escalating to 1.7B"])
    curves = pd.read_csv(RESULTS / "escalation.csv")
    for (route, rows), colour in zip(curves.groupby("route", sort=False), (GREY, *SERIES), strict=False):
        line(figure, rows["escalated"], rows["accuracy"], route, colour, dash="dot" if colour == GREY else "solid")
    axes(figure, "Share of questions escalated", "Accuracy")
    return figure.update_xaxes(tickformat=".0%").update_yaxes(tickformat=".0%")


def locus_map():
    figure = panels(
        ["TriviaQA (filled: in the locus)", "Built-in questions"], shared_yaxes=True, horizontal_spacing=0.04
    )
    for col, questions in enumerate(("triviaqa", "facts"), 1):
        for size, colour in zip(SIZES, SERIES, strict=False):
            rows = frame_of(size, questions, "variance").query("kind == 'resid_post'")
            effect_line(figure, (rows["layer"] + 1) / len(rows), rows, f"SmolLM2-{size}", colour, col)
        rule(figure, 0, col)
        axes(
            figure,
            "Relative depth, (block + 1) / blocks",
            "Variance effect r (below 0: Known is higher)" * (col == 1),
            col,
        )
    return figure


def second_prompt():
    figure = panels([f"SmolLM2-{size}" for size in SIZES], shared_yaxes=True, horizontal_spacing=0.03)
    for col, size in enumerate(SIZES, 1):
        for (name, rows), colour in zip(
            pd.read_csv(RESULTS / f"{size}-second_prompt.csv").groupby("name"), SERIES, strict=False
        ):
            effect_line(figure, rows["layer"], rows, f"{name} prompt", colour, col)
        rule(figure, 0, col)
        axes(figure, "Block", "Variance effect r (below 0: Known is higher)" * (col == 1), col)
    return figure


def patching_by_block():
    figure = panels(
        [f"SmolLM2-{size}" for size in SIZES] * 2,
        rows=2,
        height=620,
        shared_yaxes=True,
        horizontal_spacing=0.03,
        vertical_spacing=0.2,
        row_heights=[0.65, 0.35],
    )
    for col, size in enumerate(SIZES, 1):
        tests = pd.read_csv(RESULTS / f"{size}-all_blocks.csv")
        for condition, rows in tests.groupby("condition", sort=False):
            band = rows["low"], rows["high"]
            line(
                figure,
                rows["layer"],
                rows["change"],
                *condition_styles(NAMES)[condition],
                band=band,
                col=col,
            )
        patch = tests.query("condition == 'known_donor'")
        line(figure, patch["layer"], 100 * patch["donor_wins"], "top token is the known donor's", INK, row=2, col=col)
        rule(figure, 0, col)
        axes(figure, "Block", "Change in entropy (nats)" * (col == 1), col)
        axes(figure, "Block", "Share of pairs (%)" * (col == 1), col, row=2)
    return figure


def sites():
    figure = panels([f"SmolLM2-{size}" for size in SIZES], shared_yaxes=True, horizontal_spacing=0.03)
    for col, size in enumerate(SIZES, 1):
        probes = frame_of(size, "triviaqa", "probes").query("position == 'prompt'")
        for kind, colour in {"resid_post": GREY, "attn_out": SERIES[1], "mlp_out": SERIES[2]}.items():
            rows = probes[probes["kind"] == kind]
            line(
                figure,
                rows["layer"],
                rows["auroc"],
                kind,
                colour,
                band=(rows["auroc_low"], rows["auroc_high"]),
                col=col,
            )
        rule(figure, 0.5, col)
        axes(figure, "Block", "Probe AUROC before the answer" * (col == 1), col)
    return figure


if __name__ == "__main__":
    main()
