"""What all Vecchia plans share: an ordering, conditioning sets, and the factor they give.

Inside a plan, points are *nodes*: rows renumbered so that near points are near in memory.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from jaxgp.geometry import KDTree
from jaxgp.kernels.base import embed
from jaxgp.linalg import conditionals
from jaxgp.linalg.sets import System, information
from jaxgp.linalg.triangular import Graph, set_rows
from jaxgp.runtime.buckets import pad_rows
from jaxgp.solvers.capabilities import FisherInformation, Residuals, SparseFactor
from jaxgp.solvers.contract import Prior
from jaxgp.solvers.factor import Factor
from jaxgp.solvers.vecchia.prediction_sets import Reach


class Layout(NamedTuple):
    """How nodes relate to the caller's rows and to positions in the ordering."""

    rows: Any  # (n,) the row of each node
    order: Any  # (n,) the node at each position

    @classmethod
    def of(cls, tree: KDTree, order: NDArray) -> "Layout":
        """Nodes in the tree's order, from the row at each position."""
        return cls(tree.rows, inverse_permutation(tree.rows)[order])

    def padded(self, size: int) -> "Layout":
        """With further nodes, which have no position."""
        rows = np.append(self.rows, np.arange(len(self.rows), size, dtype=np.int32))
        return Layout(rows, pad_rows(self.order, size, -1))


def inverse_permutation(permutation: NDArray) -> NDArray:
    """The place of each number in a permutation."""
    places = np.empty(len(permutation), np.int32)
    places[permutation] = np.arange(len(permutation))
    return places


def system_of(prior: Prior, values: Array, size: int) -> System:
    """The covariance of y with some (n, c) values, for factorising blocks of this size."""
    kernel, features = embed(prior.kernel, prior.X)
    return System(kernel, features, Prior(kernel, features, prior.noise).variances(size), values)


class VecchiaPlan(SparseFactor, Residuals, FisherInformation):
    """An ordering and its conditioning sets."""

    layout: Layout
    sets: Array  # nodes, with the targets last; with one target, set i is node i's
    steps: Any  # an order in which to sweep over the nodes
    targets: int = eqx.field(static=True)
    reach: Reach = eqx.field(static=True)

    @property
    def order(self) -> NDArray:
        """(n,): the row at each position."""
        return np.asarray(self.layout.rows)[np.asarray(self.layout.order)]

    @property
    def neighbors(self) -> NDArray:
        """(n, m): for each position, the earlier positions it conditions on, padded with -1."""
        order = np.asarray(self.layout.order)
        return np.append(inverse_permutation(order), -1)[np.asarray(self.graph().parents)[order]]

    @property
    def factor_size(self) -> int:
        return max(self.sets.shape[1], self.reach.observed + self.reach.earlier + 1)

    def factor(self, prior: Prior) -> Factor:
        """The sparse factor of the prior's covariance, noise included, on these sets."""
        regression = conditionals.regress(*self._system(prior)[:3], self.own_sets())
        return Factor(self.layout.rows, self.graph(), *regression)

    def whiten(self, prior: Prior, residual: Array) -> Array:
        system, nodes = (
            self._system(prior, residual[:, None]),
            self.sets[:, -self.targets :].ravel(),
        )
        whitened = conditionals.whiten(system, self.sets, self.targets)[1][:, 0]
        rows = jnp.where(nodes < 0, -1, self.layout.rows[nodes])
        return set_rows(jnp.zeros_like(residual), rows, whitened)

    def leave_one_out(self, prior: Prior, residual: Array) -> tuple[Array, Array]:
        factor = self.factor(prior)
        return factor.precision_times(residual), factor.precision_diagonal

    def information(self, prior_at: Callable[[Array], Prior], theta: Array) -> Array:
        return information(
            lambda theta: self._system(prior_at(theta)), theta, self.sets, self.targets
        )

    def in_nodes(self, prior: Prior) -> Prior:
        """The same prior, by node."""
        rows = self.layout.rows
        return Prior(prior.kernel, prior.X[rows], prior.noise[rows])

    def _system(self, prior: Prior, columns: Array | None = None) -> System:
        """The covariance of y and some (n, c) values, by node."""
        values = (prior.X[:, :1] * 0 if columns is None else columns)[self.layout.rows]
        return system_of(self.in_nodes(prior), values, self.factor_size)

    def own_sets(self) -> Array:
        """A set for each node, even where sets are shared: its parents, and then itself."""
        parents = self.graph().parents
        return jnp.column_stack([parents, jnp.arange(len(parents), dtype=np.int32)])

    def target_sets(self) -> Array:
        """A set for each target in turn: the members of its own before it, and then itself."""
        width = self.sets.shape[1] - 1
        earlier = np.tri(self.targets, width, k=width - self.targets, dtype=bool)
        lists = jnp.where(earlier[None], self.sets[:, None, :-1], -1)
        targets = self.sets[:, -self.targets :].ravel()
        return jnp.column_stack([lists.reshape(len(targets), width), targets])

    def graph(self) -> Graph:
        """Each node's own parents, even where sets are shared."""
        if self.targets == 1:
            return Graph(self.sets[:, :-1], self.steps)
        lists = self.target_sets()[:, :-1].reshape(len(self.sets), self.targets, -1)
        parents = jnp.zeros((self.sites.shape[0], lists.shape[2]), np.int32)
        return Graph(set_rows(parents, self.sets[:, -self.targets :], lists), self.steps)
