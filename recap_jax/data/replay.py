"""Mixes domains into steps. What a step holds follows from the seed and its number alone."""

import contextlib
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import grain
import numpy as np

from recap_jax.data.domains import Domain, Example
from recap_jax.data.preflight import GoodRow
from recap_jax.models.chat import Chat

PREFETCH = grain.ReadOptions(num_threads=2, prefetch_buffer_size=4)


def prompt_counts(shares: Sequence[float], prompts: int, steps: int) -> np.ndarray:
    """Prompts from each domain at each step: its share rounded down or up, with the remainder carried on."""
    exact = prompts * np.divide(shares, sum(shares))
    whole = np.floor(exact + 1e-9).astype(int)
    fraction, spare = exact - whole, prompts - whole.sum()
    counts, owed = np.tile(whole, (steps, 1)), np.where(fraction > 1e-9, 0.0, -np.inf)
    for step in range(steps):
        owed += fraction
        rounded_up = np.argsort(-owed, kind="stable")[:spare]
        counts[step, rounded_up] += 1
        owed[rounded_up] -= 1
    return counts


class Mixture:
    def __init__(
        self,
        domains: Sequence[Domain],
        seed: int,
        prompts: int,
        steps: int,
        stream: str = "",
        usable: Callable[[Domain, Any, int], tuple[Any, list[GoodRow]]] = lambda _, order, count: (order, []),
    ) -> None:
        """`usable` takes the rows that may not be trained on out of a domain's order, and describes the rest."""
        self.domains = domains
        counts = prompt_counts([domain.share for domain in domains], prompts, steps)
        self._drawn = np.cumsum(np.pad(counts, [(1, 0), (0, 0)]), axis=0)
        # The sampler pads every step to this many prompts, and so compiles once.
        self.most_sampled = int(counts.sum(axis=1, where=[not domain.supervised for domain in domains]).max())
        # Seeded by name, so that a domain's order is the same whatever it is mixed with.
        orders = [
            grain.MapDataset.range(domain.source.size)
            .shuffle(zlib.crc32(f"{seed}/{stream}/{domain.name}".encode()))
            .repeat()
            for domain in domains
        ]
        self._orders, rows = zip(*map(usable, domains, orders, self._drawn[-1].tolist()), strict=True)
        self.rows: dict[Domain, list[GoodRow]] = dict(zip(domains, rows, strict=True))

    def draws(self, steps: range) -> list[tuple[Domain, int]]:
        """The domain and row index of each prompt in these steps, which count from 1."""
        return [
            (domain, order[position])
            for step in steps
            for domain, order, drawn in zip(self.domains, self._orders, self._drawn.T, strict=True)
            for position in range(drawn[step - 1], drawn[step])
        ]

    def domains_at(self, step: int) -> list[Domain]:
        counts = self._drawn[step] - self._drawn[step - 1]
        return [domain for domain, count in zip(self.domains, counts, strict=True) for _ in range(count)]

    def examples(
        self, steps: range, chat: Chat, max_tokens: int, own: Callable[[Any], Any] = list
    ) -> contextlib.closing:
        """Each step's examples by their place in it, prepared ahead in the background. `own` picks this host's."""

        def prepare(step: int) -> dict[int, Example]:
            # Sampled prompts are dealt out first, so that no host gets more of them than it must.
            draws = sorted(enumerate(self.draws(range(step, step + 1))), key=lambda draw: draw[1][0].supervised)
            return {b: domain.example(index, chat, max_tokens) for b, (domain, index) in sorted(own(draws))}

        return prefetched(steps, prepare)


def prefetched(items: Sequence[Any], prepare: Callable[[Any], Any]) -> contextlib.closing:
    return contextlib.closing(iter(grain.MapDataset.source(items).map(prepare).to_iter_dataset(PREFETCH)))
