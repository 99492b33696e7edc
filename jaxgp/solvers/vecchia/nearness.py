"""Which metric a kernel calls for: its scaled distance, that by output, or its correlation."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from jaxgp.geometry import build_tree, nearest
from jaxgp.geometry.metrics import AcrossOutputs, Distance, Metric
from jaxgp.geometry.similarity import Similarity
from jaxgp.kernels import Kernel
from jaxgp.kernels.base import embed, neighbor_space
from jaxgp.kernels.outputs import has_outputs
from jaxgp.linalg.stored import stored_jit
from jaxgp.parameters import cast, is_traced
from jaxgp.runtime.buckets import bucket, by_rows, pad_rows
from jaxgp.runtime.host import host_float64

_LEAST_OVERLAP = 0.8  # about what stretching one input twofold leaves
# Two metrics are compared on the usual number of neighbours, for enough points to tell their
# overlap to a few percent, among few enough sites that every pair can be scored.
_COMPARED, _QUERIES, _SAMPLE = 30, 128, 8192
_PAIRS_PER_CALL = 2**17  # one size, so that scoring compiles once
_MOST_OUTPUTS = 64  # each gets a tree and a search of its own
# Below this a correlation underflows. Such pairs rank by distance, under its logarithm of -691.
_LEAST_CORRELATION, _UNCORRELATED = 1e-300, -700
_TIE_BREAK = 1e-12  # the weight of squared distance, just above rounding


class _Table(NamedTuple):
    """What correlations between rows are computed from."""

    kernel: Kernel
    features: Array
    scales: Array  # (n,) one over the standard deviations
    points: Array  # coordinates, of about unit extent


def coordinates(X: Array | NDArray, kernel: Kernel | None) -> NDArray:
    """The sites in the kernel's geometry, in float64 on the host."""
    if is_traced((X, kernel)):
        raise TypeError("This solver plans on the host: call plan(X) outside jit, grad and vmap.")
    X = np.asarray(X, np.float64)
    if kernel is None:
        return X
    with host_float64():
        kernel.check_sites(X)
        return by_rows(lambda X: neighbor_space(cast(kernel, np.float64), X), X)


def output_numbers(X: Array | NDArray, kernel: Kernel | None) -> Array | NDArray | None:
    """Each row's output, or None if the kernel has only one."""
    return X[:, -1] if kernel is not None and has_outputs(kernel) else None


def by_distance(points: NDArray, outputs: Array | NDArray | None) -> Metric:
    """The metric of distance between these coordinates."""
    if outputs is None or len(np.unique(outputs)) > _MOST_OUTPUTS:
        return Distance(points)
    return AcrossOutputs(points, np.asarray(outputs))


def by_correlation(
    points: NDArray, X: Array | NDArray, kernel: Kernel, rows: int | None = None
) -> Similarity:
    """The metric of absolute correlation, in which the coordinates only break ties.

    The first `rows` points set the scale for that, so that later ones change nothing.
    """
    spread = np.linalg.norm(np.ptp(points[:rows], axis=0)) or 1.0
    size = bucket(len(X), _SAMPLE)
    with host_float64():
        padded = [pad_rows(np.asarray(part, float), size) for part in (X, points / spread)]
        table = _correlation_table(cast(kernel, np.float64), *padded)

    def score(first: NDArray, second: NDArray) -> NDArray:
        size = -(-max(1, len(first)) // _PAIRS_PER_CALL) * _PAIRS_PER_CALL
        ends = (pad_rows(end.astype(np.int32), size, 0) for end in (first, second))
        chunks = zip(*(end.reshape(-1, _PAIRS_PER_CALL) for end in ends), strict=True)
        with host_float64():
            return np.concatenate([_log_correlations(table, *c) for c in chunks])[: len(first)]

    return Similarity(points, score)


@stored_jit
def _correlation_table(kernel: Kernel, X: Array, points: Array) -> _Table:
    kernel, features = embed(kernel, X)
    return _Table(kernel, features, jax.lax.rsqrt(kernel.diagonal(features)), points)


@stored_jit
def _log_correlations(table: _Table, first: Array, second: Array) -> Array:
    features, scales, points = table.features, table.scales, table.points
    covariances = jax.vmap(table.kernel)(features[first], features[second])
    sizes = jnp.nan_to_num(jnp.abs(covariances) * scales[first] * scales[second], posinf=0.0)
    squares = jnp.sum((points[first] - points[second]) ** 2, axis=1)
    # Far pairs all round to zero, and pairs a period apart to one.
    scores = jnp.log(sizes) - _TIE_BREAK * squares
    return jnp.where(sizes > _LEAST_CORRELATION, scores, _UNCORRELATED - squares)


def has_geometry(kernel: Kernel, inputs: int) -> bool:
    """Whether the kernel has coordinates in which the nearest points are the most correlated."""

    def geometry(X: Array) -> Array | None:
        simpler, features = embed(cast(kernel, X.dtype), X)
        return simpler.geometry(features)

    with host_float64():
        return jax.eval_shape(geometry, np.zeros((2, inputs))) is not None


def sample_neighbors(X: Array | NDArray, kernel: Kernel | None) -> NDArray:
    """The exact neighbours of a few points in a sample of X, by the kernel's own standard."""
    chosen = np.random.default_rng(0).choice(len(X), min(len(X), _SAMPLE), replace=False)
    # Mapping all the sites reuses what the plan compiled.
    X, points = np.asarray(X, float)[chosen], coordinates(X, kernel)[chosen]
    count = min(_COMPARED, len(X))
    if kernel is None or has_geometry(kernel, X.shape[1]):
        return nearest(build_tree(points), points[:_QUERIES], count)
    pairs = np.indices((min(_QUERIES, len(X)), len(X)))
    scores = by_correlation(points, X, kernel).score(*pairs.reshape(2, -1)).reshape(-1, len(X))
    return np.argpartition(-scores, count - 1, axis=1)[:, :count]


def differ(first: NDArray, second: NDArray) -> bool:
    """Whether two results of `sample_neighbors` differ enough to matter."""
    return bool(np.mean((first[:, :, None] == second[:, None, :]).any(axis=2)) < _LEAST_OVERLAP)


def needs_correlation(X: Array | NDArray, kernel: Kernel | None) -> bool:
    """Whether the kernel has no geometry, and distance in X would be a poor stand-in."""
    if kernel is None or has_outputs(kernel) or has_geometry(kernel, X.shape[1]):
        return False
    return differ(sample_neighbors(X, None), sample_neighbors(X, kernel))
