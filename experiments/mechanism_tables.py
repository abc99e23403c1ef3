"""The tables of the study of mechanism, from what experiments/mechanism.py found."""

import pandas as pd
from formatting import interval, said, signed

EDITS = {
    "steer_last": "Direction at the last token",
    "ablate_heads": "The circuit's heads, mean-ablated",
}


def where(found):
    rows, circuit = {}, found["heads"]
    for step, name in (("entropy_journey", "Entropy"), ("answer_journey", "Logit difference")):
        own = found[step]
        rows[f"{name}: gap (pairs)"] = f"{interval(own['gap'])} ({own['pairs']})"
        rows[f"{name}: the last token leads from block"] = (
            said(*own["crossing"], 0) + f" of {max(own['cells']['layer'])}"
        )
    if circuit["sites"]:
        names = [f"L{layer}H{head}" for layer, head in circuit["sites"]]
        rows["Heads (pairs)"] = f"{len(names)} ({circuit['pairs']}): " + ", ".join(names[:5]) + ", …" * (len(names) > 5)
        rows["Held out: recovered"], rows["Held out: lost"] = map(
            interval, (circuit["sufficiency"], circuit["necessity"])
        )
        rows["Random sets recover"] = signed(circuit["random"])
    return rows


def edits(found):
    rows = {}
    for step, name in EDITS.items():
        if "effects" in found[step]:
            effects = pd.DataFrame(found[step]["effects"]).set_index(["measure", "draw"])
            entropy, changed = effects.loc["entropy"], effects.loc["changed", "mean"]
            rows[f"{name}: nats"] = f"{said(*entropy.loc[0, ['mean', 'low', 'high']])}, p = {found[step]['p']:.2f}"
            rows[f"{name}: answers changed (random)"] = f"{changed[0]:.0%} ({changed[1:].mean():.0%})"
    return rows | {"Questions": str(found["steer_last"]["questions"])}


def neurons(found):
    own, tests = found["neurons"], pd.DataFrame(found["neurons"]["tests"])
    rows = {
        "Likeliest neurons of the last block": ", ".join(map(str, own["units"])),
        "Ablation moves entropy by (random)": f"{tests.effect[0]:.3f} ({tests.effect[1:].mean():.3f})",
        "Share through the norm's scale": said(*tests.loc[0, ["through_norm", "low", "high"]]),
        "The same for random sets": f"{signed(tests.through_norm[1:].min())} to {signed(tests.through_norm[1:].max())}",
    }
    for site, (before, _, change) in own["variance"].items():
        rows[f"Variance r at the {site}, within categories alone"] = said(*before)
        rows[f"Its change at the {site} when ablated"] = said(*change)
    return rows


def doubt(found):
    own = found["doubt"]
    return {
        "Nats: right, wrong (questions)": f"{signed(own['right'])}, {signed(own['wrong'])} ({own['questions']})",
        "Wrong minus right, at equal entropy and category": said(*own["excess"]),
        "p beside random directions": f"{own['p']:.2f}",
    }
