"""Packs a step's groups into microbatches of few distinct shapes, on which all hosts agree."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np

from recap_jax import hosts
from recap_jax.models.inputs import Array, Group, Inputs, Room, lay_out
from recap_jax.models.network import Network
from recap_jax.models.sizes import bucket, first_fit, patch_bucket
from recap_jax.rollout.policy import Targets

ROW_UNIT = 128
SHORTEST_ROW = 256
USUAL_ROW = 1024  # a longer row is not made for a step's few longest groups, which are split instead
LONGEST_ROW = 4096
USUAL_CHUNK = 1024  # patches
PATCHES_PER_TOKEN = 2  # in the memory that they take


class Trajectory(NamedTuple):
    """One prompt with its sampled completions, or with its one supervised answer."""

    group: Group
    sampler_logprobs: Sequence[np.ndarray] | None  # None for a supervised answer
    has_gradient: bool = True


class Microbatches(NamedTuple):
    """Buffers [M, R, ...] with room for the worst case. Only the first `used` are computed."""

    inputs: Inputs
    targets: Targets
    supervised: Array  # this many come first and hold all supervised answers, and nothing else
    used: Array
    tokens: Array  # the real ones on all hosts, counting a split group's prompt once


class Budget(NamedTuple):
    """What a lane takes on at a time."""

    tokens: int = USUAL_ROW
    longest_row: int = LONGEST_ROW  # unless one prompt and completion need more
    microbatches: int | None = None  # decides the rows, in place of `tokens`
    usual_view: int = 0  # patches; no chunk is smaller, so that most steps have the same

    def rows(self, groups: int, length: int, patches: int = 0) -> int:
        """For a lane with this many groups. Its microbatches come out as even as can be."""
        most = max(self.tokens // max(length, patches // PATCHES_PER_TOKEN), 1)
        return -(-groups // (self.microbatches or -(-groups // most)))


class Size(NamedTuple):
    """What other hosts need to know about a group."""

    tokens: int
    indivisible: int  # the prompt and the longest completion
    patches: int
    largest_view: int
    has_gradient: bool


class Piece(NamedTuple):
    """A group, or as much of it as fits in a row."""

    prompt: int
    rollouts: Sequence[int]
    group: Group


def pack(
    trajectories: Mapping[int, Trajectory], network: Network, budget: Budget, lanes: int = 1, pixels: bool = True
) -> Microbatches:
    """This host's trajectories, by their place in the step, as rows for its lanes. A frozen tower needs no `pixels`.

    Groups without a gradient are left out, but still decide the shapes, which keeps those steady.
    """
    sizes = hosts.gather([_size(trajectory) for trajectory in trajectories.values()])
    room = _room([size for own in sizes for size in own], network, budget, pixels)
    groups = max(map(len, sizes))
    height = lanes * budget.rows(-(-groups // lanes), room.tokens, room.patches)

    def rows_of(supervised: bool) -> list[list[Piece]]:
        pieces = [
            piece
            for index, (group, logprobs, has_gradient) in trajectories.items()
            if has_gradient and (logprobs is None) == supervised
            for piece in _pieces(index, group, room.tokens)
        ]
        return [[pieces[i] for i in row] for row in first_fit([each.group.length for each in pieces], room.tokens)]

    taught, sampled = rows_of(supervised=True), rows_of(supervised=False)
    chunks = max([0, *(room.chunks_for([piece.group for piece in row]) for row in taught + sampled)])
    *counts, chunks = np.max(hosts.gather((-(-len(taught) // height), -(-len(sampled) // height), chunks)), 0).tolist()
    room = room._replace(chunks=bucket(chunks, room.chunks) if chunks else room.chunks)
    capacity = bucket(max(sum(counts), 1), -(-groups // height) + 1)
    rows = taught + [[]] * (counts[0] * height - len(taught)) + sampled
    rows += [[]] * (capacity * height - len(rows))

    inputs, predictors = lay_out([[piece.group for piece in row] for row in rows], room)
    arrays = inputs, _targets(rows, trajectories, predictors)
    inputs, targets = jax.tree.map(lambda x: x.reshape(capacity, height, *x.shape[1:]), arrays)
    real = sum(size.tokens for own in sizes for size in own if size.has_gradient)
    return Microbatches(inputs, targets, np.int32(counts[0]), np.int32(sum(counts)), np.int32(real))


def _size(trajectory: Trajectory) -> Size:
    group = trajectory.group
    patches = [len(view.patches.content) for view in group.prompt.views]
    longest = Group(group.prompt, [max(group.completions, key=len)])
    return Size(group.length, longest.length, sum(patches), max(patches, default=0), trajectory.has_gradient)


def row_length(lengths: Sequence[int], indivisible: int, budget: Budget) -> int:
    shortest, median, long, longest = np.quantile(lengths, [0, 0.5, 0.75, 1]).astype(int).tolist()
    if median > USUAL_ROW:
        worthwhile = long
    elif shortest <= USUAL_ROW // 2 < longest:  # the short ones fill the gaps
        worthwhile = USUAL_ROW
    else:
        worthwhile = min(longest, USUAL_ROW)
    return bucket(max(min(worthwhile, budget.longest_row), indivisible, SHORTEST_ROW), ROW_UNIT)


def row_lengths(longest: int, budget: Budget) -> set[int]:
    """All that `row_length` can choose in a run whose longest groups alone would get `longest`."""
    beside_short_groups = row_length([1, min(longest, USUAL_ROW)], longest, budget)
    return {bucket(length, ROW_UNIT) for length in range(SHORTEST_ROW, beside_short_groups + 1, ROW_UNIT)}


def chunk_size(patches: int, patch_unit: int, usual_view: int = 0) -> int:
    """Room for this many patches: the usual view's if that is enough, and otherwise a power of two."""
    unit = patch_bucket(1, patch_unit)
    usual = usual_view + -usual_view % unit
    return usual if patches <= usual else unit << ((patches - 1) // unit).bit_length()


def _room(sizes: Sequence[Size], network: Network, budget: Budget, pixels: bool) -> Room:
    """A chunk holds the largest view, or if views are small, those of an average row."""
    lengths, indivisible, patches, views, _ = zip(*sizes, strict=True)
    tokens = row_length(lengths, max(indivisible), budget)
    if not (network.vision and pixels and any(views)):
        return network.room(tokens, any(views))
    needed = max(*views, min(tokens * sum(patches) // sum(lengths), USUAL_CHUNK))
    chunk = chunk_size(needed, network.vision.patch_unit, budget.usual_view)
    return network.room(tokens, True, -(-tokens * network.vision.merge**2 // chunk), chunk)


def _pieces(index: int, group: Group, room: int) -> Iterator[Piece]:
    parts = [range(len(group.completions))]
    if group.length > room:
        parts = first_fit([len(each) for each in group.completions], room - len(group.prompt.tokens) + 1)  # type: ignore[assignment]
    return (Piece(index, part, Group(group.prompt, [group.completions[i] for i in part])) for part in parts)


def _targets(rows: list[list[Piece]], trajectories: Mapping[int, Trajectory], predictors: np.ndarray) -> Targets:
    tokens, offset, prompt, rollout = (np.zeros_like(predictors) for _ in range(4))
    share, logprobs = (np.zeros(predictors.shape, np.float32) for _ in range(2))
    sampled = np.zeros(predictors.shape, bool)
    for row, pieces in enumerate(rows):
        end = 0
        for index, numbers, group in pieces:
            completions, sampler_logprobs = group.completions, trajectories[index].sampler_logprobs
            if len(taught := group.prompt.taught):  # a conversation's replies count as one
                completions = [np.concatenate([group.prompt.tokens[taught], *completions])]
            for number, completion in zip(numbers, completions, strict=True):
                span = row, slice(end, end + len(completion))
                end += len(completion)
                tokens[span], offset[span] = completion, np.arange(len(completion))
                prompt[span], rollout[span], share[span] = index, number, 1 / len(completion)
                if sampler_logprobs is not None:
                    sampled[span], logprobs[span] = True, sampler_logprobs[number]
    return Targets(tokens, predictors, offset, sampled, share, prompt, rollout, logprobs)
