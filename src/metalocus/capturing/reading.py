"""Reading sites from many prompts, a batch at a time."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from metalocus.backends.backend import Backend
from metalocus.backends.devices import to_device
from metalocus.capturing.session import Session
from metalocus.engine.edits import Keep, Text
from metalocus.features.features import Features
from metalocus.progress import ProgressBar
from metalocus.sites import Site, component_of, hook_name
from metalocus.text.align import Subject
from metalocus.text.render import Tokens

_PROMPTS_RECONSTRUCTED, _TOKENS_RECONSTRUCTED = 16, 256


def read_sites(
    session: Session, prompts: Sequence[Tokens], own: Sequence[Subject], sites: Sequence[Site]
) -> Iterator[tuple[list[int], dict[Site, Float[Tensor, "token width"]]]]:
    """Batch by batch: some prompts' numbers, and each site's activations at their tokens, on the model's device."""
    backend, keep = session.backend, Keep(sorted({hook_name(site.component, site.layer) for site in sites}))
    positions = {site.position for site in sites}
    tokens = {position: [subject.tokens(position) for subject in own] for position in positions}
    together: dict[tuple[Site, bool], list[Site]] = defaultdict(list)
    for site in sites:
        together[replace(site, unit=None), site.unit is None].append(site)
    texts, n_from_prefix = [], []
    for number, (ids, subject) in enumerate(zip(prompts, own, strict=True)):
        text = Text(ids, subject=range(subject.start, subject.stop))
        n_from_prefix.append(session.from_prefix(text, keep))
        wanted = {len(ids) - 1}.union(*(each[number] for each in tokens.values()))
        texts.append(replace(text, kept=sorted(token for token in wanted if token >= n_from_prefix[-1])))
    prefix = session.prefix_activations(keep.hooks) if any(n_from_prefix) else {}

    def rows_at(position: int | str, numbers: list[int]) -> Int[np.ndarray, " token"]:
        """Among the prefix's tokens, followed by these prompts' kept ones."""
        rows, first = [], len(session.text.prefix) if prefix else 0
        for number in numbers:
            at, kept = np.array(tokens[position][number], dtype=int), texts[number].kept
            rows.append(np.where(at < n_from_prefix[number], at, first + np.searchsorted(kept, at)))
            first += len(kept)
        return np.concatenate(rows)

    def read(numbers: list[int]) -> tuple[list[int], dict[Site, Tensor]]:
        batch, by_site = session.run([texts[number] for number in numbers], keep), dict[Site, Tensor]()
        rows = {position: to_device(rows_at(position, numbers), backend.device) for position in tokens}
        for hook in keep.hooks:
            held = torch.cat([*([prefix[hook]] if prefix else []), *(batch.kept(hook, n) for n in range(len(numbers)))])
            for (whole, _), members in together.items():
                if hook_name(whole.component, whole.layer) == hook:
                    by_site |= _read_together(backend, members, held[rows[whole.position]])
        backend.check_finite(*by_site.values())
        return numbers, by_site

    costs = [session.cost(text, keep) + len(text.kept) for text in texts]
    order = sorted(range(len(texts)), key=lambda number: -costs[number])
    with ProgressBar(total=len(texts), desc="Reading activations", unit=" prompts", delay=1) as progress:
        for numbers in session.batches(order, [costs[number] for number in order]):
            yield from session.attempt(numbers, read)
            progress.update(len(numbers))


def _read_together(backend: Backend, sites: list[Site], activation: Float[Tensor, "token width"]) -> dict[Site, Tensor]:
    """A whole component, or some of its units. A dictionary then encodes the tokens only once."""
    component, layer = sites[0].component, sites[0].layer
    units = None if sites[0].unit is None else [site.unit or 0 for site in sites]
    values = component_of(component).read(activation, units, backend.n_units(component, layer))
    return dict(zip(sites, values.float().chunk(len(sites), dim=1), strict=True))


def warn_if_poorly_reconstructed(
    session: Session,
    prompts: Sequence[Tokens],
    own: Sequence[Subject],
    uses: Iterable[tuple[Features | None, Sequence[Sequence[int]]]],
) -> None:
    """Try each autoencoder on some of the prompts. `uses` gives it with the tokens of each at which it is used.

    A prompt's first token is left out. Its activations are often huge, and few autoencoders are trained on them.
    """
    sample = range(0, len(prompts), -(-len(prompts) // _PROMPTS_RECONSTRUCTED))
    used: dict[Features, list[set[int]]] = defaultdict(lambda: [set() for _ in sample])
    for features, tokens in uses:
        if features is not None and not features.are_directions:
            for so_far, number in zip(used[features], sample, strict=True):
                so_far.update(token for token in tokens[number] if token > 0)
    for features, positions in used.items():
        whole, at_use, everywhere = Site(features.component, features.layer, position="all"), [], []
        for places, by_site in read_sites(session, [prompts[n] for n in sample], [own[n] for n in sample], [whole]):
            lengths = [len(prompts[sample[place]]) for place in places]
            for place, activation in zip(places, by_site[whole].cpu().split(lengths), strict=True):
                at_use.append(activation[sorted(positions[place])])
                everywhere.append(activation[1:])
        tried = torch.cat(at_use)
        features.warn_if_poor(tried[:: 1 + len(tried) // _TOKENS_RECONSTRUCTED], torch.cat(everywhere))
