"""First guesses of latent inputs."""

import numpy as np
from numpy.typing import NDArray

_NEIGHBORS = 8  # with more, paths cut across a manifold's folds
_LANDMARKS = 200


def principal_components(Y: NDArray, dimensions: int) -> NDArray:
    """The (n, q) coordinates of the rows on their longest axes."""
    left, sizes, _ = np.linalg.svd(Y - Y.mean(axis=0, keepdims=True), full_matrices=False)
    return (left * sizes[None])[:, :dimensions]


def unrolled(Y: NDArray, dimensions: int) -> NDArray:
    """The (n, q) coordinates that keep distances along the manifold, by landmark Isomap."""
    from scipy import sparse, spatial

    rows, count = len(Y), min(_NEIGHBORS, len(Y) - 1)
    lengths, near = spatial.KDTree(Y).query(Y, count + 1)
    edges = np.repeat(np.arange(rows), count + 1), near.ravel()
    graph = sparse.csr_array((lengths.ravel(), edges), (rows, rows))
    landmarks = np.random.default_rng(0).permutation(rows)[: max(_LANDMARKS, dimensions + 1)]
    paths = sparse.csgraph.dijkstra(graph, directed=False, indices=landmarks)
    straight = spatial.distance.cdist(Y[landmarks], Y)  # for pieces that no path joins
    squares = np.where(np.isinf(paths), straight, paths) ** 2
    squares -= squares.mean(axis=0, keepdims=True)
    squares -= squares[:, landmarks].mean(axis=1, keepdims=True)
    values, axes = (
        own[..., : -dimensions - 1 : -1] for own in np.linalg.eigh(-squares[:, landmarks] / 2)
    )
    return -squares.T @ axes / np.sqrt(np.maximum(values, 1e-12 * values[0]))[None] / 2
