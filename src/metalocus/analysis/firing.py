"""How often each feature fires in each group, and the ranking by its lead in its worst category."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from metalocus.analysis.groups import Groups
from metalocus.features.features import Features
from metalocus.stats import seeded

Chosen = Bool[np.ndarray, " question"]
Weights = Float[np.ndarray, "row question"]
SMALL = 5  # a category with fewer units of either group gives too rough a lead to be judged alone


@dataclass(frozen=True)
class Firing:
    """A dictionary on the labelled questions' `states`. A feature fires where its activation is above zero."""

    features: Features
    groups: Groups
    states: Float[Tensor, "question width"]

    @classmethod
    def of(cls, features: Features, groups: Groups, states: Float[Tensor, "question width"]) -> "Firing":
        """A plain direction has no natural zero, so its activation is counted from its category's mean."""
        if features.are_directions:
            states = states.clone()
            for category in np.unique(groups.strata):
                states[groups.strata == category] -= states[groups.strata == category].mean(0)
        return cls(features, groups, states)

    def ranked(self, choosing: Chosen) -> pd.DataFrame:
        """A row for each feature, best first by the `choosing` questions alone.

        `side` is 0 if it fires more for the first group and else 1, and `separation` is that group's smallest lead.
        """
        known = self.groups.known
        everywhere = np.stack([known / known.sum(), ~known / (~known).sum()])
        known_rate, unknown_rate, lead, *leads = self._shares(np.vstack([everywhere, self._leads(choosing)]))
        worst_by_side = np.stack([np.min(leads, axis=0), -np.max(leads, axis=0)])
        side = np.where(np.equal(*worst_by_side), lead < 0, worst_by_side.argmax(axis=0)).astype(int)
        separation, mean_lead = worst_by_side.max(axis=0) + 0.0, np.where(side, -lead, lead)
        frame = pd.DataFrame(
            {
                "feature": np.arange(len(self.features)),
                "side": side,
                "fires_known": known_rate,
                "fires_unknown": unknown_rate,
                "separation": separation,
                "leads": mean_lead > 0,
            }
        )
        # A silent feature's worst lead is 0, and by chance alone a useful one's may be lower.
        return frame.iloc[np.lexsort([-mean_lead, -separation, mean_lead <= 0])].reset_index(drop=True)

    def held_out(
        self, rows: Chosen, activations: Float[np.ndarray, "question chosen"], side: Int[np.ndarray, " chosen"]
    ) -> pd.DataFrame:
        """How often some features fire on these rows, and the smallest lead of the `side` that each was chosen for."""
        fires = activations > 0
        known_rate, unknown_rate = self._rates(rows) @ fires
        leads = (self._leads(rows)[1:] @ fires * np.where(side, -1, 1)).round(9) + 0.0
        return pd.DataFrame(
            {"held_out_known": known_rate, "held_out_unknown": unknown_rate, "held_out_separation": leads.min(axis=0)}
        )

    def _shares(self, weights: Weights) -> Float[np.ndarray, "row feature"]:
        """For each row of weights, their sum over the questions on which a feature fires."""
        totals, start = torch.zeros(len(weights), len(self.features), dtype=torch.float64, device="cpu"), 0
        for chunk in self.features.encode_in_chunks(self.states):
            totals.addmm_(torch.from_numpy(weights[:, start : start + len(chunk)]), (chunk > 0).double())
            start += len(chunk)
        return totals.round_(decimals=9).numpy()

    def _leads(self, rows: Chosen) -> Weights:
        """Weights that give the first group's rate minus the second's: over all categories, and then in each.

        The small categories count as one, and are left out if that is still small beside the others.
        """
        strata, counts = self.groups.strata, self._counts(rows)
        is_large = counts.min(axis=0) >= SMALL
        parts = [strata == category for category in np.flatnonzero(is_large)]
        if not parts or counts[:, ~is_large & counts.all(axis=0)].sum(axis=1).min() >= SMALL:
            parts.append(~is_large[strata])
        return np.stack([np.subtract(*self._rates(rows & part)) for part in [rows, *parts]])

    def _rates(self, rows: Chosen) -> Float[np.ndarray, "2 question"]:
        """Weights that give each group's rate on these rows. A category weighs the same in both, so that a feature of
        topics gets no lead, and one that lacks a group weighs nothing."""
        counts, known, strata = self._counts(rows), self.groups.known, self.groups.strata
        of_category = counts.prod(axis=0) / (counts.sum(axis=0) + 1)  # as in van Elteren's test
        of_member = of_category / (of_category.sum() or 1) / np.where(counts, counts, 1)
        return np.stack([known, ~known]) * rows * self._share_of_unit * of_member[:, strata]

    def _counts(self, rows: Chosen) -> Float[np.ndarray, "2 category"]:
        """Each group's units among these rows."""
        known, own = self.groups.known, rows * self._share_of_unit
        return np.stack([np.bincount(self.groups.strata, own * group) for group in (known, ~known)]).round(9)

    @property
    def _share_of_unit(self) -> Float[np.ndarray, " question"]:
        return 1 / np.bincount(self.groups.units)[self.groups.units]


def choosing_half(groups: Groups, seed: int) -> Chosen:
    """A random half of the units, with half of each group in each category."""
    first = np.unique(groups.units, return_index=True)[1]
    in_turn = np.lexsort([seeded(seed).permutation(len(first)), groups.strata[first], groups.known[first]])
    return np.isin(groups.units, in_turn[::2])
