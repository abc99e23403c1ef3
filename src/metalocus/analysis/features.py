"""Which of a dictionary's features tell the groups apart, from a cache alone."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from plotly.graph_objects import Figure
from torch import Tensor

from metalocus.analysis.firing import Firing, choosing_half
from metalocus.analysis.groups import (
    CONFOUNDED,
    FEWEST,
    Groups,
    checked_cache,
    checked_effect,
    sites_with_values,
)
from metalocus.cache.cache import Cache, checked_position
from metalocus.errors import InputError, NotTestableError, checked_count, warn
from metalocus.features.features import Features
from metalocus.sites import Site, hook_name, stream_site
from metalocus.stats import LEVEL, Effect
from metalocus.views.depth import PLACES
from metalocus.views.feature_sweep import sweep_figure
from metalocus.views.parts import Table, View
from metalocus.views.result import Result

EXAMPLES, SHOWN_EXAMPLES = 10, 3  # questions for each tested feature: in `.examples`, and in the view
RECONSTRUCTED = 512  # questions on which an autoencoder's reconstruction is checked
NAMED = 5


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class FeatureSweep(Result):
    """`frame` has a row for each feature, best first. `passes` marks those that the held-out half confirms."""

    features: Features
    position: str
    names: tuple[str, str]
    effect: Effect
    """Of the first feature, on the held-out half and controlled for the rivals. Negative r means that it is more active
    on the first group."""
    examples: pd.DataFrame
    """For each tested `feature`, the questions on which its `activation` is largest."""
    held_out: Cache
    """The half of the questions that had no part in choosing the features."""
    rivals: pd.DataFrame
    """How well prompt length, answer length and the embedding tell the groups apart on that half, each alone."""

    def top(self, k: int = 10) -> list[Site]:
        """The first `k` features of `frame`, where those that pass come first, as sites for `ablate` or `generate`.

        After a sweep of the subject they are at `"subject"`, and else at `"last"`, which holds through the answer.
        """
        position = "subject" if self.position == "subject" else "last"
        return [self.features[feature].at(position) for feature in self.frame["feature"].head(checked_count(k, "k"))]

    def plot(self) -> Figure:
        return sweep_figure(self.frame[self.frame["tested"]], self.features.noun, self.names)

    def view(self) -> View:
        examples = self.examples.groupby("feature", sort=False).head(SHOWN_EXAMPLES).drop(columns="category")
        title = f"The questions on which each {self.features.noun} fires most"
        return replace(super().view(), table=Table("feature-examples", examples, title) if len(examples) else None)


def feature_sweep(
    cache: Cache,
    features: Features,
    *,
    position: str = "prompt",
    n_tested: int = 10,
    by_category: bool = True,
    seed: int = 0,
) -> FeatureSweep:
    """Find the features that fire more for one group in every category. It needs no model.

    Half of the questions rank the features, and the other half test the best. An autoencoder's feature fires where its
    activation is above zero, and a plain direction where its projection is above the mean of the question's category.

    Args:
        features: A dictionary, or directions that were not fitted on these questions.
        position: Which token to read, as in `Cache.resid`.
        n_tested: How many of the best to test. The test is corrected for their number, so more need more questions.
        by_category: Compare within categories, so that a feature of topics is not taken for one of knowledge.
        seed: The random seed of the halves and the permutation test.

    Example:
        >>> from sklearn.decomposition import PCA
        >>> directions = PCA(16).fit(cache.resid(20)).components_
        >>> found = ml.feature_sweep(cache, ml.Features(directions, "resid_post", 20))
        >>> len(found.frame), len(found.held_out), found.top(1)[0].layer
        (16, 60, 20)
    """
    position, n_tested = checked_position(position), checked_count(n_tested, "n_tested")
    hook = _hook_of(checked_cache(cache), features)
    groups = Groups.of(cache, by_category=by_category, least=2 * FEWEST, position=position)
    if groups.rivals["r_within"].isna().all():
        raise NotTestableError(CONFOUNDED)
    states = groups.cache.resid(hook, position=position)
    _check_features(features, groups, hook, states)

    firing, choosing = Firing.of(features, groups, states), choosing_half(groups, seed)
    held_out = Groups.of(groups.cache[~choosing], by_category=by_category, position=position)
    frame = firing.ranked(choosing)
    frame["tested"] = frame.pop("leads") & (frame.index < n_tested)
    # With none to test, the first one's row still gives the frame its columns.
    best = frame.head(max(1, frame["tested"].sum()))
    activations = features.encode(firing.states, best["feature"].tolist()).numpy()
    tests = held_out.compare(activations[~choosing], adjust=True, seed=seed)
    frame = frame.join(firing.held_out(~choosing, activations, best["side"].to_numpy()).join(tests)[best["tested"]])
    leans_as_chosen = (frame["r_beyond"] > 0) == frame["side"]
    frame["passes"] = (frame["p_beyond_adjusted"] <= LEVEL) & leans_as_chosen
    frame.insert(1, "group", pd.Categorical.from_codes(frame.pop("side"), list(groups.names)))
    frame = frame.sort_values("passes", ascending=False, kind="stable")

    tested = frame[frame["tested"]]
    return FeatureSweep(
        frame=frame.reset_index(drop=True),
        finding=_finding(features, held_out, tested, position, int(choosing.sum())),
        caveats=(*replace(held_out, notes=groups.notes).caveats, *_caveats(features, position)),
        features=features,
        position=position,
        names=groups.names,
        effect=checked_effect(frame.iloc[0]),
        examples=_examples(groups, tested["feature"].to_numpy(), activations[:, tested.index]),
        held_out=held_out.cache,
        rivals=held_out.rivals,
    )


def _hook_of(cache: Cache, features: object) -> str:
    """The cache's site that the features read."""
    if not isinstance(features, Features):
        raise InputError(
            f"features must be metalocus.Features, not {type(features).__name__}. Give Features(sae), or "
            "Features(vectors, 'resid_post', 20)."
        )
    if features.layer >= cache.manifest.n_layers:
        raise InputError(
            f"These {features.noun}s belong to block {features.layer}, but {cache.manifest.model} has only blocks 0 to "
            f"{cache.manifest.n_layers - 1}. They were made for another model."
        )
    hook = hook_name(features.component, features.layer)
    if hook not in cache.hooks and features.stream is not None:
        hook = stream_site(features.layer + features.stream)
    return cache.site(hook)


def _check_features(features: Features, groups: Groups, hook: str, states: Float[Tensor, "question width"]) -> None:
    sites_with_values(groups.cache, [hook])
    features.check_width(states.shape[1])
    if features.are_directions:
        known = torch.from_numpy(groups.known)
        difference = states[known].mean(0) - states[~known].mean(0)
        if features.encode(difference[None]).abs().max() > (1 - 1e-5) * difference.norm():
            warn(
                "One of these directions is the difference between the groups' means on these very questions, so it "
                "can pass the test even where the groups do not differ. Fit it on one part of cache.split(), and sweep "
                "the other."
            )
        return
    # The tokens at one position are much alike, so the error is measured against those of all positions.
    step = -(-len(states) // RECONSTRUCTED)
    sample = groups.cache[::step]
    positions = [at for at in ("prompt", "subject", "answer") if sample.holds(f"{at}/{hook}").all()]
    features.warn_if_poor(states[::step], torch.cat([sample.resid(hook, position=at) for at in positions]))


def _examples(groups: Groups, tested: np.ndarray, activations: Float[np.ndarray, "question tested"]) -> pd.DataFrame:
    """Of a question's repeats, only the one with the largest activation is shown."""
    questions = groups.cache.frame[["question", "answer", "category"]]
    questions = questions.assign(group=np.where(groups.known, *groups.names), unit=groups.units)
    largest_first = np.argsort(-activations, axis=0, kind="stable")
    rows = questions.iloc[largest_first.T.ravel()].assign(
        feature=tested.repeat(len(questions)),
        activation=np.take_along_axis(activations, largest_first, axis=0).T.ravel().astype(float),
    )
    rows = rows[rows["activation"] > 0].drop_duplicates(["feature", "unit"]).groupby("feature").head(EXAMPLES)
    return rows[["feature", "activation", "group", "question", "answer", "category"]].reset_index(drop=True)


def _finding(features: Features, held_out: Groups, tested: pd.DataFrame, position: str, n_choosing: int) -> str:
    noun, (first, second), passing = features.noun, held_out.names, tested[tested["passes"]]
    place, apart = f"of block {features.layer}, {PLACES[position]},", f"{first} questions from {second} ones"
    if tested.empty:
        return f"No {noun} {place} is shown to tell {apart}: none fires more often for either group."
    if tested["r_beyond"].isna().all():
        return f"No {noun} {place} can be tested. {held_out.untestable()}"

    top, n_held_out = tested.iloc[0], len(held_out.known)
    if len(features) == 1:
        method = f"It was tested on {n_held_out:,} held-out questions"
    else:
        best = f"the best {len(tested)} were" if len(tested) > 1 else "the best was"
        method = (
            f"Of {len(features):,} {noun}s, {best} chosen on {n_choosing:,} questions and tested on {n_held_out:,} "
            "others"
        )
    method += f". {held_out.method_in_words}"
    rates = (
        f"In the test, {noun} {top['feature']} fires on {top['held_out_known']:.0%} of the {first} questions and "
        f"{top['held_out_unknown']:.0%} of the {second} ones (effect size {checked_effect(top)})."
    )
    if passing.empty:
        return f"No {noun} {place} is shown to tell {apart}. {method} {rates}"
    words = [f"{noun.capitalize()} {top['feature']} {place} is more active on {top['group']} questions.", method, rates]
    if top["held_out_separation"] <= 0:
        words.append("That holds on average, but was not seen in every category.")
    if len(passing) > 1:
        others = ", ".join(f"{row.feature} (for {row.group})" for row in passing[1 : 1 + NAMED].itertuples())
        more = f" and {len(passing) - 1 - NAMED} more" * (len(passing) > 1 + NAMED)
        words.append(f"The test is also passed by {others}{more}.")
    return " ".join(words)


def _caveats(features: Features, position: str) -> list[str]:
    words = [f"A {features.noun} that tells the groups apart need not cause anything. To see if it does, ablate it."]
    if features.are_directions:
        words.append(
            "A direction counts as firing where its projection is above the mean of the questions that it is compared "
            "among. The test holds only for directions that were fitted on other questions."
        )
    elif position == "answer_mean":
        words.append(
            "The features are those of the answer's mean activation, and not the mean of its tokens' features."
        )
    return words
