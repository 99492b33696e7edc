"""Sparse unit triangular matrices B, with -weights[i, k] at row i and column parents[i, k].

Solves sweep over steps of mutually independent rows, so they run on any device.
Vectors are the columns of (n, c) arrays.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxgp.linalg.sets import entries_per_chunk, map_rows, scatter_add


class Graph(NamedTuple):
    """Who conditions on whom, and an order in which to visit them."""

    parents: Any  # (n, w), padded with -1
    steps: Any  # (steps, width) nodes, padded with -1; parents are in earlier steps


def rows_of(array: Array, index: Array) -> Array:
    """`array[index]`, where -1 gives an arbitrary row."""
    return array.at[index].get(mode="clip", wrap_negative_indices=False)


def set_rows(array: Array, index: Array, rows: Array) -> Array:
    """`array[index] = rows`, where -1 sets nothing."""
    return array.at[index].set(rows, mode="drop", wrap_negative_indices=False)


def _mixed(parents: Array, weights: Array, x: Array) -> Array:
    weights = jnp.where(parents >= 0, weights, 0.0)
    return jnp.einsum("...w,...wc->...c", weights, rows_of(x, parents), precision="highest")


def weighted_sum(parents: Array, weights: Array, x: Array) -> Array:
    """Σₖ weights[i, k] x[parents[i, k]] for each row i, in bounded memory."""
    if x.shape[1] == 1:
        return _mixed(parents, weights, x)
    chunk = entries_per_chunk() // max(1, parents.shape[1] * x.shape[1])
    return map_rows(lambda row: _mixed(row[0], row[1], x), (parents, weights), chunk)


def spread(parents: Array, weights: Array, x: Array, count: int | None = None) -> Array:
    """The transpose of `weighted_sum`: each row adds to its parents, of which there are `count`."""

    def column(values: Array) -> Array:
        return scatter_add(jnp.zeros(count or len(x), x.dtype), parents, weights * values[:, None])

    return jax.lax.map(column, x.T).T


def solve(graph: Graph, weights: Array, right: Array, transposed: bool = False) -> Array:
    """B⁻¹ right, or B⁻ᵀ right. Derivatives cost one more solve."""
    if not graph.parents.shape[1]:
        return right
    parents, steps = jax.lax.optimization_barrier(graph)

    used = jnp.sum(steps[:, 0] >= 0)

    def pull(step: Array, x: Array) -> Array:
        nodes = steps[step]
        return scatter_add(x, nodes, _mixed(rows_of(parents, nodes), rows_of(weights, nodes), x))

    def push(step: Array, x: Array) -> Array:
        nodes = steps[used - 1 - step]
        own = jnp.where(nodes[:, None] >= 0, rows_of(parents, nodes), -1)
        return scatter_add(x, own, rows_of(weights, nodes)[..., None] * rows_of(x, nodes)[:, None])

    sweeps: Any = [
        lambda _, x: jax.lax.fori_loop(0, used, pull, x),
        lambda _, x: jax.lax.fori_loop(0, used, push, x),
    ]
    product = spread if transposed else weighted_sum
    return jax.lax.custom_linear_solve(
        lambda x: x - product(parents, weights, x),
        right,
        sweeps[transposed],
        sweeps[not transposed],
    )
