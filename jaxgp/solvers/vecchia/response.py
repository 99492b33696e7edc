"""Response Vecchia, which approximates the distribution of the noisy observations."""

from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from jaxgp.geometry.graphs import schedule
from jaxgp.linalg import conditionals
from jaxgp.solvers.base import Conditioned, Prior, Sites, cross_products
from jaxgp.solvers.vecchia.options import check_count
from jaxgp.solvers.vecchia.plan import Layout, VecchiaPlan
from jaxgp.solvers.vecchia.prediction import SparseConditioned
from jaxgp.solvers.vecchia.prediction_sets import Reach


class ResponsePlan(VecchiaPlan):
    """Each set is a term of the log-likelihood, so there is nothing to solve."""

    @classmethod
    def of(cls, sites: Sites, layout: Layout, sets: NDArray, targets: int, reach: Reach) -> Self:
        """From sets of nodes: one per node, or one per block in the order of the blocks."""
        steps = schedule(
            sets, targets, layout.order if targets == 1 else np.arange(len(sets), dtype=np.int32)
        )
        put = jax.device_put
        return cls(sites, put(layout), put(sets), put(steps), targets, reach)

    def log_density(self, prior: Prior, residual: Array) -> Array:
        system = self._system(prior, residual[:, None])
        return conditionals.log_density(system, self.sets, targets=self.targets)

    def gram(self, prior: Prior, columns: Array) -> Array:
        return cross_products(
            conditionals.whiten(self._system(prior, columns), self.sets, self.targets)[1]
        )

    def condition(self, prior: Prior, columns: Array) -> Conditioned:
        prior = self._in_nodes(prior)
        prior = prior._replace(noise=self.noise(prior))
        return SparseConditioned(prior, columns[self.layout.rows], self.layout.order, self.reach)

    def minibatch(self, key: Array, size: int) -> "Minibatch":
        """A plan for `size` random conditioning sets, whose log-likelihood is unbiased.

        It is jittable, and its kernel and factor work does not grow with n.
        """
        check_count("The minibatch's size", size, 1)
        return self._subset(self.sets[jax.random.randint(key, (size,), 0, len(self.sets))])

    def thinned(self, stride: int) -> "Minibatch":
        """A plan for every so many of the sets, which are spread evenly."""
        return self._subset(self.sets[stride // 2 :: stride])

    def _subset(self, sets: Array) -> "Minibatch":
        layout = Layout(self.layout.rows[sets.ravel()], None)
        local = jnp.where(sets < 0, -1, jnp.arange(sets.size, dtype=np.int32).reshape(sets.shape))
        return Minibatch(
            self.sites,
            layout,
            local,
            self.steps[:0],
            self.targets,
            self.reach,
            len(self.sets) / len(sets),
        )


class Minibatch(ResponsePlan):
    """Some of a plan's sets, weighted to stand for all. It serves the likelihood only."""

    weight: Any

    def log_density(self, prior: Prior, residual: Array) -> Array:
        return jnp.asarray(self.weight, residual.dtype) * super().log_density(prior, residual)

    def information(self, prior_at: Callable[[Array], Prior], theta: Array) -> Array:
        return self.weight * super().information(prior_at, theta)

    def gram(self, prior: Prior, columns: Array) -> Array:
        return self.weight * super().gram(prior, columns)

    def condition(self, *_: Any, **__: Any) -> Any:
        raise TypeError("A minibatch only estimates the likelihood. Use the whole plan here.")

    factor = condition
