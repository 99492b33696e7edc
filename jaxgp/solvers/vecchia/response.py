"""Response Vecchia, which approximates the distribution of the noisy observations."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from jaxgp.geometry import build_tree, nearest
from jaxgp.linalg import conditionals
from jaxgp.linalg.sets import System
from jaxgp.parameters import is_traced
from jaxgp.solvers.base import Conditioned, Plan, Prior, cross_products, noise_floor


class ResponsePlan(Plan):
    """An ordering and its conditioning sets."""

    order: Array  # (n,) the row at each position
    sets: Array  # (n, m + 1) rows, the target last, in no particular order
    prediction_neighbors: int = eqx.field(static=True)

    @property
    def neighbors(self) -> NDArray:
        """(n, m): for each position, the earlier positions it conditions on, padded with -1."""
        positions = np.append(np.argsort(np.asarray(self.order)), -1)[np.asarray(self.sets)]
        return positions[np.argsort(positions[:, -1]), :-1]

    @property
    def factor_size(self) -> int:
        return max(self.sets.shape[1], self.prediction_neighbors + 1)

    def log_density(self, prior: Prior, residual: Array) -> Array:
        return conditionals.log_density(self._system(prior, residual[:, None]), self.sets)

    def gram(self, prior: Prior, columns: Array) -> Array:
        return cross_products(conditionals.whiten(self._system(prior, columns), self.sets)[1])

    def condition(self, prior: Prior, residual: Array) -> Conditioned:
        return LocalKriging(self._system(prior, residual[:, None]), self.prediction_neighbors)

    def _system(self, prior: Prior, columns: Array) -> System:
        return System(prior.kernel, prior.X, self.diagonal(prior), columns)


class LocalKriging(Conditioned):
    """Each new point conditions on its nearest observations, in the kernel's geometry."""

    observed: System
    neighbors: int = eqx.field(static=True)

    def marginals(self, X_new: Any) -> tuple[Array, Array]:
        return self._krige(X_new, self._nearest(self._geometry(X_new)))

    @eqx.filter_jit
    def _geometry(self, X_new: Array) -> Array:
        kernel: Any = self.observed.covariance
        return jax.lax.stop_gradient(
            kernel.geometry(jnp.concatenate([self.observed.points, X_new]))
        )

    def _nearest(self, coordinates: Array) -> Any:
        rows, count = len(self.observed.points), self.neighbors

        def search(points: Any) -> NDArray:
            points = np.asarray(points)
            return nearest(build_tree(points[:rows]), points[rows:], count)

        if not is_traced(coordinates):
            return search(coordinates)
        found = jax.ShapeDtypeStruct((len(coordinates) - rows, count), np.int32)
        return jax.pure_callback(search, found, coordinates, vmap_method="sequential")

    @eqx.filter_jit
    def _krige(self, X_new: Array, neighbors: Array) -> tuple[Array, Array]:
        kernel: Any = self.observed.covariance
        _, X, diagonal, values = self.observed
        variances = kernel.diagonal(X_new)
        # This keeps the last pivot positive at a noise-free site, and is taken off again.
        margin = noise_floor(variances + jnp.mean(diagonal), self.neighbors + 1)
        system = System(
            kernel,
            jnp.concatenate([X, X_new]),
            jnp.concatenate([diagonal, variances + margin]),
            jnp.pad(values, ((0, len(X_new)), (0, 0))),
        )
        targets = len(X) + jnp.arange(len(X_new), dtype=np.int32)
        deviations, whitened = conditionals.whiten(system, jnp.column_stack([neighbors, targets]))
        # The targets' values were zero, so their residuals are minus their means.
        return -deviations * whitened[:, 0], deviations**2 - margin
