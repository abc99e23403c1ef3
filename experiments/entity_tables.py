"""The tables of the entity direction, from what experiments/entities.py found."""

import pandas as pd
from formatting import interval, said, signed, table

PROJECTIONS = {
    "entropy": "Change in entropy, in nats",
    "entropy_known": "On Known questions",
    "entropy_unknown": "On Unknown questions",
    "known_minus_unknown": "Known minus Unknown",
    "answers_changed": "Share of answers that change",
}


def separation(found):
    def auroc(kind, r):
        return said(*((1 + kind[[r, f"{r}_low", f"{r}_high"]].astype(float)) / 2))

    rows = []
    for model, own in found.items():
        for _, kind in pd.DataFrame(own["separation"]["kinds"]).iterrows():
            block = "" if pd.isna(kind["block"]) else f"{kind['block']:.0f}"
            about = [model, kind["kind"], f"{kind['known']} of {kind['questions']}", block]
            rows.append([*about, auroc(kind, "r_within"), auroc(kind, "r_beyond"), signed((1 + kind["entropy_r"]) / 2)])
    return table(["Model", "Held-out kind", "Known", "Block", "AUROC", "With the controls", "Entropy's AUROC"], rows)


def projection(found):
    rows = []
    for model, own in found.items():
        for name, heading in PROJECTIONS.items():
            effect, n_questions = own["projection"][name], own["projection"]["questions"]
            cells = [said(effect["value"], effect["low"], effect["high"], 3), signed(effect["random"], 3)]
            rows.append([model, str(n_questions), heading, *cells, signed(effect["p"])])
    return table(["Model", "Questions", "", "The direction", "Random directions", "p"], rows)


def edges(found):
    def row(model, name, own):
        share = said(own["recovered"], own["low"], own["high"], 3)
        return [model, name, share, "yes" if own["significant"] else "no"]

    rows = []
    for model, own in found.items():
        if traced := own.get("edges"):
            gap = f"Gap in entropy over {traced['pairs']} pairs, in nats"
            rows.append([model, gap, interval(traced["gap"]), ""])
            rows.append(row(model, f"The whole residual after block {traced['block']}", traced["residual"]))
            rows.append(row(model, f"The direction, along all {traced['candidates']} edges", traced["direction"]))
            rows += [row(model, f"To {edge['receiver']}", edge) for _, edge in pd.DataFrame(traced["edges"]).iterrows()]
    return table(["Model", "Patched at the subject", "Share of the gap", "Passes its test"], rows)
