"""Look for a direction that tells known from unknown entities, for docs/results.md, and keep the results.

    python experiments/entities.py --entities entities.jsonl

The file has questions about three kinds of entity, as its categories. Each kind is held out in turn: the other kinds
and the built-in questions choose a block and a direction at the subject's last token, and the held-out kind tests them.
The tests were fixed before any held-out result was seen. EARLY_SHARE was not, and docs/results.md says what it changes.

A step whose file exists is skipped, so the command resumes. Delete a file to make it again.
"""

from dataclasses import asdict, dataclass
from functools import cached_property

import numpy as np
import pandas as pd
import torch
from sklearn.metrics import roc_auc_score
from study import RANDOM_DRAWS, Study, parser_for, studies

import metalocus as ml
from metalocus.analysis.groups import FEWEST, Groups
from metalocus.intervene.controls import rank_p
from metalocus.stats import percentile_interval, resamples

FOLDER = "entities"
QUESTIONS, PROJECTED, TRACED_PAIRS, EDGES, ANSWER_TOKENS = 900, 102, 80, 10, 5
ABOUT_CITIES = ("city's country", "city's US state")  # these built-in categories would give away the kind "city"
EARLY_SHARE = 0.75  # of the blocks. After them the last token hardly reads the subject, so an edit there does nothing
TRACED_KIND = "city"  # the 360M model knows too few songs and films to make pairs


@dataclass
class EntityStudy(Study):
    file: str

    @cached_property
    def entities(self):
        questions = ml.load_questions(self.file, limit=self.questions(QUESTIONS))
        return ml.capture(self.model, questions, path=self.runs / "entities" / "cache")

    @cached_property
    def kinds(self):
        return by_category(self.entities)

    @cached_property
    def chosen(self):
        """For each kind, the block and the direction that were chosen without it."""
        built_in = [own for name, own in by_category(self.facts).items() if name not in ABOUT_CITIES]
        others = {kind: [[own] for name, own in self.kinds.items() if name != kind] for kind in self.kinds}
        return {kind: choose([built_in, *sets], self.n_blocks) for kind, sets in others.items()}

    def site(self, kind):
        block, direction = self.chosen[kind]
        return ml.Features(direction[None], "resid_post", block)[0].at("subject")


def by_category(cache):
    """A cache for each category that has enough Known and Unknown questions to compare."""
    counts = pd.crosstab(cache.frame.category, cache.frame.known)
    return {name: cache[cache.frame.category == name] for name in counts.index[counts.min(axis=1) >= FEWEST]}


def direction_of(sets, block):
    """Known minus Unknown within each category, averaged over a set's categories and then over the sets."""
    means = [torch.stack([own.direction(block, position="subject") for own in caches]).mean(0) for caches in sets]
    return torch.stack(means).mean(0)


def doubt_along(direction, cache, block):
    """A column that is larger for questions that lie towards Unknown."""
    return -(cache.resid(block, position="subject") @ direction).numpy()[:, None]


def choose(sets, n_blocks):
    """The early block at which each set is best told apart by the other sets' direction, and the direction of all."""

    def transfer(tested, block):
        direction = direction_of([own for own in sets if own is not tested], block)
        aurocs = [roc_auc_score(~own.frame.known.to_numpy(bool), doubt_along(direction, own, block)) for own in tested]
        return np.mean(aurocs)

    early_blocks = range(int(EARLY_SHARE * n_blocks))
    block = max(early_blocks, key=lambda block: np.mean([transfer(tested, block) for tested in sets]))
    return block, direction_of(sets, block)


def separation(study):
    """Does the direction tell Known from Unknown in the kind that did not choose it?

    The test is of all kinds together, among questions alike in kind, length and the subject's last token.
    """
    rows, ranks = [], pd.Series(np.nan, study.entities.frame.index)
    for kind, cache in study.kinds.items():
        block, direction = study.chosen[kind]
        doubt = doubt_along(direction, cache, block)
        ranks[study.entities.frame.category == kind] = pd.Series(doubt[:, 0]).rank(pct=True).to_numpy()
        rows.append({"kind": kind, "block": block, **compared(cache, doubt)})
    rows.append({"kind": "all", **compared(study.entities[ranks.notna()], ranks.dropna().to_numpy()[:, None])})
    return {"kinds": pd.DataFrame(rows).to_dict("list")}


def compared(cache, doubt):
    groups = Groups.of(cache, position="subject")
    entropy = groups.within(cache.frame[["entropy"]].to_numpy()).iloc[0]
    counts = {"questions": len(cache), "known": groups.known.sum()}
    return counts | groups.compare(doubt).iloc[0].to_dict() | {"entropy_r": entropy["r_within"]}


def projection(study):
    """Does projecting the direction out change entropy more than projecting out random ones, and change answers?

    If the model reads its confidence from the direction, entropy rises more for Known than for Unknown questions.
    """
    parts = []
    for kind, cache in study.kinds.items():
        each = min(max(1, study.sample(PROJECTED) // (2 * len(study.kinds))), *cache.frame.known.value_counts())
        options = {"how": "zero", "max_new_tokens": ANSWER_TOKENS, "n_random": RANDOM_DRAWS}
        asked = cache.balanced(each)
        result = ml.ablate(study.model, asked, [study.site(kind)], **options)
        every_draw = pd.concat([result.frame.assign(draw=0), result.random])
        labels = dict(zip(asked.frame.question, asked.frame.known, strict=True))
        parts.append(every_draw.assign(was_known=every_draw.question.map(labels)))
    rows = pd.concat(parts).assign(change=lambda own: own.entropy - own.baseline_entropy)
    change, changed, known = (
        rows.pivot(index="question", columns="draw", values=name).to_numpy(float)
        for name in ("change", "changed", "was_known")
    )
    known = known[:, 0]

    def mean(values, among):
        return lambda weights: (weights * among) @ values / (weights @ among)[:, None]

    on_known, on_unknown = mean(change, known), mean(change, 1 - known)
    statistics = {
        "entropy": mean(change, np.ones_like(known)),
        "entropy_known": on_known,
        "entropy_unknown": on_unknown,
        "known_minus_unknown": lambda weights: on_known(weights) - on_unknown(weights),
        "answers_changed": mean(changed, np.ones_like(known)),
    }
    return {"questions": len(known)} | {name: beside_random(own, len(known)) for name, own in statistics.items()}


def beside_random(statistic, n_questions):
    """`statistic` maps weights of the questions to a value for each draw, of which the first is the direction's."""
    own, *random = statistic(np.ones((1, n_questions)))[0]
    low, high = percentile_interval(np.concatenate([statistic(weights)[:, 0] for weights in resamples(n_questions)]))
    return {"value": own, "low": low, "high": high, "p": rank_p(abs(own), np.abs(random)), "random": np.mean(random)}


def edges(study):
    """Which inputs of later heads and MLPs carry the direction's effect on entropy?

    Attribution on half of the pairs chooses the edges, and exact patching on the other half tests them. Patching the
    direction itself, along all of its edges at once, gives the most that they could carry together.
    """
    pairs = ml.make_pairs(study.kinds[TRACED_KIND], n=study.sample(TRACED_PAIRS), equal_length=True)
    choosing, testing, site = pairs[::2], pairs[1::2], study.site(TRACED_KIND)
    estimated = ml.trace_edges(study.model, choosing, senders=[site], check=0)
    receivers = [edge.receiver for edge in estimated.top(EDGES, either_way=True)]
    tested = ml.trace_edges(study.model, testing, senders=[site], receivers=receivers, method="patch")
    shares = ["recovered", "low", "high", "significant"]
    wholes = {
        name: ml.trace(study.model, testing, component, layers=[site.layer], positions="subject").cells[shares].iloc[0]
        for name, component in {"direction": site.component, "residual": "resid_post"}.items()
    }
    return {
        "finding": tested.finding,
        "pairs": len(testing),
        "block": site.layer,
        "candidates": len(estimated.cells),
        "gap": asdict(tested.gap),
        "edges": tested.cells[["receiver", *shares]].to_dict("list"),
    } | {name: own.to_dict() for name, own in wholes.items()}


def main():
    parser = parser_for(__doc__, ["1.7B", "OLMo", "360M"])
    parser.add_argument("--entities", required=True, help="a question file whose categories are kinds of entity")
    parser.add_argument("--traced", default="360M", help="the model whose edges are traced")
    args = parser.parse_args()
    for plain in studies(args):
        study = EntityStudy(**asdict(plain), file=args.entities)
        study.result(separation, FOLDER)
        study.result(projection, FOLDER)
        if study.label == args.traced:
            study.result(edges, FOLDER)


if __name__ == "__main__":
    main()
