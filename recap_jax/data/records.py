"""A source: random access to records, whatever holds them."""

import bisect
import copy
import itertools
import random
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple


class Record(NamedTuple):
    fields: Any  # a dict, unless the row is broken
    folder: str = ""  # relative image paths start here
    delimiter: str = ""  # of a CSV file, whose cells are all text
    copied: Callable[[Any], Any] = copy.deepcopy  # gives the fields as the user's own functions get them


class Source(NamedTuple):
    size: int
    record: Callable[[int], Record]
    origin: Callable[[int], str]  # names a record in messages
    generated: bool = False  # so known to be sound, and not worth checking row by row

    def map(self, convert: Callable[[Record], Record]) -> "Source":
        return self._replace(record=lambda index: convert(self.record(index)))

    def subset(self, indexes: Any) -> "Source":
        return self._replace(
            size=len(indexes),
            record=lambda index: self.record(int(indexes[index])),
            origin=lambda index: self.origin(int(indexes[index])),
        )

    def sample(self, count: int | None) -> "Source":
        """At most `count` records, drawn at random but the same in every run."""
        return self.subset(sorted(fixed_draw(self.size, count))) if count and count < self.size else self


def fixed_draw(size: int, count: int) -> list[int]:
    return random.Random(0).sample(range(size), min(count, size))


def concatenate(sources: Sequence[Source]) -> Source:
    if len(sources) == 1:
        return sources[0]
    *starts, size = itertools.accumulate((source.size for source in sources), initial=0)

    def route(method: str) -> Callable[[int], Any]:
        def call(index: int) -> Any:
            part = bisect.bisect(starts, index) - 1
            return getattr(sources[part], method)(index - starts[part])

        return call

    return Source(size, route("record"), route("origin"))
