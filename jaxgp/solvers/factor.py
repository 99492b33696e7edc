"""The sparse factor of a Vecchia approximation, as a linear operator (Katzfuss and Guinness 2021).

If each yᵢ is N(bᵢ · y[parents], dᵢ), and row i of B holds 1 at i and -bᵢ at its parents, then

    Σ⁻¹ = Bᵀ D⁻¹ B = U Uᵀ        U = Bᵀ D^(-1/2)        log |Σ| = Σ log dᵢ
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from jaxgp.linalg.stored import stored_jit
from jaxgp.linalg.triangular import Graph, solve, spread, weighted_sum
from jaxgp.runtime.forks import check_not_forked

if TYPE_CHECKING:
    from scipy.sparse import csc_array

_Operation = Callable[[Any, Array], Array]


class Factor(eqx.Module):
    """Σ⁻¹ = U Uᵀ, where column i of the sparse U whitens row i given its neighbours.

    It is a pytree, and its products are differentiable. They take vectors of shape (n,) or
    (n, c), in the caller's row order, and cost O(n m) each. `jg.factor` makes one.
    """

    rows: Array  # the caller's row at each node
    graph: Graph
    weights: Array
    deviations: Array

    @property
    def size(self) -> int:
        """The number of rows, n."""
        return len(self.rows)

    def whiten(self, y: ArrayLike) -> Array:
        """Uᵀ y, which is standard normal if y ~ N(0, Σ)."""
        return self._apply(type(self)._whiten, y)

    def colour(self, e: ArrayLike) -> Array:
        """U⁻ᵀ e, which is N(0, Σ) if e is standard normal. It undoes `whiten`."""
        return self._apply(type(self)._colour, e)

    def precision_times(self, y: ArrayLike) -> Array:
        """Σ⁻¹ y."""
        return self._apply(type(self)._precision_times, y)

    @property
    def log_determinant(self) -> Array:
        """The logarithm of the determinant of Σ."""
        return 2 * jnp.sum(jnp.log(self.deviations))

    @property
    def precision_diagonal(self) -> Array:
        """The (n,) diagonal of Σ⁻¹."""
        own = self.deviations[:, None] ** -2
        return self._in_rows((own + spread(self.graph.parents, self.weights**2, own))[:, 0])

    def to_scipy(self) -> "csc_array":
        """U as a SciPy CSC array. With both axes in the plan's order, it is upper triangular."""
        from scipy.sparse import csc_array

        rows = np.asarray(self.rows)
        members = np.column_stack([self.graph.parents, np.arange(len(rows))])
        values = np.column_stack([-np.asarray(self.weights), np.ones(len(rows))])
        values /= np.asarray(self.deviations)[:, None]
        present = members >= 0
        places = rows[members[present]], rows[np.nonzero(present)[0]]
        return csc_array((values[present], places), shape=(len(rows), len(rows)))

    def _apply(self, operation: _Operation, vectors: ArrayLike) -> Array:
        check_not_forked()
        vectors = jnp.asarray(vectors, self.weights.dtype)
        if vectors.ndim not in (1, 2) or len(vectors) != self.size:
            raise ValueError(f"The factor has {self.size} rows, but got shape {vectors.shape}.")
        return _on_columns(self, operation, vectors)

    def _whiten(self, y: Array) -> Array:
        return self._in_rows(self._whitened_nodes(y))

    def _colour(self, e: Array) -> Array:
        shocks = e[self.rows] * self.deviations[:, None]
        return self._in_rows(solve(self.graph, self.weights, shocks))

    def _precision_times(self, y: Array) -> Array:
        scaled = self._whitened_nodes(y) / self.deviations[:, None]
        return self._in_rows(scaled - spread(self.graph.parents, self.weights, scaled))

    def _whitened_nodes(self, y: Array) -> Array:
        y = y[self.rows]
        return (y - weighted_sum(self.graph.parents, self.weights, y)) / self.deviations[:, None]

    def _in_rows(self, by_node: Array) -> Array:
        return jnp.zeros_like(by_node).at[self.rows].set(by_node)


@stored_jit
def _on_columns(factor: Factor, operation: _Operation, vectors: Array) -> Array:
    return operation(factor, vectors.reshape(len(vectors), -1)).reshape(vectors.shape)
