"""The Laplace approximation, on top of any plan (Zilber and Katzfuss 2021).

Let u and -G be the first and second derivatives of log p(y | f), by row. Near f, the likelihood
acts as Gaussian *pseudo-data* t = f + u / G with noise 1 / G. Smoothing those is Newton's step,

    (K⁻¹ + G) (f_next - m) = G (t - m),

and at the mode f̂ their density gives the evidence:

    log p(y) ≈ log N(t; m, K + 1 / G) + Σ [log p(y | f̂) - log N(t; f̂, 1 / G)]
"""

from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgp.inference.contract import Evidence, GaussianForm, Inference, Observations
from jaxgp.kernels import Kernel
from jaxgp.likelihoods import Likelihood
from jaxgp.linalg.iterative import solve_near_identity
from jaxgp.linalg.normal import normal_log_density
from jaxgp.linalg.varying import varying_like
from jaxgp.model import GP
from jaxgp.solvers import Density, Prior
from jaxgp.solvers.capabilities import PseudoData, Smoothing
from jaxgp.solvers.contract import noise_floor

MOST_STEPS = 200  # Newton's method needs about ten; the rest serve heavy tails and far starts

_MOST_HALVINGS = 50  # by then, a step is lost in rounding
_SUFFICIENT_RISE = 0.1  # of what the quadratic model promises: Armijo's condition
_DAMPING_DECAY = 0.3  # after each full step, so that the last steps are Newton's own
_ROUNDING = 100  # in units in the last place of the log posterior; no smaller fall can be seen
# Tolerances on the last step, as powers of the rounding unit. Newton's own step squares the error
# that is left, so it may stop sooner than an iteration that converges linearly.
_QUADRATIC_POWER, _LINEAR_POWER = 1 / 3, 0.45


class Laplace(NamedTuple):
    """What `laplace` returns.

    Attributes:
        log_likelihood: The approximate log p(y), or NaN if the mode was not found.
        mode: The (n,) most probable latent values, mean included; or else the last iterate.
        converged: Whether Newton's iteration found the mode.
        steps: How many steps it took.
    """

    log_likelihood: Array
    mode: Array
    converged: Array
    steps: Array


class LaplaceInference(Inference):
    """A Gaussian at the posterior mode. Its state is that mode."""

    failure: ClassVar[str] = (
        "Newton's iteration did not find the mode of the latent values. See jg.laplace for its "
        "last iterate; with a very smooth kernel, try conditioning='sgv'"
    )

    def adapted(self, plan: Density) -> Smoothing:
        return plan.require(PseudoData, "The Laplace approximation").for_pseudo_data()

    def cold_start(self, gp: GP, rows: int) -> Array:
        return jax.device_put(np.full(rows, np.nan))

    def evidence(
        self, gp: GP, plan: Density, data: Observations, start: Array | None = None
    ) -> Evidence:
        result = self.approximate(gp, plan, data, start)
        return Evidence(result.log_likelihood, result.mode)

    def gaussian_form(self, gp: GP, plan: Density, data: Observations) -> GaussianForm:
        search = ModeSearch.of(gp, self.adapted(plan), data)
        result = search.approximate()
        mode = result.mode * jnp.where(result.converged, 1, jnp.nan)
        return GaussianForm(*search.pseudo_data(mode), result.converged)

    def approximate(
        self,
        gp: GP,
        plan: Density,
        data: Observations,
        guess: Array | None = None,
        max_steps: int = MOST_STEPS,
    ) -> Laplace:
        """The mode, the evidence and the status. NaN in the guess stands for none."""
        return ModeSearch.of(gp, self.adapted(plan), data).approximate(guess, max_steps)

    def __str__(self) -> str:
        return "Laplace"


class _Newton(NamedTuple):
    f: Array
    damping: Array  # the least curvature allowed, as a share of the information
    size: Array  # of the last full step, in posterior standard deviations
    steps: Array


class ModeSearch(NamedTuple):
    """f ~ N(centre, kernel(X, X)), observed as y through a likelihood."""

    plan: Smoothing
    kernel: Kernel
    likelihood: Likelihood
    data: Observations
    centre: Array
    variance: Array  # the kernel's, on average
    most_precision: Array  # (n,) beyond it, solvers raise the pseudo-data's noise to their floor

    @classmethod
    def of(cls, gp: GP, plan: Smoothing, data: Observations) -> "ModeSearch":
        """The problem, with whatever does not depend on the pseudo-data done once."""
        variances, centre = gp.kernel.diagonal(data.X), data.offset + gp.mean.vector(data.X)
        variance = data.total(variances) / data.total(jnp.ones_like(variances))
        most_precision = 1 / noise_floor(variances, plan.factor_size)
        search = cls(plan, gp.kernel, gp.likelihood, data, centre, variance, most_precision)
        typical, _ = search.pseudo_data(search.first_guess())
        return search._replace(plan=plan.prepared(typical))

    def approximate(self, guess: Array | None = None, max_steps: int = MOST_STEPS) -> Laplace:
        """Find the mode and the evidence. Derivatives pass through the mode, not the iteration."""
        start = self.first_guess()
        if guess is not None:
            start = jnp.where(jnp.isnan(guess), start, guess)
        mode, (converged, steps) = jax.lax.custom_root(
            lambda f: f - self._smoothed(f, self._precision(f, "concavity")),
            jax.lax.stop_gradient(jnp.where(self.data.present, start, 0.0)),
            lambda _, f: self._newton(f, max_steps),
            # Where the step is Newton's own, it does not depend on its starting point at the mode.
            (lambda _, right: right) if self.is_newton else solve_near_identity,
            has_aux=True,
        )
        prior, pseudo_data = self.pseudo_data(mode)
        deviations = jnp.sqrt(prior.noise)
        stand_in = normal_log_density(deviations, self._slope(mode) * deviations)
        value = self.plan.log_density(prior, pseudo_data) + self.data.total(
            self._rows(mode) - stand_in
        )
        return Laplace(
            value * jnp.where(converged, 1, jnp.nan), mode, converged > 0, steps.astype(int)
        )

    def first_guess(self) -> Array:
        """Where to start when no nearby mode is known."""
        if self.data.rough is not None:
            return self.data.rough
        rough = self.likelihood.rough_latent(self.data.y)
        return self.centre if rough is None else jnp.asarray(rough, self.data.X.dtype)

    def pseudo_data(self, mode: Array) -> tuple[Prior, Array]:
        """The zero-mean Gaussian problem that stands in for this one near the mode."""
        return self._pseudo(mode, self._precision(mode, "information"))

    @property
    def least_precision(self) -> Array:
        """Below it, the pseudo-data would be so large that rounding swamped the evidence."""
        return jnp.finfo(self.variance.dtype).eps ** 0.5 / self.variance

    @property
    def is_newton(self) -> bool:
        """Whether no precision is negative, and smoothing is that of one fixed prior."""
        return self.plan.noise_is_additive and self.likelihood.log_concave

    def _rows(self, f: Array) -> Array:
        return self.likelihood.each_row("log_density", self.data.y, f)

    def _slope(self, f: Array) -> Array:
        return self.likelihood.each_row("slope", self.data.y, f)

    def _precision(self, f: Array, kind: str) -> Array:
        return jnp.maximum(self.likelihood.each_row(kind, self.data.y, f), self.least_precision)

    def _pseudo(self, f: Array, precision: Array) -> tuple[Prior, Array]:
        residual = f - self.centre + self._slope(f) / precision
        return Prior(self.kernel, self.data.X, 1 / precision), residual

    def _smoothed(self, f: Array, precision: Array) -> Array:
        smoothed = self.plan.smooth(*self._pseudo(f, precision), f - self.centre)
        return jnp.where(self.data.present, self.centre + smoothed, 0.0)

    def _newton(self, start: Array, max_steps: int) -> tuple[Array, tuple[Array, Array]]:
        power = _QUADRATIC_POWER if self.is_newton else _LINEAR_POWER
        tolerance = float(jnp.finfo(start.dtype).eps) ** power

        def step(state: _Newton) -> _Newton:
            f, damping = state.f, state.damping
            # Where the log density is not concave, its information steadies the early steps.
            information = self._precision(f, "information")
            precision = jnp.maximum(self._precision(f, "concavity"), damping * information)
            change = self._smoothed(f, precision) - f
            length = self._step_length(f, change, precision)
            size = jnp.sqrt(jnp.max(change**2 * (information + 1 / self.variance)))
            damping *= jnp.where(length == 1, _DAMPING_DECAY, 1)
            return _Newton(f + length * change, damping, size, state.steps + 1)

        one = jnp.ones((), start.dtype)
        last = jax.lax.while_loop(
            lambda state: (state.size > tolerance) & (state.steps < max_steps),
            step,
            varying_like(_Newton(start, one, one * jnp.inf, 0 * one), start),
        )
        return last.f, ((last.size <= tolerance) * one, last.steps)

    def _step_length(self, f: Array, change: Array, precision: Array) -> Array:
        """Halve until the log posterior must rise, by a bound that needs no prior precision."""
        before, along = self._rows(f), self.data.total(self._slope(f) * change)
        bend = (1 - _SUFFICIENT_RISE) * self.data.total(precision * change**2)
        size = jnp.sum(jnp.abs(before) + precision * f**2 + 1)
        rounding = _ROUNDING * jnp.finfo(f.dtype).eps * size

        def too_long(length: Array) -> Array:
            rise = self.data.total(self._rows(f + length * change) - before) + length * (
                bend - along
            )
            return ~(rise >= -rounding) & (length > 0.5**_MOST_HALVINGS)

        whole = varying_like(jnp.ones((), f.dtype), f)
        return jax.lax.while_loop(too_long, lambda length: length / 2, whole)
