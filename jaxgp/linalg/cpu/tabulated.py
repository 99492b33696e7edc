"""One pass from coordinates to result, for covariances read from `linalg.table` tables.

`rows` holds a record per point: the coordinates of every term (term t has the columns
from `edges[t]` to `edges[t + 1]`), the diagonal entry, then the right-hand sides.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxgp.linalg.cpu.cholesky import (
    row_stride,
)
from jaxgp.linalg.cpu.lanes import (
    LANES,
    accumulate,
    floor,
    inverse_octave,
    load,
    splat,
    store,
    transpose,
    vectors,
)
from jaxgp.linalg.cpu.passes import backward, forward, new_workspace
from jaxgp.linalg.table import PIECE_BITS, PIECES_PER_OCTAVE
from jaxgp.native import compiled

_PIECE_SHIFT = 52 - PIECE_BITS
_PIECE_OF_ONE = 1023 << PIECE_BITS
_ALMOST_ZERO = 1e-300  # keeps `inverse_octave` finite at repeated points


@compiled
def forward_sets(
    sets: NDArray, rows: NDArray, edges: NDArray, tables: NDArray, targets: int
) -> NDArray:
    """As `linalg.sets.forward`."""
    size, columns = sets.shape[1], rows.shape[1] - edges[-1] - 1
    members, local, squares, slopes = _workspace(size, rows, tables)
    system, sides, results = new_workspace(size, columns, targets)
    out = np.empty((len(sets), len(results)))
    sloped: Any = np.bool_(False)  # a literal would make Numba compile `_assemble` twice
    for first in range(0, len(sets), LANES):
        _gather(sets, first, rows, members, local)
        _assemble(members, local, edges, tables, squares, slopes, system, sloped)
        forward(system, members, columns, targets, sides, results)
        for lane in range(min(LANES, len(sets) - first)):
            for k in range(len(results)):
                out[first + lane, k] = results[k, lane]
    return out


@compiled
def backward_sets(
    sets: NDArray,
    seeds: NDArray,
    rows: NDArray,
    edges: NDArray,
    tables: NDArray,
    targets: int,
    moving: bool,
) -> tuple[float, NDArray, NDArray]:
    """As `linalg.sets.backward`, with gradients in `rows` and `tables`.

    The coordinates' gradient is left at zero unless they are `moving`.
    """
    size, width = sets.shape[1], rows.shape[1]
    members, local, squares, slopes = _workspace(size, rows, tables)
    system, sides, seed = new_workspace(size, width - edges[-1] - 1, targets)
    rows_bar, tables_bar = np.zeros(rows.shape), vectors(len(tables) * tables.shape[1])
    local_bar = vectors(width * size)
    own_bar, total = local_bar[edges[-1] * size :], 0.0
    for first in range(0, len(sets), LANES):
        _gather(sets, first, rows, members, local)
        _assemble(members, local, edges, tables, squares, slopes, system, moving)
        for lane in range(LANES):
            for k in range(seeds.shape[1]):
                seed[k, lane] = seeds[first + lane, k] if first + lane < len(sets) else 0.0
        total += backward(system, members, targets, seed, sides, own_bar)
        _pull_to_tables(system, size, squares, tables.shape[1], tables_bar)
        if moving:
            _pull_to_coordinates(system, size, slopes, local, edges, local_bar)
        for k in range(size):
            for lane in range(LANES):
                row = members[k, lane]
                if row >= 0:
                    for column in range(0 if moving else edges[-1], width):
                        rows_bar[row, column] += local_bar[column * size + k, lane]
    return total, rows_bar, tables_bar


@compiled
def _workspace(size: int, rows: NDArray, tables: NDArray) -> tuple[NDArray, ...]:
    pairs = len(tables) * size * (size - 1) // 2
    return (
        np.empty((size, LANES), np.int32),
        vectors(rows.shape[1] * size),
        vectors(pairs),
        vectors(pairs),
    )


@compiled
def _gather(sets: NDArray, first: int, rows: NDArray, members: NDArray, local: NDArray) -> None:
    size = len(members)
    for lane in range(LANES):
        for k in range(size):
            row = members[k, lane] = sets[first + lane, k] if first + lane < len(sets) else -1
            for column in range(rows.shape[1]):
                local[column * size + k, lane] = rows[max(row, 0), column]


@compiled
def _piece(bits: int, pieces: int) -> int:
    """The table row of a squared distance, given as its bits. Even NaN stays in range."""
    return min(max((bits >> _PIECE_SHIFT) - _PIECE_OF_ONE + pieces, 0), pieces - 1)


@compiled
def _within_piece(square: Any) -> tuple[Any, Any]:
    """The local coordinate t of a squared distance s, and dt/ds."""
    scale = inverse_octave(square) * float(PIECES_PER_OCTAVE)
    place = square * scale
    return 2.0 * (place - floor(place)) - 1.0, 2.0 * scale


@compiled
def _assemble(
    members: NDArray,
    local: NDArray,
    edges: NDArray,
    tables: NDArray,
    squares: NDArray,
    slopes: NDArray,
    system: NDArray,
    with_slopes: bool,
) -> None:
    size, pieces = len(members), tables.shape[1]
    stride, bits = row_stride(size), squares.view(np.int64)
    pair = 0
    for term in range(len(tables)):
        for i in range(size):
            for column in range(edges[term], edges[term + 1]):
                mine, fresh = load(local, column * size + i), column == edges[term]
                for j in range(i):
                    gap = mine - load(local, column * size + j)
                    before = splat(_ALMOST_ZERO) if fresh else load(squares, pair + j)
                    store(squares, pair + j, before + gap * gap)
            pair += i
    pair = 0
    for term in range(len(tables)):
        base = term * pieces
        for i in range(size):
            for j in range(i):
                # A piece is one vector, so eight loads and a transpose replace eight gathers.
                coefficients = transpose(
                    (
                        load(tables, base + _piece(bits[pair, 0], pieces)),
                        load(tables, base + _piece(bits[pair, 1], pieces)),
                        load(tables, base + _piece(bits[pair, 2], pieces)),
                        load(tables, base + _piece(bits[pair, 3], pieces)),
                        load(tables, base + _piece(bits[pair, 4], pieces)),
                        load(tables, base + _piece(bits[pair, 5], pieces)),
                        load(tables, base + _piece(bits[pair, 6], pieces)),
                        load(tables, base + _piece(bits[pair, 7], pieces)),
                    )
                )
                t, stretch = _within_piece(load(squares, pair))
                value, slope = _polynomial(coefficients, t)
                store(
                    system, i * stride + j, value + load(system, i * stride + j) if term else value
                )
                if with_slopes:
                    store(slopes, pair, slope * stretch)
                pair += 1
    columns = len(local) // size - edges[-1] - 1
    for k in range(size):
        store(system, k * stride + k, load(local, edges[-1] * size + k))
        for column in range(columns):
            data = load(local, (edges[-1] + 1 + column) * size + k)
            store(system, (size + column) * stride + k, data)


@compiled
def _polynomial(c: Any, t: Any) -> tuple[Any, Any]:
    """The value and slope of Σ c[k] tᵏ."""
    t2 = t * t
    odd = c[1] + t2 * (c[3] + t2 * (c[5] + t2 * c[7]))
    even = c[2] + t2 * (c[4] + t2 * c[6])
    odd_slope = c[1] + t2 * (3.0 * c[3] + t2 * (5.0 * c[5] + t2 * (7.0 * c[7])))
    even_slope = 2.0 * c[2] + t2 * (4.0 * c[4] + t2 * (6.0 * c[6]))
    return c[0] + t * (odd + t * even), odd_slope + t * even_slope


@compiled
def _pull_to_tables(
    system: NDArray, size: int, squares: NDArray, pieces: int, tables_bar: NDArray
) -> None:
    stride, bits, pair = row_stride(size), squares.view(np.int64), 0
    for base in range(0, len(tables_bar), pieces):
        for i in range(size):
            for j in range(i):
                t, _ = _within_piece(load(squares, pair))
                t2 = t * t
                t4 = t2 * t2
                w0 = load(system, i * stride + j)
                w1, w2 = w0 * t, w0 * t2
                w3 = w1 * t2
                shares = transpose((w0, w1, w2, w3, w0 * t4, w1 * t4, w2 * t4, w3 * t4))
                for lane in range(LANES):
                    accumulate(tables_bar, base + _piece(bits[pair, lane], pieces), shares[lane])
                pair += 1


@compiled
def _pull_to_coordinates(
    system: NDArray, size: int, slopes: NDArray, local: NDArray, edges: NDArray, local_bar: NDArray
) -> None:
    stride = row_stride(size)
    for term in range(len(edges) - 1):
        for column in range(edges[term], edges[term + 1]):
            pair = term * size * (size - 1) // 2
            for i in range(size):
                mine, total = load(local, column * size + i), splat(0.0)
                for j in range(i):
                    weight = 2.0 * load(system, i * stride + j) * load(slopes, pair)
                    push = weight * (load(local, column * size + j) - mine)
                    accumulate(local_bar, column * size + j, push)
                    total -= push
                    pair += 1
                store(local_bar, column * size + i, total)
