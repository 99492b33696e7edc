"""The orderings that have names."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from jaxgp.geometry.metrics import Metric


def _middle_out(points: NDArray) -> NDArray:
    return np.argsort(np.sum((points - points.mean(axis=0)) ** 2, axis=1), kind="stable")


# From the sites, a metric of them, and a seed.
ORDERINGS: dict[str, Callable[[NDArray, Metric, int], NDArray]] = {
    "maxmin": lambda X, metric, seed: metric.order(np.arange(len(X))),
    "coordinate": lambda X, metric, seed: np.lexsort(X.T[::-1]),
    "random": lambda X, metric, seed: np.random.default_rng(seed).permutation(len(X)),
    "middle-out": lambda X, metric, seed: _middle_out(metric.points),
    "given": lambda X, metric, seed: np.arange(len(X)),
}
