"""The orderings that have names."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from jaxgp.geometry.kdtree import KDTree
from jaxgp.geometry.maxmin import maxmin_order


def _middle_out(points: NDArray) -> NDArray:
    return np.argsort(np.sum((points - points.mean(axis=0)) ** 2, axis=1), kind="stable")


# From the sites, their coordinates in the kernel's geometry, a tree of those, and a seed.
ORDERINGS: dict[str, Callable[[NDArray, NDArray, KDTree, int], NDArray]] = {
    "maxmin": lambda X, points, tree, seed: maxmin_order(tree),
    "coordinate": lambda X, points, tree, seed: np.lexsort(X.T[::-1]),
    "random": lambda X, points, tree, seed: np.random.default_rng(seed).permutation(len(X)),
    "middle-out": lambda X, points, tree, seed: _middle_out(points),
    "given": lambda X, points, tree, seed: np.arange(len(X)),
}
