"""Combinatorics of conditioning graphs, on the host.

`parents` is an (n, w) array whose row i lists the nodes that node i conditions on, padded
with -1. `order` lists the nodes so that parents come first.
"""

import numpy as np
from numpy.typing import NDArray

from jaxgp.geometry.kdtree import next_random
from jaxgp.runtime.native import compiled

_ENTRIES_PER_STEP = 2**22  # bounds the memory of a step, in which each node has a (w, w) matrix
_USUAL_STEPS = 1024  # into which a steady schedule divides its nodes, whatever their levels
_MOST_STEADY_LEVELS = 4096  # each level may waste a step, so a steady schedule has so many spare
_PARENT_PENALTY = 1e6  # more than all of a node's grandparents together


def schedule(sets: NDArray, targets: int, order: NDArray, steady: bool = False) -> NDArray:
    """(steps, width) nodes, padded with -1, such that a node's parents are in earlier steps.

    Here `order` lists conditioning sets, whose last `targets` members are the nodes. If
    `steady`, empty steps follow, so that other neighbours give the same shape.
    """
    levels = _levels(sets, targets, order)[: np.count_nonzero(sets[:, -targets:] >= 0)]
    sizes = np.bincount(levels)
    if steady and len(sizes) <= _MOST_STEADY_LEVELS:
        steps = empty_schedule(len(levels), sets.shape[1])
    else:
        width = _width(len(levels) // (2 * len(sizes)), sets.shape[1])
        steps = np.full((np.sum(-(-sizes // width)), width), -1, np.int32)
    padding = -sizes % steps.shape[1]
    nodes, skipped = np.argsort(levels, kind="stable"), np.cumsum(padding) - padding
    steps.ravel()[np.arange(len(nodes)) + skipped[levels[nodes]]] = nodes
    return steps


def empty_schedule(nodes: int, set_size: int) -> NDArray:
    """All padding, in the shape of a steady schedule."""
    width = _width(nodes // _USUAL_STEPS, set_size)
    spare = _MOST_STEADY_LEVELS if width > 1 else 0
    return np.full((nodes // width + spare, width), -1, np.int32)


def _width(wanted: int, set_size: int) -> int:
    return max(1, min(wanted, _ENTRIES_PER_STEP // set_size**2))


@compiled
def _levels(sets: NDArray, targets: int, order: NDArray) -> NDArray:
    levels, given = np.zeros(len(sets) * targets, np.int32), sets.shape[1] - targets
    for row in order:
        level = 0
        for k in range(sets.shape[1]):
            if sets[row, k] >= 0:
                if k >= given:
                    levels[sets[row, k]] = level
                level = max(level, levels[sets[row, k]] + 1)
    return levels


@compiled
def depth_first(parents: NDArray) -> NDArray:
    """The nodes, each as soon after its parents as can be. A sweep then stays in the cache."""
    count, width = parents.shape
    order, stack = np.empty(count, np.int32), np.empty(count, np.int32)
    tried, done = np.zeros(count, np.int32), 0  # how many of each node's parents; past all, itself
    for first in range(count):
        stack[0] = first
        depth = 1 if tried[first] <= width else 0
        while depth > 0:
            node = stack[depth - 1]
            tried[node] += 1
            if tried[node] > width:
                order[done] = node
                done += 1
                depth -= 1
                continue
            parent = parents[node, tried[node] - 1]
            if parent >= 0 and tried[parent] <= width:
                stack[depth] = parent
                depth += 1
    return order


@compiled
def sparse_general_split(parents: NDArray, order: NDArray) -> NDArray:
    """Which parents to use through their latent values, so that elimination adds no fill.

    This is the rule of Katzfuss and Guinness (2021). Ties go to the first parent listed.
    """
    latent, place = np.zeros(parents.shape, np.bool_), np.full(len(parents) + 1, -1)
    kept, counts = np.empty_like(parents), np.zeros(len(parents), np.int32)
    for node in order:
        for k in range(parents.shape[1]):
            place[parents[node, k]] = k
        leader, most = -1, -1
        for parent in parents[node]:
            if parent >= 0:
                shared = 0
                for k in range(counts[parent]):
                    shared += place[kept[parent, k]] >= 0
                if shared > most:
                    leader, most = parent, shared
        for k in range(counts[leader] + 1 if leader >= 0 else 0):
            member = leader if k == counts[leader] else kept[leader, k]
            if place[member] >= 0:
                latent[node, place[member]] = True
                kept[node, counts[node]] = member
                counts[node] += 1
        for parent in parents[node]:
            place[parent] = -1
    return latent


@compiled
def separate(parents: NDArray, order: NDArray, labels: NDArray, count: int, first: int) -> None:
    """Label the nodes in `order` so that each differs from its parents, and most grandparents.

    There are `count` labels. Row i of `parents` is for node `first + i`, and
    nodes before `first` have their labels.
    """
    penalty, scramble = np.zeros(count), 1
    for row in order:
        for c in range(count):
            penalty[c] = 0.0
        for parent in parents[row]:
            if parent >= 0:
                penalty[labels[parent]] += _PARENT_PENALTY
            if parent >= first:
                for grandparent in parents[parent - first]:
                    if grandparent >= 0:
                        penalty[labels[grandparent]] += 1.0
        scramble = next_random(scramble)
        chosen = scramble % count
        for c in range(chosen + 1, chosen + count):
            if penalty[c % count] < penalty[chosen]:
                chosen = c % count
        labels[first + row] = chosen


@compiled
def pair_slots(parents: NDArray, slots: NDArray) -> bool:
    """Say where each pair of a node's parents meets, and return whether all of them do.

    Parents must be listed earliest first. For a > b, entry a (a - 1) / 2 + b of the node's
    row of `slots`, which starts as -1, gets the place of parent b in the list of parent a.
    """
    place, closed = np.full(len(parents) + 1, -1, np.int32), True
    for node in range(len(parents)):
        for a in range(parents.shape[1]):
            parent = parents[node, a]
            if parent < 0:
                break
            found = 0
            for slot in range(parents.shape[1]):
                b = place[parents[parent, slot]]
                if b >= 0:
                    slots[node, a * (a - 1) // 2 + b] = slot
                    found += 1
            closed &= found == a
            place[parent] = a
        for parent in parents[node]:
            place[parent] = -1
    return closed
