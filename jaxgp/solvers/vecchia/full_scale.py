"""Full-scale Vecchia: a global basis under the local sets (Gyger, Furrer and Sigrist 2025).

With the (n, k) basis Φ, the sets approximate only the rest of the covariance, noise included:

    Σ = ΦΦᵀ + V        V⁻¹ = Bᵀ D⁻¹ B ≈ (K - ΦΦᵀ + noise)⁻¹

Whitening by D^(-1/2) B takes the data to e and the basis to E, and `linalg.woodbury` does the rest.
"""

import dataclasses
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh

from jaxgp.kernels import Kernel
from jaxgp.linalg import deflated, woodbury
from jaxgp.linalg.many_weights import ITERATED
from jaxgp.linalg.normal import normal_log_density
from jaxgp.linalg.rows import Rows
from jaxgp.linalg.semidefinite import matmul
from jaxgp.linalg.sets import System
from jaxgp.linalg.triangular import set_rows
from jaxgp.runtime.buckets import bucket
from jaxgp.solvers.capabilities import (
    AbsentRows,
    PriorDraws,
    PseudoData,
    Residuals,
    Smoothing,
    Subsample,
    SumOverSets,
)
from jaxgp.solvers.contract import Divisible, Plan, Prior, Profile
from jaxgp.solvers.factor import Factor
from jaxgp.solvers.vecchia.basis import Basis, BasisPosterior
from jaxgp.solvers.vecchia.basis_plan import BasisPlan, NoInducingPoints
from jaxgp.solvers.vecchia.finite_rank import FiniteTerm
from jaxgp.solvers.vecchia.latent import on_sets_of
from jaxgp.solvers.vecchia.latent_basis import latent_with_basis
from jaxgp.solvers.vecchia.plan import system_of
from jaxgp.solvers.vecchia.prediction import SparseConditioned
from jaxgp.solvers.vecchia.response import ResponsePlan

_COLUMNS_AT_ONCE = 64  # of n rows each, where a sparse basis must be made dense
_MOST_DENSE = 128  # columns; with more, a set's few nonzero entries are the cheaper form
_MOST_FACTORED = 4096  # columns; inverting their precision then takes seconds
_PADDING = 2**10  # rows; an absent row still pays for its basis, so the steps must be fine


class _Split(NamedTuple):
    """A prior as a basis and the rest, by node."""

    prior: Prior  # without the terms of finite rank
    system: System  # its covariance, with some data and then the dense part of Φ for values
    basis: Basis
    rows: Rows  # Φ


def response_with_basis(
    local: ResponsePlan, inducing: Array, terms: tuple[FiniteTerm, ...]
) -> Plan:
    """The plan with these inducing rows and terms, if there are any."""
    if len(inducing):
        return FullScalePlan(local.sites, local, inducing, terms)
    return FiniteRankPlan(local.sites, local, inducing, terms) if terms else local


def _algebra(rows: Rows) -> woodbury.Algebra:
    return ITERATED if rows.count > _MOST_FACTORED else woodbury.FACTORED


class FullScalePlan(BasisPlan, PriorDraws, Residuals, PseudoData, AbsentRows):
    """The sets condition on noisy values, so there is nothing to solve but the basis's weights."""

    local: ResponsePlan

    def log_density(self, prior: Prior, residual: Array) -> Array:
        deviations, whitened = self._whiten(self._split(prior, residual[:, None]))
        return self._normaliser(deviations) + _algebra(whitened).log_density(whitened)

    def log_densities(self, prior: Prior, columns: Array) -> Array:
        deviations, whitened = self._whiten(self._split(prior, columns))
        densities = _algebra(whitened).log_densities(whitened, columns.shape[1])
        return self._normaliser(deviations) + densities

    def gram(self, prior: Prior, columns: Array) -> Array:
        _, whitened = self._whiten(self._split(prior, columns))
        return _algebra(whitened).gram(whitened, columns.shape[1])

    def profile(self, prior: Prior, columns: Array) -> Profile:
        # Whitening the basis is most of the work, so it is done once for both steps.
        (deviations, whitened), count = self._whiten(self._split(prior, columns)), columns.shape[1]
        algebra, (data, basis) = _algebra(whitened), jnp.split(whitened.dense, [count], axis=1)

        def log_density(contrast: Array) -> Array:
            combined = whitened.with_dense(matmul(data, contrast[:, None]), basis)
            return self._normaliser(deviations) + algebra.log_density(combined)

        return Profile.of(algebra.gram(jax.lax.stop_gradient(whitened), count), log_density)

    def condition(self, prior: Prior, columns: Array) -> SparseConditioned:
        split, layout = self._split(prior, columns), self.local.layout
        weights = _algebra(split.rows).posterior(self._whiten(split)[1], columns.shape[1])
        rest = columns[layout.rows] - split.rows.times(weights.mean)
        basis = BasisPosterior(split.basis, split.rows, weights)
        return SparseConditioned(split.prior, rest, layout.order, self.local.reach, basis=basis)

    def whiten(self, prior: Prior, residual: Array) -> Array:
        whitened, layout = self._whiten(self._split(prior, residual[:, None]))[1], self.local.layout
        if whitened.count > _MOST_FACTORED:  # each row would need an iteration of its own
            return self.local.whiten(prior, residual)
        if self.local.targets == 1:  # blocks are in order already
            whitened = jax.tree.map(lambda part: part[layout.order], whitened)
        errors = woodbury.innovations(whitened)[: len(residual)]
        return set_rows(jnp.zeros_like(residual), layout.rows[layout.order], errors)

    def leave_one_out(self, prior: Prior, residual: Array) -> tuple[Array, Array]:
        split = self._split(prior, residual[:, None])
        if split.rows.count > _MOST_FACTORED:
            return super().leave_one_out(prior, residual)
        factor = self._factor(split.system)
        weights = woodbury.FACTORED.posterior(self._whiten(split)[1], 1)

        def solved(columns: Array) -> Array:
            return factor.precision_times(self._in_rows(split.rows.times(columns)))

        # Σ⁻¹ = V⁻¹ - (V⁻¹ΦC)(V⁻¹ΦC)ᵀ, where C Cᵀ = A⁻¹.
        root = weights.colour(jnp.eye(split.rows.width, dtype=residual.dtype))
        diagonal, _ = jax.lax.scan(
            lambda left, columns: (left - jnp.sum(solved(columns.T) ** 2, axis=1), None),
            factor.precision_diagonal,
            Rows.of(root.T).in_chunks(min(len(root), _COLUMNS_AT_ONCE)).dense,
        )
        return factor.precision_times(residual) - solved(weights.mean)[:, 0], diagonal

    def draws(self, key: Array, kernel: Kernel, X: Array, count: int) -> Array:
        split = self._split(Prior(kernel, X, jnp.zeros_like(X[:, 0])), X[:, :0])
        white = jax.random.normal(key, (len(X) + split.rows.width, count), X.dtype)
        shared = self._in_rows(split.rows.times(white[len(X) :]))
        return (shared + self._factor(split.system).colour(white[: len(X)])).T

    def for_pseudo_data(self) -> Smoothing:
        return latent_with_basis(on_sets_of(self.local), self.inducing, self.terms)

    def round_size(self, lasting: bool = False) -> int | None:
        return self.local.round_size(lasting) and bucket(self.sites.shape[0], _PADDING)

    def extended(self, size: int) -> Self:
        local = self.local.extended(size)
        return dataclasses.replace(self, sites=local.sites, local=local)

    @property
    def _most_dense(self) -> int:
        return _MOST_DENSE

    def _split(self, prior: Prior, columns: Array) -> _Split:
        basis = self._basis(prior)
        _, X, noise = self.local.in_nodes(prior).floored(self.factor_size)
        finite, rows = basis.finite, basis.at(X)
        values = jnp.hstack([columns[self.local.layout.rows], rows.dense])
        system = system_of(Prior(finite.rest, X, noise), values, self.factor_size)
        return _Split(Prior(finite.rest_anywhere, X, noise), system, basis, rows)

    def _whiten(self, split: _Split) -> tuple[Array, Rows]:
        """Each target's √d, and its row of [e E]."""
        rank, local = len(self.inducing), self.local
        deviations, dense = deflated.whiten(split.system, rank, local.sets, local.targets)
        if not split.rows.count:
            return deviations, Rows.of(dense)
        sets = local.target_sets()
        weights, own = deflated.regress(split.system, rank, sets)
        contrasts = jnp.column_stack([-weights, jnp.ones_like(own)]) / own[:, None]
        return deviations, split.rows.mixed(jnp.where(sets[:, -1:] < 0, -1, sets), contrasts, dense)

    def _normaliser(self, deviations: Array) -> Array:
        present = self.local.sets[:, -self.local.targets :].ravel() >= 0
        return jnp.sum(normal_log_density(deviations, jnp.zeros_like(deviations)), where=present)

    def _factor(self, system: System) -> Factor:
        """That of V."""
        regression = deflated.regress(system, len(self.inducing), self.local.own_sets())
        return Factor(self.local.layout.rows, self.local.graph(), *regression)

    def _in_rows(self, by_node: Array) -> Array:
        return jnp.zeros_like(by_node).at[self.local.layout.rows].set(by_node)


class FiniteRankPlan(FullScalePlan, NoInducingPoints, SumOverSets, Divisible):
    """With no inducing points, so that its sets can also be sampled and shared out."""

    def sets_alone(self) -> SumOverSets:
        return self.local

    def divided(self, mesh: Mesh) -> Plan:
        return self.local.divided(mesh)

    def sets_for(self, rows: int) -> int:
        return self.local.sets_for(rows)

    def minibatch(self, key: Array, size: int) -> Subsample:
        return self.local.minibatch(key, size)

    def thinned(self, stride: int) -> Subsample:
        return self.local.thinned(stride)

    def blanked(self, stride: int) -> tuple[Self, float]:
        local, weight = self.local.blanked(stride)
        return dataclasses.replace(self, local=local), weight
