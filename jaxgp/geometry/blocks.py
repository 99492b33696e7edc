"""Conditioning sets that serve a block of nearby points each."""

import itertools
import math

import numpy as np
from numpy.typing import NDArray

from jaxgp.geometry.kdtree import cut_into_cells
from jaxgp.geometry.metrics import Search
from jaxgp.geometry.neighbors import interleave

_LEVEL_GROWTH = 4


def group_into_blocks(points: NDArray, order: NDArray, size: int) -> NDArray:
    """(blocks, size) rows, the last block padded with -1.

    The order is split into levels that grow fourfold, and each level into compact cells.
    """
    edges = [len(order)]
    while edges[0]:
        edges.insert(0, math.ceil(edges[0] / _LEVEL_GROWTH / size) * size if edges[0] > size else 0)
    levels = (order[start:stop] for start, stop in itertools.pairwise(edges))
    rows = np.concatenate([level[cut_into_cells(points[level], size)] for level in levels])
    return np.pad(rows, (0, -len(rows) % size), constant_values=-1).reshape(-1, size)


def nearest_earlier_to_blocks(
    search: Search, rows: NDArray, blocks: NDArray, count: int
) -> NDArray:
    """For each block, `count` members of earlier blocks, padded with -1. Both are places in `rows`.

    They are every member's nearest, then every member's second nearest, and so on. That
    surrounds the block, and is far more accurate than the rows nearest its centre.
    """
    size = blocks.shape[1]
    ranks = np.empty(len(rows) + 1, np.int32)
    ranks[blocks] = np.arange(len(blocks))[:, None]
    found, pending = np.full((len(blocks), count), -1, np.int32), np.arange(len(blocks))
    # Short lists nearly always fill a set; full ones are a second resort.
    for depth in (min(count, math.ceil(1.2 * count / math.sqrt(size))), count):
        members = np.where(blocks[pending] < 0, blocks[pending, :1], blocks[pending]).ravel()
        lists = search(ranks[:-1], rows[members], ranks[members], depth)
        found[pending] = interleave(lists.reshape(len(pending), size, depth), count, len(rows))
        pending = np.flatnonzero(
            (found >= 0).sum(axis=1) < np.minimum(count, size * np.arange(len(blocks)))
        )
    return found
