"""The factor step alone, for covariances that XLA has computed.

Every array is (groups, entries, LANES). The entries of `pairs` are the strict lower
triangle, row by row. Those of `own` are the diagonal, then each right-hand side.
"""

import numpy as np
from numpy.typing import NDArray

from jaxgp.linalg.cpu.cholesky import (
    blank_padding,
    factorise,
    last_log_density,
    new_system,
    pull_back,
    row_stride,
)
from jaxgp.linalg.cpu.lanes import LANES, load, store
from jaxgp.native import compiled


@compiled
def whiten_groups(members: NDArray, pairs: NDArray, own: NDArray) -> NDArray:
    """Each set's conditional standard deviation, then its whitened right-hand sides."""
    size, columns = members.shape[1], own.shape[1] // members.shape[1] - 1
    system, out = new_system(size, columns), np.empty((len(members), 1 + columns, LANES))
    for group in range(len(members)):
        _unpack_and_factorise(members[group], pairs[group], own[group], system)
        for k in range(columns + 1):
            entry = load(system, (size - 1 + k) * row_stride(size) + size - 1)
            store(out, group * (columns + 1) + k, entry)
    return out


@compiled
def differentiate_groups(members: NDArray, pairs: NDArray, own: NDArray) -> float:
    """Return the summed log density, and overwrite `pairs` and `own` with its gradients."""
    size = members.shape[1]
    system = new_system(size, own.shape[1] // size - 1)
    total = 0.0
    for group in range(len(members)):
        _unpack_and_factorise(members[group], pairs[group], own[group], system)
        total += last_log_density(system, members[group])
        pull_back(system, size, pairs[group], own[group])
    return total


@compiled
def _unpack_and_factorise(members: NDArray, pairs: NDArray, own: NDArray, system: NDArray) -> None:
    size = len(members)
    stride, columns = row_stride(size), len(own) // size - 1
    for i in range(size):
        for j in range(i):
            store(system, i * stride + j, load(pairs, i * (i - 1) // 2 + j))
        store(system, i * stride + i, load(own, i))
        for column in range(columns):
            store(system, (size + column) * stride + i, load(own, (column + 1) * size + i))
    blank_padding(system, members, columns)
    factorise(system, size, columns)
