"""Write data/results/tables.md, the full tables behind docs/results.md, from the other files of that folder.

python experiments/tables.py
"""

import argparse
import json
from pathlib import Path

import entity_tables
import mechanism_tables
import paper_tables
from formatting import by_column
from study import MODELS, RESULTS

OPENING = """# The full tables

[Results](../../docs/results.md) gives the answers that these tables support, and explains the methods and terms.
Brackets are 95% intervals. `experiments/tables.py` writes this page."""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=RESULTS)
    parser.add_argument("--models", nargs="+", default=list(MODELS))
    args = parser.parse_args()
    entities, mechanism = (steps_by_model(args.results / folder, args.models) for folder in ("entities", "mechanism"))

    def of_mechanism(rows):
        return by_column({model: rows(own) for model, own in mechanism.items()})

    sections = {
        "The paper's claims": paper_tables.claims(args.results, args.models),
        "Patching and its controls, on the built-in questions": paper_tables.patching(args.results, args.models),
        "Patching at every block, with tests corrected for that": paper_tables.all_blocks(args.results, args.models),
        "Attention and MLP outputs, on the built-in questions": paper_tables.sites(args.results, args.models),
        "A second prompt, on 400 built-in questions": paper_tables.second_prompt(args.results, args.models),
        "The entity direction on held-out kinds": entity_tables.separation(entities),
        "Projecting out the entity direction": entity_tables.projection(entities),
        "The entity direction's edges": entity_tables.edges(entities),
        "From the subject to the last token": of_mechanism(mechanism_tables.where),
        "Steering and ablating": of_mechanism(mechanism_tables.edits),
        "Steering right and wrong answers": of_mechanism(mechanism_tables.doubt),
        "Confidence neurons": of_mechanism(mechanism_tables.neurons),
    }
    page = "\n\n".join([OPENING, *(f"## {heading}\n\n{table}" for heading, table in sections.items())])
    (args.results / "tables.md").write_text(page + "\n", encoding="utf-8")
    print(page)


def steps_by_model(folder, models):
    """What each step found, for those of the models that have results in this folder."""
    files = {model: sorted(folder.glob(f"{model}-*.json")) for model in models}
    return {
        model: {path.stem.removeprefix(f"{model}-"): json.loads(path.read_bytes()) for path in paths}
        for model, paths in files.items()
        if paths
    }


if __name__ == "__main__":
    main()
