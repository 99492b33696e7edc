"""The exact solver: one dense Cholesky factorisation."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import solve_triangular

from jaxgp.kernels import Kernel
from jaxgp.linalg import dense
from jaxgp.solvers.base import Conditioned, Plan, Prior, Sites, Solver, cross_products

_MATRICES_FOR_A_GRADIENT = 6
_ENTRIES_PER_CHUNK = 2**22


class Exact(Solver):
    """log p(y) = log N(y; m, K + diag(noise)), in O(n³) time and O(n²) memory.

    Args:
        max_points: Larger data are refused, rather than left to exhaust the memory.

    Example:
        >>> import jaxgp as jg
        >>> X, y = [0.0, 1.0, 2.0], [0.3, -0.1, 0.4]
        >>> gp = jg.GP(jg.kernels.Matern())
        >>> round(float(jg.log_likelihood(gp, jg.Exact().plan(X), X, y)), 3)
        -2.879
    """

    max_points: int = eqx.field(default=20_000, static=True)

    def _plan(self, sites: Sites, X: Any, kernel: Kernel | None) -> Plan:
        if len(X) > self.max_points:
            gibibytes = _MATRICES_FOR_A_GRADIENT * 8 * len(X) ** 2 / 2**30
            raise ValueError(
                f"Exact needs about {gibibytes:,.0f} GiB of memory for {len(X):,} points. "
                f"Use jg.Vecchia(), or raise max_points from {self.max_points:,}."
            )
        return ExactPlan(sites)

    def __str__(self) -> str:
        return "Exact"


class ExactPlan(Plan):
    """The exact solver needs no preparation."""

    @property
    def factor_size(self) -> int:
        return self.sites.shape[0]

    def log_density(self, prior: Prior, residual: Array) -> Array:
        return dense.log_density(self._covariance(prior), residual)

    def gram(self, prior: Prior, columns: Array) -> Array:
        factor = jnp.linalg.cholesky(self._covariance(prior))
        return cross_products(solve_triangular(factor, columns, lower=True))

    def condition(self, prior: Prior, residual: Array) -> Conditioned:
        factor = jnp.linalg.cholesky(self._covariance(prior))
        return ExactConditioned(prior, factor, solve_triangular(factor, residual, lower=True))

    def _covariance(self, prior: Prior) -> Array:
        on_diagonal = jnp.eye(len(prior.X), dtype=bool)
        return jnp.where(on_diagonal, self.diagonal(prior)[:, None], prior.kernel.matrix(prior.X))


class ExactConditioned(Conditioned):
    """The Cholesky factor L of the data's covariance, and L⁻¹ residual."""

    prior: Prior
    factor: Array
    whitened: Array

    @eqx.filter_jit
    def marginals(self, X_new: Any) -> tuple[Array, Array]:
        kernel, X, _ = self.prior

        def at(x: Array) -> tuple[Array, Array]:
            loadings = solve_triangular(self.factor, kernel.matrix(x[None], X)[0], lower=True)
            return jnp.sum(loadings * self.whitened), jnp.sum(loadings**2)

        chunk = min(len(X_new), 1 << (_ENTRIES_PER_CHUNK // len(X)).bit_length())
        mean, explained = jax.lax.map(at, X_new, batch_size=chunk)
        return mean, kernel.diagonal(X_new) - explained
