"""Cholesky factorisation of eight small matrices at once, and its rank-one cotangent.

A *system* is a lower triangle of `size` rows, followed by one row per right-hand
side. Entry (i, j) is vector `i * row_stride(size) + j`.
"""

import math

from numpy.typing import NDArray

from jaxgp.linalg.cpu.lanes import LANES, accumulate, load, splat, sqrt, store, vectors
from jaxgp.native import compiled

_LOG_ROOT_TWO_PI = 0.5 * math.log(2 * math.pi)


@compiled
def row_stride(size: int) -> int:
    """Odd, so that rows do not share cache sets, with room for a spare column."""
    return (size + 1) | 1


@compiled
def new_system(size: int, columns: int) -> NDArray:
    """Storage for a system, with spare rows so that `factorise` needs no remainder loop."""
    return vectors((size + columns + 3) * row_stride(size))


@compiled
def blank_padding(system: NDArray, members: NDArray, columns: int) -> None:
    """Give absent members (-1) an identity row and column, and zero data."""
    size = len(members)
    stride = row_stride(size)
    for k in range(size):
        for lane in range(LANES):
            if members[k, lane] < 0:
                for j in range(k):
                    system[k * stride + j, lane] = 0.0
                for i in range(k + 1, size + columns):
                    system[i * stride + k, lane] = 0.0
                system[k * stride + k, lane] = 1.0


@compiled
def factorise(system: NDArray, size: int, columns: int) -> None:
    """Overwrite the triangle with its factor L, and each right-hand side r with L⁻¹r."""
    stride = row_stride(size)
    scale0 = scale1 = coupling = splat(0.0)
    # Tiles of four rows by two columns keep eight independent sums in registers.
    for j in range(0, size, 2):
        for i in range(j, size + columns, 4):
            a = i * stride
            b, c, d = a + stride, a + 2 * stride, a + 3 * stride
            a0, a1 = load(system, a + j), load(system, a + j + 1)
            b0, b1 = load(system, b + j), load(system, b + j + 1)
            c0, c1 = load(system, c + j), load(system, c + j + 1)
            d0, d1 = load(system, d + j), load(system, d + j + 1)
            for k in range(j):
                p0, p1 = load(system, j * stride + k), load(system, (j + 1) * stride + k)
                ak, bk = load(system, a + k), load(system, b + k)
                ck, dk = load(system, c + k), load(system, d + k)
                a0, a1, b0, b1 = a0 - ak * p0, a1 - ak * p1, b0 - bk * p0, b1 - bk * p1
                c0, c1, d0, d1 = c0 - ck * p0, c1 - ck * p1, d0 - dk * p0, d1 - dk * p1
            if i == j:
                scale0 = 1.0 / sqrt(a0)
                coupling = b0 * scale0
                scale1 = 1.0 / sqrt(b1 - coupling * coupling)
            for row, first, second in ((a, a0, a1), (b, b0, b1), (c, c0, c1), (d, d0, d1)):
                entry = first * scale0
                store(system, row + j, entry)
                store(system, row + j + 1, (second - entry * coupling) * scale1)


@compiled
def last_log_density(system: NDArray, members: NDArray) -> float:
    """Sum over the lanes of log p(last member | the others), from a factorised system."""
    last = len(members) - 1
    stride = row_stride(last + 1)
    total = 0.0
    for lane in range(LANES):
        if members[last, lane] >= 0:
            whitened = system[(last + 1) * stride + last, lane]
            total -= math.log(system[last * stride + last, lane]) + 0.5 * whitened * whitened
            total -= _LOG_ROOT_TWO_PI
    return total


@compiled
def pull_back(system: NDArray, size: int, pairs: NDArray, own: NDArray) -> None:
    """Differentiate `last_log_density` in the unfactorised system.

    With w = L⁻¹r and k the last member, the covariance's cotangent is u vᵀ, where
    u = L⁻ᵀe_k and v = L⁻ᵀ(w_k w - (1 + w_k²) e_k / 2), and that of r is -w_k u.
    `pairs` gets the strict lower triangle, row by row. `own` gets the diagonal in its
    first `size` vectors and the right-hand side in the next `size`.
    """
    stride, last = row_stride(size), size - 1
    whitened = load(system, size * stride + last)
    u, v = 0, size  # both are built in `own`
    for k in range(size):
        store(own, u + k, splat(1.0 if k == last else 0.0))
        store(own, v + k, whitened * load(system, size * stride + k))
    accumulate(own, v + last, -0.5 * (1.0 + whitened * whitened))
    for i in range(last, -1, -1):
        scale = 1.0 / load(system, i * stride + i)
        ui, vi = load(own, u + i) * scale, load(own, v + i) * scale
        store(own, u + i, ui)
        store(own, v + i, vi)
        for j in range(i):
            entry = load(system, i * stride + j)
            store(own, u + j, load(own, u + j) - entry * ui)
            store(own, v + j, load(own, v + j) - entry * vi)
    for i in range(last, -1, -1):
        ui, vi = load(own, u + i), load(own, v + i)
        for j in range(i):
            store(pairs, i * (i - 1) // 2 + j, ui * load(own, v + j) + vi * load(own, u + j))
        store(own, i, ui * vi)
        store(own, size + i, -1.0 * whitened * ui)
