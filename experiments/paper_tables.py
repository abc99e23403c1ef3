"""The tables of the paper's claims, from what experiments/paper.py found."""

import json
import re

import pandas as pd
from formatting import by_column, said, signed, table

from metalocus.intervene.patch_finding import MATCHED, PATCH, beaten, rows_of
from metalocus.stats import LEVEL
from metalocus.views.result import blocks_in_words

SETS = {"triviaqa": "TriviaQA", "facts": "built-in"}


class Run:
    """The results.json of one model on one set of questions."""

    def __init__(self, path):
        results = json.loads(path.read_bytes())
        self.about, self.experiments = results["run"], results["experiments"]
        self.claims = {claim["id"]: claim for claim in results["claims"]}

    def table(self, experiment, name="frame"):
        return pd.DataFrame(self.experiments[experiment][name])

    def verdict(self, claim):
        return f"**{self.claims[claim]['verdict']}**"

    def effect(self, experiment, query, name="frame", column="r_beyond"):
        return with_interval(self.table(experiment, name).query(query).iloc[0], column)

    def heads(self, kind):
        return self.effect("locality", f"type == '{kind}' and rows != 'whole prompt'", "types")

    def gate(self, metric, digits=2):
        rows = pd.DataFrame(self.experiments["abstention"]["or_gate"]["frame"]).set_index("metric")
        return said(*rows.loc[metric], digits)

    @property
    def patched_block(self):
        return self.table("patching", "tests")["layer"].min()

    def patch(self, condition="known_donor"):
        return self.table("patching", "tests").set_index(["layer", "condition"]).loc[self.patched_block, condition]

    def peak(self):
        block = self.experiments["variance"]["peak"]
        return strongest_block(self.table("variance").query(f"kind == 'resid_post' and layer == {block}"))

    def best_probe(self, kind):
        rows = self.table("probes").query("position == 'prompt' and kind == @kind")
        best = rows.loc[rows["auroc"].idxmax()]
        return f"{best['layer']:.0f}: {with_interval(best, 'auroc', 3)}"

    def best_variance(self, kind):
        return strongest_block(self.table("variance").query("kind == @kind"))


def with_interval(row, column, digits=2):
    return said(row[column], row[f"{column}_low"], row[f"{column}_high"], digits)


def strongest_block(sweep):
    """With the interval that holds for all blocks at once, since the block is picked from them."""
    best = sweep.loc[sweep["r_beyond"].abs().idxmax()]
    return f"{best['layer']:.0f}: {said(*best[['r_beyond', 'r_beyond_low_adjusted', 'r_beyond_high_adjusted']])}"


def change(test):
    return said(*test[["change", "low", "high"]])


def means(run):
    return "{:.2f}, {:.2f}".format(*run.table("entropy").loc[0, ["known_mean", "unknown_mean"]])


def plain_entropy(run):
    return run.effect("entropy", "measure == 'entropy'", column="r_within")


def differing_heads(run):
    count = re.search(r"\d+ of \d+(?= heads)", run.claims["locality"]["evidence"])  # results.json has no row for a head
    return count[0] if count else "none"


def slopes(test):
    return f"{signed(test['spearman'])}; {test['wilcoxon_p']:.2g}"


CLAIMS = [
    ("Right answers", "64%", lambda run: "{n_known:,} of {n_questions:,}".format(**run.about)),
    ("**1. Entropy is lower for Known**", "", lambda run: run.verdict("entropy")),
    ("Mean nats: Known, Unknown", "0.65, 1.93", means),
    ("Entropy r, within categories alone", "0.61; Mistral 0.51", plain_entropy),
    ("Entropy r", "", lambda run: run.effect("entropy", "measure == 'entropy'")),
    ("Varentropy r", "0.60", lambda run: run.effect("entropy", "measure == 'varentropy'")),
    ("**2. Locality does not differ**", "", lambda run: run.verdict("locality")),
    ("Single heads that differ", "", differing_heads),
    ("Local heads' r", "p = 0.92", lambda run: run.heads("local")),
    ("Global heads' r", "p = 0.86", lambda run: run.heads("global")),
    ("**3. A locus, with Known higher**", "", lambda run: run.verdict("variance")),
    ("Locus", "blocks 8, 19–26", lambda run: blocks_in_words(run.experiments["variance"]["locus"])),
    ("Peak block: r", "26: −0.46", Run.peak),
    ("**4. Abstaining raises accuracy**", "", lambda run: run.verdict("abstention")),
    ("Entropy's AUROC", "0.804", lambda run: run.gate("auroc_entropy", 3)),
    ("Variance's AUROC", "0.633", lambda run: run.gate("auroc_variance", 3)),
    ("The paper's rule's AUROC, minus entropy's", "", lambda run: run.gate("auroc_over_entropy", 3)),
    ("Abstention rate", "0.145", lambda run: run.gate("abstention_rate")),
    ("Accuracy gain", "0.056", lambda run: run.gate("accuracy_gain")),
    ("Precision", "0.69", lambda run: run.gate("precision")),
    ("Recall", "0.28", lambda run: run.gate("recall")),
    ("**5. Patching lowers entropy beyond controls**", "", lambda run: run.verdict("patching")),
    ("Change in nats", "−0.091", lambda run: change(run.patch())),
    ("Spearman ρ; Wilcoxon p", "−1.00; 0.165", lambda run: slopes(run.patch())),
]


def runs_of(results, models, questions):
    return [Run(results / f"{model}-{questions}.json") for model in models]


def claims(results, models):
    runs = {name: runs_of(results, models, questions) for questions, name in SETS.items()}
    rows = []
    for label, paper, cell in CLAIMS:
        for name, own in runs.items():
            heading = [label, paper] if name == "TriviaQA" else ["", ""]
            rows.append([*heading, name, *map(cell, own)])
    return table(["", "The paper", "Questions", *models], rows)


def patching(results, models):
    runs = runs_of(results, models, "facts")
    conditions = runs[0].table("patching", "tests")["condition"].unique()
    rows = [["Block", *(str(run.patched_block) for run in runs)]]
    rows += [[f"`{condition}`", *(change(run.patch(condition)) for run in runs)] for condition in conditions]
    matched = [run.patch("matched_unknown_donor") for run in runs]
    rows.append(["Known minus matched donor", *(with_interval(test, "beyond") for test in matched)])
    rows.append(["Pairs with a matched donor", *(f"{test['pairs']:.0f}" for test in matched)])
    rows.append(["Share with the donor's top token", *(with_interval(run.patch(), "donor_wins") for run in runs)])
    return table(["", *models], rows)


def all_blocks(results, models):
    def column(tests):
        patch = rows_of(tests, PATCH)
        falls = patch.index[(patch["p_adjusted"] <= LEVEL) & (patch["change"] < 0)]
        beats = {block: beaten(tests, block) for block in falls}
        blocks = {
            "Entropy falls at": falls,
            "The fall beats a matched donor's at": [block for block in falls if beats[block][MATCHED]],
            "The fall beats every control's at": [block for block in falls if all(beats[block].values())],
            "Most pairs take the donor's top token at": patch.index[patch["donor_wins"] > 0.5],
        }
        return {label: blocks_in_words(own) for label, own in blocks.items()}

    return by_column({model: column(pd.read_csv(results / f"{model}-all_blocks.csv")) for model in models})


def sites(results, models):
    runs = runs_of(results, models, "facts")
    rows = [
        [label, f"`{kind}`", *(cell(run, kind) for run in runs)]
        for label, cell in {"Probe AUROC": Run.best_probe, "Variance r": Run.best_variance}.items()
        for kind in ("attn_out", "mlp_out", "resid_post")
    ]
    return table(["Best block", "Site", *models], rows)


def second_prompt(results, models):
    rows = []
    for model in models:
        for name, sweep in pd.read_csv(results / f"{model}-second_prompt.csv").groupby("name"):
            accuracy, entropy_r = sweep.iloc[0][["accuracy", "entropy_r"]]
            locus = blocks_in_words(sweep.loc[sweep["passes"], "layer"].astype(int))
            rows.append([model, name, f"{accuracy:.0%}", signed(entropy_r), locus, strongest_block(sweep)])
    return table(["Model", "Prompt", "Right", "Entropy r", "Locus", "Peak block: r"], rows)
