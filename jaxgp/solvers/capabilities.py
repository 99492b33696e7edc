"""What some plans can do beyond the contract.

A plan inherits the capabilities that it has. Callers ask `plan.offers(Capability)`, or
`plan.require(Capability, purpose)`, whose error says which solvers would serve.
"""

import abc
from collections.abc import Callable
from typing import ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxgp.kernels import Kernel
from jaxgp.solvers.contract import Density, Divisible, Plan, Prior
from jaxgp.solvers.factor import Factor

_UNDIVIDED = "a whole plan with no mesh, of a solver that offers it"


class PriorDraws(Plan):
    """Simulating the latent function at the sites."""

    offered_by: ClassVar[str] = _UNDIVIDED

    @abc.abstractmethod
    def draws(self, key: Array, kernel: Kernel, X: Array, count: int) -> Array:
        """(count, n) draws of the latent function from the prior."""


class SquareRoot(PriorDraws):
    """An (n, n) root L of the latent covariance, K = L Lᵀ."""

    offered_by: ClassVar[str] = (
        "a whole plan with no mesh, from jg.Exact(), jg.Vecchia() or jg.MRA()"
    )

    @abc.abstractmethod
    def colour(self, kernel: Kernel, X: Array, white: Array) -> Array:
        """L times (n, c) values."""

    def draws(self, key: Array, kernel: Kernel, X: Array, count: int) -> Array:
        return self.colour(kernel, X, jax.random.normal(key, (len(X), count), X.dtype)).T


class SparseFactor(SquareRoot):
    """A sparse triangular U with Σ⁻¹ = U Uᵀ."""

    offered_by: ClassVar[str] = "a whole plan with no mesh, from jg.Vecchia() or jg.MRA()"

    @abc.abstractmethod
    def factor(self, prior: Prior) -> Factor:
        """That of the prior's covariance, noise included."""

    def colour(self, kernel: Kernel, X: Array, white: Array) -> Array:
        return self.factor(Prior(kernel, X, jnp.zeros_like(X[:, 0]))).colour(white)


class Residuals(Plan):
    """Predicting each row from others."""

    offered_by: ClassVar[str] = _UNDIVIDED

    @abc.abstractmethod
    def whiten(self, prior: Prior, residual: Array) -> Array:
        """The (n,) errors of predicting each row from those before it, over their deviations."""

    def leave_one_out(self, prior: Prior, residual: Array) -> tuple[Array, Array]:
        """α = Σ⁻¹ residual and the diagonal of Σ⁻¹, which predict each row from all the others.

        Where noise only adds to the diagonal, ∂ log p / ∂ noise = (α² - diag Σ⁻¹) / 2.
        """
        # At its floor, the noise would have no derivative.
        floor = prior._replace(noise=0 * residual).floored(self.factor_size).noise
        by_noise, by_residual = jax.grad(
            lambda noise, residual: self.log_density(prior._replace(noise=noise), residual), (0, 1)
        )(jnp.maximum(prior.noise, 4 * floor), residual)
        return -by_residual, by_residual**2 - 2 * by_noise


class FisherInformation(Density):
    """The expected curvature of the log density."""

    offered_by: ClassVar[str] = "jg.Exact(), jg.Vecchia() or jg.MRA()"

    @abc.abstractmethod
    def information(self, prior_at: Callable[[Array], Prior], theta: Array) -> Array:
        """The (p, p) matrix tr(Σ⁻¹ Σᵢ Σ⁻¹ Σⱼ) / 2, where subscripts are derivatives in theta."""


class PseudoData(Plan):
    """Standing in for a likelihood that is not Gaussian."""

    offered_by: ClassVar[str] = _UNDIVIDED

    @abc.abstractmethod
    def for_pseudo_data(self) -> "Smoothing":
        """The plan to use with pseudo-data, whose noise is large and changes at every step."""


class Smoothing(PseudoData):
    """The posterior mean at the sites, for noise that changes from one call to the next."""

    def for_pseudo_data(self) -> Self:
        return self

    @property
    def noise_is_additive(self) -> bool:
        """Whether Σ is a covariance that does not depend on the noise, plus the noise."""
        return True

    def prepared(self, prior: Prior) -> Self:
        """The plan for priors that differ from this one only in noise, with the rest done once."""
        return self

    def factorised(self, prior: Prior) -> Self:
        """The plan for this very prior, with any factor that its methods share found once."""
        return self

    def smooth(self, prior: Prior, residual: Array, guess: Array) -> Array:
        """The (n,) posterior means at the sites. An iterative solver only improves the guess."""
        return residual + prior.noise * jax.grad(self.log_density, 1)(prior, residual)

    def left_out_variances(self, prior: Prior, present: ArrayLike) -> Array:
        """The (n,) variances of the function at each real row, given all the other rows.

        They come from the slope of the plan's own log-determinant, and so agree with its density.
        """
        slopes = jax.grad(
            lambda noise: self.log_density(prior._replace(noise=noise), jnp.zeros_like(noise))
        )(prior.noise)
        usable = present & (slopes != 0)  # a noise at its floor has no slope
        return jnp.where(usable, -0.5 / jnp.where(usable, slopes, 1.0) - prior.noise, jnp.inf)


class Subsample(FisherInformation):
    """An estimate of a plan's density from some of its terms, which reads only some rows."""

    @abc.abstractmethod
    def on_used_rows(self, function: Callable[[Array], Array], X: Array) -> Array:
        """A function of each row, left at zero on the rows that are not read."""


class Distributed(Plan):
    """A plan that places its own arrays on the devices of a mesh."""


class SumOverSets(SparseFactor):
    """A log density that is a sum of independent terms, one for each conditioning set."""

    offered_by: ClassVar[str] = Divisible.offered_by

    def sets_alone(self) -> "SumOverSets":
        """The plan whose density the samples below estimate: itself, less any global basis."""
        return self

    @abc.abstractmethod
    def minibatch(self, key: Array, size: int) -> Subsample:
        """`size` random conditioning sets, whose log-likelihood is unbiased.

        It is jittable, and its kernel and factor work does not grow with n.
        """

    @abc.abstractmethod
    def sets_for(self, rows: int) -> int:
        """How many sets hold the terms of so many rows."""

    @abc.abstractmethod
    def thinned(self, stride: int) -> Subsample:
        """Every so many of the sets, which are spread evenly. It is jittable."""

    @abc.abstractmethod
    def blanked(self, stride: int) -> tuple[Self, float]:
        """A plan of this shape, so compiled already, with one set in so many; and their weight."""


class AbsentRows(Plan):
    """Ignoring rows added after the real ones. `Padded` is the way to use it."""

    @abc.abstractmethod
    def round_size(self, lasting: bool = False) -> int | None:
        """The number of rows to pad to, or None if padding would cost more than compiling.

        `lasting` says that many more sizes will follow, as when rows are being added.
        """

    @abc.abstractmethod
    def extended(self, size: int) -> Self:
        """The plan for so many rows, for densities, smoothing, and new points."""


class Appending(Plan):
    """Taking a few more rows, far sooner than they could all be planned again."""

    @abc.abstractmethod
    def appended(self, count: int) -> Plan | None:
        """A plan to condition with, and only that; or None if a new one is quick or due."""


class Dynamics(NamedTuple):
    """f[t] = evolution @ f[t - 1] + w[t], with w[t] ~ GP(0, innovation)."""

    columns: Array  # (n, e) of the evolution's entries in each row
    values: Array  # (n, e)
    innovation: Kernel


class Filtering(Plan):
    """Following a field at the sites through time, in the plan's own form of covariance."""

    offered_by: ClassVar[str] = "a plan from jg.MRA()"

    @abc.abstractmethod
    def filter(
        self, prior: Prior, mean: Array, dynamics: Dynamics, observations: Array
    ) -> tuple[Array, Array, Array]:
        """The (times, n) means and variances, and the log density of all the observations.

        The field starts with this (n,) mean. Observations are (times, n), with NaN for none.
        """
