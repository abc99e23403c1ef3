"""The conditions under which `generate` answers: the user's edits, and the same with random controls."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from metalocus.capturing.prompts import Prompts
from metalocus.engine.edits import ONWARD, Edit, Text
from metalocus.features.features import features_of, is_a_direction, row_of, with_directions_joined
from metalocus.intervene.controls import Coverage, random_directions, random_sets
from metalocus.intervene.feature_controls import feature_controls
from metalocus.sites import Site, names_of
from metalocus.text.align import stretches

Vectors = Mapping[Site, Float[Tensor, " width"]]
MUCH_FARTHER = 2.0


class Condition:
    """Sites that are replaced by vectors, and sites to which vectors are added, in every prompt."""

    def __init__(self, prompts: Prompts, replaced: Vectors, added: Vectors) -> None:
        self._prompts, self.replaced = prompts, replaced
        # A block's heads, neurons or features at one position make one edit.
        self._groups: dict[tuple[Site, bool, bool], dict[int | None, Tensor]] = defaultdict(dict)
        for adds, vectors in ((False, replaced), (True, added)):
            for site, vector in vectors.items():
                self._groups[replace(site, unit=None), site.unit is None, adds][site.unit] = vector
        self.tokens = {position: prompts.at(position) for position in {site.position for site in (*replaced, *added)}}
        """For each of its positions, each prompt's tokens there."""
        self._edits: dict[tuple[int, range], Edit] = {}

    def text(self, number: int) -> Text:
        """Questions get the very same `Edit` for the same tokens, so that they share an edited prefix."""
        edits = []
        for group, ((site, is_whole, adds), by_unit) in enumerate(self._groups.items()):
            for tokens in stretches(self.tokens[site.position][number]):
                held = range(tokens.start, ONWARD) if site.position in ("last", "all") else tokens
                if (group, held) not in self._edits:
                    value = torch.cat(list(by_unit.values()))[None]
                    units = None if is_whole else [unit or 0 for unit in by_unit]
                    self._edits[group, held] = Edit(site.component, site.layer, held, value, units, adds)
                edits.append(self._edits[group, held])
        return self._prompts.text(number, edits=edits)


def conditions(
    prompts: Prompts,
    ablated: list[Site],
    added: Vectors,
    reference: Prompts | None,
    n_random: int,
    rng: np.random.Generator,
) -> list[Condition]:
    """The user's edits, and then the same with random sites and directions, as far as there are enough of those.

    Args:
        reference: The prompts over which an ablated site's mean is taken. Without them, it is replaced by zero.
    """
    backend = prompts.session.backend
    site_sets = _with_random_sets(prompts, with_directions_joined(ablated), n_random, rng)
    steers = _with_random_steers(prompts, added, n_random, rng)
    every_site = {site for sites in site_sets for site in sites}
    if reference is None:
        values = {site: torch.zeros(backend.width_of(site), device=backend.device) for site in every_site}
    else:
        values = {site: own.mean for site, own in reference.moments(every_site).items()}
    return [
        Condition(prompts, {site: values[site] for site in sites}, steer)
        for sites, steer in zip(site_sets, steers, strict=False)
    ]


def caveats_on_features(prompts: Prompts, draws: Sequence[Condition]) -> list[str]:
    """What a reader should know of an ablation of features or directions, which its test does not show."""
    ablated, caveats = [site for site in draws[0].replaced if features_of(site) and not is_a_direction(site)], []
    if silent := [site for site, moments in prompts.moments(ablated).items() if not moments.firing.any()]:
        named = names_of(silent)[0] + f" and {len(silent) - 1} more" * (len(silent) > 1)
        caveats.append(f"{named} never fire{'s' * (len(silent) == 1)} at that position in these prompts.")
    if len(draws) > 1 and any(map(is_a_direction, draws[0].replaced)):
        yours, *random = _distances(prompts, draws)
        if yours > MUCH_FARTHER * np.mean(random) > 0:
            caveats.append(
                f"This ablation moves the activations {yours / np.mean(random):.1f} times as far as ablating random "
                "directions does, so its size alone may explain some of its effect. To compare edits of equal size, "
                "steer along the direction."
            )
    return caveats


def _distances(prompts: Prompts, draws: Sequence[Condition]) -> list[float]:
    """For each draw, the root of the mean squared change in its ablated directions' activations."""
    new = [{site: value for site, value in draw.replaced.items() if is_a_direction(site)} for draw in draws]
    old = prompts.moments([site for values in new for site in values])
    squares = [
        torch.cat([old[site].square - 2 * value * old[site].mean + value**2 for site, value in values.items()]).sum()
        for values in new
    ]
    return torch.stack(squares).clamp(min=0).sqrt().tolist()


def _with_random_sets(
    prompts: Prompts, sites: list[Site], n_random: int, rng: np.random.Generator, *, may_fire_less: bool = False
) -> list[list[Site]]:
    if not sites or not n_random:
        return [sites] * (1 + n_random)
    coverage = {
        position: Coverage.of(position, zip(prompts.subjects, prompts.at(position), strict=True))
        for position in {site.position for site in sites}
    }
    alike = feature_controls(sites, prompts.firing, n_random, rng, may_fire_less=may_fire_less)
    return [sites, *random_sets(prompts.session.backend, sites, n_random, rng, coverage, features=alike)]


def _with_random_steers(prompts: Prompts, added: Vectors, n_random: int, rng: np.random.Generator) -> list[Vectors]:
    """A vector gives way to a random one, and a feature's row to another feature's, each of the same length."""
    steered_features = [site for site in added if features_of(site)]
    vectors = {
        site: torch.cat([vector[None], random_directions(vector, n_random, rng)])
        for site, vector in added.items()
        if site not in steered_features
    }
    steers: list[Vectors] = []
    for draw, others in enumerate(_with_random_sets(prompts, steered_features, n_random, rng, may_fire_less=True)):
        steer = {site: by_draw[draw] for site, by_draw in vectors.items()}
        for site, other in zip(steered_features, others, strict=True):
            steer[other] = added[site] * row_of(site).norm() / row_of(other).norm().clamp(min=1e-12)
        steers.append({site: value.to(prompts.session.backend.device) for site, value in steer.items()})
    return steers
