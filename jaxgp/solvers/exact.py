"""The exact solver: one dense Cholesky factorisation."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgp.aliases import AnyArray
from jaxgp.gaussian import Gaussian
from jaxgp.kernels import Kernel
from jaxgp.kernels.base import Embedded, as_point, embed
from jaxgp.linalg import dense
from jaxgp.linalg.chunks import map_rows
from jaxgp.linalg.lapack import cholesky, cholesky_solve, solve_lower
from jaxgp.linalg.normal import normal_log_density
from jaxgp.linalg.semidefinite import matmul
from jaxgp.linalg.stored import stored_jit
from jaxgp.linalg.varying import varying_like
from jaxgp.means import Mean
from jaxgp.runtime.buckets import bucket
from jaxgp.solvers.capabilities import (
    AbsentRows,
    FisherInformation,
    Residuals,
    Smoothing,
    SquareRoot,
)
from jaxgp.solvers.contract import Conditioned, Plan, Prior, Solver, cross_products, noise_floor
from jaxgp.solvers.sites import Sites
from jaxgp.solvers.target import Target

_MATRICES_FOR_A_GRADIENT = 6  # of shape (n, n), for the estimate of memory in an error
_ENTRIES_PER_CHUNK = 2**22  # covariances with new points; it bounds the working memory
_PADDING = 128  # rows; the cost is cubic, so the steps must be fine
_TINY = 64  # rows; such fits try every start, and often come by the dozen
_LARGEST_PADDED = 1024  # rows; above, a few evaluations outweigh compiling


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

    scales: ClassVar[bool] = False
    is_exact: ClassVar[bool] = True

    max_points: int = eqx.field(default=20_000, static=True)

    def _plan(self, sites: Sites, X: AnyArray, kernel: Kernel | None) -> Plan:
        _check_size(len(X), self.max_points)
        return ExactPlan(sites.anywhere(), self.max_points)

    def __str__(self) -> str:
        return "Exact"


def _check_size(points: int, max_points: int) -> None:
    if points > max_points:
        gibibytes = _MATRICES_FOR_A_GRADIENT * 8 * points**2 / 2**30
        raise ValueError(
            f"Exact needs about {gibibytes:,.0f} GiB of memory for {points:,} points. "
            f"Use jg.Vecchia(), or raise max_points from {max_points:,}."
        )


class ExactPlan(SquareRoot, Residuals, Smoothing, FisherInformation, AbsentRows):
    """The exact solver needs no preparation."""

    max_points: int = eqx.field(static=True)
    present: Array | None = None  # in a padded plan, which rows are real
    matrix: Array | None = None  # in a prepared plan, the kernel's

    @property
    def factor_size(self) -> int:
        return bucket(self.sites.shape[0], _PADDING)  # so that padding leaves the floor as it is

    def log_density(self, prior: Prior, residual: Array) -> Array:
        return dense.log_density(self._covariance(prior), _real_rows(self.present, residual))

    def log_densities(self, prior: Prior, columns: Array) -> Array:
        data = self.condition(prior, columns)
        return normal_log_density(jnp.diag(data.factor)[:, None], data.whitened).sum(axis=0)

    def gram(self, prior: Prior, columns: Array) -> Array:
        return cross_products(self.condition(prior, columns).whitened)

    def whiten(self, prior: Prior, residual: Array) -> Array:
        return self.condition(prior, residual[:, None]).whitened[:, 0]

    def condition(self, prior: Prior, columns: Array) -> "ExactConditioned":
        factor = cholesky(self._covariance(prior))
        whitened = solve_lower(factor, _real_rows(self.present, columns))
        return ExactConditioned(prior, factor, whitened, self.present, self.max_points)

    def smooth(self, prior: Prior, residual: Array, guess: Array) -> Array:
        covariance = self._covariance(prior)
        factor = cholesky(jax.lax.stop_gradient(covariance))
        weights = jax.lax.custom_linear_solve(
            functools.partial(matmul, covariance),
            _real_rows(self.present, residual),
            lambda _, right: cholesky_solve(factor, right),
            symmetric=True,
        )
        return matmul(self._matrix(prior), weights)

    def colour(self, kernel: Kernel, X: Array, white: Array) -> Array:
        prior = Prior(kernel, X, jnp.zeros_like(X[:, 0]))
        return matmul(cholesky(self._covariance(prior)), white)

    def prepared(self, prior: Prior) -> "ExactPlan":
        return dataclasses.replace(self, matrix=self._matrix(prior))

    def round_size(self, lasting: bool = False) -> int | None:
        if self.sites.shape[0] <= _TINY:
            return _TINY
        return self.factor_size if lasting or self.factor_size <= _LARGEST_PADDED else None

    def extended(self, size: int) -> "ExactPlan":
        rows, inputs = self.sites.shape
        present = jax.device_put(np.arange(size) < rows)
        return ExactPlan(Sites((size, inputs)), self.max_points, present)

    def draws(self, key: Array, kernel: Kernel, X: Array, count: int) -> Array:
        return Gaussian.derived(jnp.zeros_like(X[:, 0]), kernel.matrix(X)).sample(key, count)

    def information(self, prior_at: Callable[[Array], Prior], theta: Array) -> Array:
        covariance, derivative = jax.linearize(
            lambda theta: self._covariance(prior_at(theta)), theta
        )
        whiten = functools.partial(solve_lower, cholesky(covariance))
        changes = jax.lax.map(
            lambda e: whiten(whiten(derivative(e)).T).ravel(),
            varying_like(jnp.eye(len(theta), dtype=theta.dtype), theta),
        )
        return cross_products(changes.T) / 2

    def _matrix(self, prior: Prior) -> Array:
        return prior.kernel.matrix(prior.X) if self.matrix is None else self.matrix

    def _covariance(self, prior: Prior) -> Array:
        on_diagonal = jnp.eye(len(prior.X), dtype=bool)
        diagonal, matrix = prior.variances(self.factor_size), self._matrix(prior)
        if self.present is not None:
            # An added row is an independent zero, whose density at this variance is 1.
            diagonal = jnp.where(self.present, diagonal, 1 / (2 * math.pi))
            matrix = jnp.where(self.present[:, None] & self.present[None], matrix, 0.0)
        return jnp.where(on_diagonal, diagonal[:, None], matrix)


def _real_rows(present: Array | None, rows: Array) -> Array:
    return (
        rows if present is None else jnp.where(present.reshape(-1, *[1] * (rows.ndim - 1)), rows, 0)
    )


class ExactConditioned(Conditioned):
    """The Cholesky factor L of the data's covariance, and L⁻¹ times the data."""

    prior: Prior
    factor: Array
    whitened: Array
    present: Array | None
    max_points: int = eqx.field(static=True)

    @stored_jit
    def marginals(self, X_new: Array, target: Target) -> tuple[Array, Array]:
        kernel, X, X_new = target.joint(self.prior.kernel, self.prior.X, X_new)
        kernel, features = embed(kernel, jnp.concatenate([X, X_new]))
        old, new = features[: len(X)], features[len(X) :]

        def at(x: Array) -> tuple[Array, Array]:
            loadings = self.loadings(jax.vmap(kernel, (None, 1))(x, old.T))
            return matmul(loadings, self.whitened), kernel(x, x) - jnp.sum(loadings**2)

        return map_rows(at, new, 1 << (_ENTRIES_PER_CHUNK // len(X)).bit_length())

    def draws(self, key: Array, X_new: Array, count: int) -> Array:
        _check_size(len(X_new), self.max_points)
        return self._draws(key, X_new, count)

    @stored_jit
    def _draws(self, key: Array, X_new: Array, count: int) -> Array:
        mean, kernel = self.as_functions()
        return Gaussian.derived(mean.vector(X_new), kernel.matrix(X_new)).sample(key, count)

    @stored_jit
    def combinations(self, X_new: Array, matrix: Array) -> tuple[Array, Array]:
        kernel, X = self.prior.kernel, self.prior.X

        def weighted(points: Array) -> Array:
            """k(points, X_new) matrixᵀ, without the whole of k at once."""
            chunk = _ENTRIES_PER_CHUNK // len(X_new)
            return map_rows(
                lambda x: matmul(matrix, kernel.matrix(x[None], X_new)[0]), points, chunk
            )

        covariance = matmul(matrix, weighted(X_new)) - cross_products(self.loadings(weighted(X)))
        return self.marginals(X_new, Target())[0], covariance

    def as_functions(self) -> tuple[Mean, Kernel]:
        return PosteriorMean(self), PosteriorKernel(self)

    def weights(self) -> Array:
        """Σ⁻¹ times the first column."""
        return solve_lower(self.factor, self.whitened[:, 0], transposed=True)

    def loadings(self, cross: Array) -> Array:
        """L⁻¹ k(X, x), from k(X, x)."""
        cross = _real_rows(self.present, cross.astype(self.factor.dtype))
        return solve_lower(self.factor, cross)


class PosteriorMean(Mean):
    """m(x) = k(x, X) Σ⁻¹ residual."""

    data: ExactConditioned

    def __call__(self, x: Array) -> Array:
        kernel, X = self.data.prior.kernel, self.data.prior.X
        return jnp.sum(jax.vmap(kernel, (None, 0))(as_point(x), X) * self.data.weights())


class PosteriorKernel(Embedded):
    """k(x₁, x₂) - k(x₁, X) Σ⁻¹ k(X, x₂)."""

    data: ExactConditioned

    def embedding(self, X: Array) -> tuple[Kernel, Array]:
        kernel, sites = self.data.prior.kernel, self.data.prior.X
        simpler, features = embed(kernel, X)
        loadings = self.data.loadings(kernel.matrix(sites, X)).T
        return _LessExplained(simpler, features.shape[1]), jnp.hstack([features, loadings])

    def known_fields(self) -> tuple[str, ...]:
        return ("data",)

    def __str__(self) -> str:
        return f"Posterior({self.data.prior.kernel})"


class _LessExplained(Kernel):
    """Its points are a kernel's features, then their loadings on the data."""

    kernel: Kernel
    width: int = eqx.field(static=True)

    def __call__(self, x1: Array, x2: Array) -> Array:
        k = self.width
        return self.kernel(x1[:k], x2[:k]) - matmul(x1[k:], x2[k:])

    def self_covariances(self, X: Array) -> Array:
        # The subtraction rounds at the scale of the prior, however little is left.
        prior = self.kernel.self_covariances(X[:, : self.width])
        left = prior - jnp.sum(X[:, self.width :] ** 2, axis=1)
        return jnp.maximum(left, 0.0) + noise_floor(prior, X.shape[1])

    def geometry(self, X: Array) -> Array | None:
        return self.kernel.geometry(X[:, : self.width])
