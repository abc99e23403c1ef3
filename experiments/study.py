"""What the scripts of this folder share: the models, their flags, and results that are kept once they are made."""

import argparse
import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import pandas as pd
from transformers import AutoConfig

import metalocus as ml

RESULTS = Path(__file__).parents[1] / "data" / "results"
MODELS = {
    "135M": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "360M": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "1.7B": "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    "OLMo": "allenai/OLMo-2-0425-1B-Instruct",
}
FACTS = "facts"  # the built-in questions
RANDOM_DRAWS = 19  # the fewest that can give p = 0.05


def parser_for(description, models):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", default=models, help=f"{', '.join(MODELS)}, or any model's name")
    parser.add_argument("--runs", type=Path, default=Path("runs"), help="where the caches go")
    parser.add_argument("--results", type=Path, default=RESULTS, help="where the results go")
    parser.add_argument("--limit", type=int, help="ask at most this many questions of each set, for a quick trial")
    return parser


def studies(args):
    """One at a time, so that only one model is in memory."""
    for model in args.models:
        label = Path(model).name
        yield Study(label, MODELS.get(model, model), args.runs / label, args.results, args.limit)


@dataclass
class Study:
    """One model, with the folders for its caches and its results."""

    label: str
    name: str
    runs: Path
    results: Path
    limit: int | None

    @cached_property
    def model(self):
        return ml.load_model(self.name, dtype="float32")

    @cached_property
    def n_blocks(self):
        return AutoConfig.from_pretrained(self.name).num_hidden_layers

    @property
    def last_neurons(self):
        return f"blocks.{self.n_blocks - 1}.mlp.hook_post"

    @property
    def fact_hooks(self):
        """Every script asks the built-in questions with these hooks, so that they can all use one cache."""
        return ["hook_attn_out", "hook_mlp_out", self.last_neurons]

    @cached_property
    def facts(self):
        questions = ml.load_questions(FACTS, limit=self.limit)
        return ml.capture(self.model, questions, path=self.runs / "facts" / "cache", hooks=self.fact_hooks)

    def questions(self, usual):
        """How many questions of a set to ask."""
        return min(usual, self.limit or usual)

    def sample(self, usual):
        """How many pairs or questions to intervene on."""
        return min(usual, self.limit // 10) if self.limit else usual

    def path(self, name, folder=""):
        (self.results / folder).mkdir(parents=True, exist_ok=True)
        return self.results / folder / f"{self.label}-{name}"

    def result(self, step, folder):
        """The dictionary that `step` returns for this model, from its file if an earlier run made it."""
        path = self.path(f"{step.__name__}.json", folder)
        if not path.exists():
            found = step(self)
            print(f"{self.label}, {step.__name__}: {found.get('finding', 'done')}", flush=True)
            path.write_text(pd.Series(found).to_json(double_precision=5))
        return json.loads(path.read_text())
