"""Variational inference on inducing points, by natural gradients (Hensman et al. 2013, 2015).

Each latent function's whitened inducing values are N(w, (I + A)⁻¹). A row with loadings a then has
the marginal N(m, v) = N(trend + aᵀw, r + aᵀ(I + A)⁻¹a), and with J its mean log-likelihood,

    log p(y) ≥ Σ J - KL        A* = Σ τ a aᵀ        g = Σ a ∂J/∂m - w

A natural gradient of length ρ moves A by ρ (A* - A), and then w by ρ (I + A)⁻¹ g. The sums may be
of all the rows, or scaled up from a minibatch.
"""

import dataclasses
from typing import Any, ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxgp.inference.contract import Evidence, GaussianForm, Inference, Observations
from jaxgp.inference.several import one_by_one
from jaxgp.inference.variational import averages
from jaxgp.likelihoods import Likelihood
from jaxgp.likelihoods.several import Functions
from jaxgp.linalg.iterative import solve_near_identity
from jaxgp.linalg.lapack import inverse_factor
from jaxgp.linalg.normal import normal_log_density
from jaxgp.linalg.semidefinite import matmul
from jaxgp.linalg.stored import stored_jit
from jaxgp.linalg.varying import varying_like
from jaxgp.model import GP
from jaxgp.solvers import Density, Prior
from jaxgp.solvers.inducing import Basis, InducingPlan

_MOST_STEPS = 500  # about twenty are usual
_TOLERANCE_POWER, _ROUGH_TOLERANCE = 0.4, 1e-2  # on a whole step, in posterior deviations
_ROUNDING = 1000  # in units in the last place of the bound; no smaller fall can be seen
_CAUTIOUS = 0.5  # the length of a step whose outcome is not checked


class Belief(NamedTuple):
    """About the inducing values of L functions."""

    precision: Array  # (L, m, m) A
    mean: Array  # (L, m) w

    def whiteners(self) -> Array:
        """The (L, m, m) inverse factors of I + A."""
        identity = jnp.eye(self.mean.shape[1], dtype=self.mean.dtype)
        return jax.lax.map(lambda A: inverse_factor(identity + A), self.precision)

    def divergence(self, whiteners: Array) -> Array:
        """KL, from the prior."""
        log_pivots = jnp.log(jnp.diagonal(whiteners, axis1=1, axis2=2))
        squares = jnp.sum(whiteners**2) + jnp.sum(self.mean**2) - self.mean.size
        return squares / 2 - log_pivots.sum()


class Pull(NamedTuple):
    """What rows say of a belief."""

    value: Array  # Σ J
    precision: Array  # A*
    slope: Array  # Σ a ∂J/∂m


class Projected(NamedTuple):
    """A model on inducing points, and some rows."""

    gp: GP
    plan: InducingPlan
    data: Observations

    def pull(self, belief: Belief | None, whiteners: Any) -> tuple[Pull, Any]:
        """Also each row's (n, L) pseudo-data: precisions, and values less the trend.

        With no belief, they come from the likelihood's first guess.
        """
        gp, data, dtype = self.gp, self.data, self.data.y.dtype
        several = gp.likelihood.as_several()
        groups = several.functions(gp.kernel) if several else [Functions(gp.kernel, np.zeros(1))]
        bases = [self.plan.basis(group.kernel, data.y) for group in groups]
        group_of = np.repeat(np.arange(len(groups)), [len(group.levels) for group in groups])
        leads = (np.arange(len(group_of)) == 0) & (not several or not several.scores_classes)
        levels = jnp.concatenate([jnp.asarray(group.levels, dtype) for group in groups])
        trend = data.offset + gp.mean.vector(data.X)
        guess = None if belief is not None or several else gp.likelihood.rough_latent(data.y)
        by_row = gp.likelihood.map_rows(jnp.asarray).by_row()

        def of_rows(rows: tuple, real: Array) -> tuple[Pull, Any]:
            X, y, trend, guess, own = rows
            likelihood, centre = (
                gp.likelihood.replace(**own),
                levels[None] + leads[None] * trend[:, None],
            )
            parts = [basis.at(X) for basis in bases]
            loadings, left = (jnp.stack([parts[k][side] for k in group_of]) for side in (0, 1))
            if belief is None:
                mean, value, slope, precision = _first_terms(likelihood, X, y, centre, guess)
                shift = mean - centre
                slope += precision * shift
            else:
                shift = jnp.sum(loadings * belief.mean[:, :, None], axis=1).T
                variance = (left + jnp.sum(jax.vmap(matmul)(whiteners, loadings) ** 2, axis=1)).T
                value, slope, precision = _terms(likelihood, X, y, centre + shift, variance)
            weighted = loadings * jnp.where(real[:, None], precision, 0.0).T[:, None]
            pull = Pull(
                jnp.sum(jnp.where(real, value, 0.0)),
                jax.vmap(matmul)(weighted, loadings.mT),
                jnp.sum(loadings * jnp.where(real[:, None], slope, 0.0).T[:, None], axis=2),
            )
            # A solver takes no negative precision. Raising one leaves the mean where it is.
            least = jnp.finfo(dtype).eps ** 0.5 / _typical_variance(bases[0])
            precision = jnp.maximum(precision, least)
            return pull, (precision, shift + slope / precision, centre)

        return self.plan.in_chunks(of_rows, (data.X, data.y, trend, guess, by_row))

    def first_belief(self, weight: Array | float = 1.0) -> Belief:
        """From the first guess, with each row standing for so many."""
        pull = self.pull(None, None)[0]
        nothing = Belief(pull.precision, jnp.zeros_like(pull.slope))
        return self.moved(nothing, jax.tree.map(lambda part: weight * part, pull), 1.0)[0]

    def moved(self, belief: Belief, pull: Pull, length: Any) -> tuple[Belief, Array]:
        """The belief after a natural gradient, and its whiteners."""
        after = belief._replace(
            precision=belief.precision + length * (pull.precision - belief.precision)
        )
        whiteners = after.whiteners()
        step = jax.vmap(lambda W, g: matmul(matmul(W, g), W))(whiteners, pull.slope - belief.mean)
        mean, several = belief.mean + length * step, self.gp.likelihood.as_several()
        if several and several.scores_classes:  # labels say nothing of the functions' average
            mean -= mean.mean(axis=0, keepdims=True)
        return after._replace(mean=mean), whiteners

    def bound(self, belief: Belief) -> Array:
        """On log p(y)."""
        whiteners = belief.whiteners()
        return self.pull(belief, whiteners)[0].value - belief.divergence(whiteners)

    def optimum(self, start: Belief | None, rough: Array | bool) -> tuple[Belief, Array]:
        """Also whether it was reached. Derivatives pass through it, and not through the steps."""
        arrays, static = eqx.partition((self, start), eqx.is_array)
        held, start = eqx.combine(jax.lax.stop_gradient(arrays), static)
        found, settled = held._climb(start, rough)
        return _implicit(self, found), settled

    def _climb(self, start: Belief | None, rough: Array | bool) -> tuple[Belief, Array]:
        first = self.first_belief()
        if start is not None:
            first = jax.tree.map(
                lambda a, b: jnp.where(jnp.isnan(start.mean).any(), a, b), first, start
            )
        eps = float(jnp.finfo(first.mean.dtype).eps)
        tolerance = jnp.where(rough, _ROUGH_TOLERANCE, eps**_TOLERANCE_POWER)

        def step(state: _Climb) -> _Climb:
            belief, whiteners = self.moved(state.belief, state.pull, state.length)
            pull = self.pull(belief, whiteners)[0]
            value = pull.value - belief.divergence(whiteners)
            slopes = jax.vmap(matmul)(whiteners, pull.slope - belief.mean)
            bends = jax.vmap(lambda W, D: matmul(matmul(W, D), W.T))(
                whiteners, pull.precision - belief.precision
            )
            left = jnp.maximum(jnp.abs(slopes).max(), jnp.abs(bends).max())
            # Near the top a step too long only circles it, which shows in what is left.
            slack = _ROUNDING * eps * (jnp.abs(value) + 1)
            rises = value > state.value - slack
            gains = (value > state.value + slack) | (left < state.left)
            length = jnp.where(
                rises & gains,
                jnp.clip(1.3 * state.length, min=state.length == 0, max=1),
                state.length / 2,
            )
            better = _Climb(belief, pull, value, left, length, state.steps)
            chosen = jax.tree.map(lambda a, b: jnp.where(rises, a, b), better, state)
            return chosen._replace(length=length, steps=state.steps + 1)

        infinity = jnp.full((), jnp.inf, first.mean.dtype)
        still = Pull(infinity, first.precision, first.mean)
        begun = _Climb(first, still, -infinity, infinity, jnp.zeros_like(infinity), jnp.array(0))
        last = jax.lax.while_loop(
            lambda state: (state.left > tolerance) & (state.steps < _MOST_STEPS),
            step,
            varying_like(begun, self),
        )
        return last.belief, last.left <= jnp.maximum(tolerance, eps ** (_TOLERANCE_POWER / 2))


class _Climb(NamedTuple):
    belief: Belief
    pull: Pull
    value: Array
    left: Array  # the size of a whole step
    length: Array
    steps: Array


def _typical_variance(basis: Basis) -> Array:
    return basis.kernel.diagonal(basis.points).mean()


def _terms(likelihood: Any, X: Array, y: Array, mean: Array, variance: Array) -> tuple[Array, ...]:
    """The (k,) J, and the (k, L) ∂J/∂m and τ."""
    if gaussian := likelihood.as_gaussian():
        (z, log_jacobian), noise = gaussian.transform(y), gaussian.noise(X)
        error, deviation = z - mean[:, 0], jnp.sqrt(noise)
        value = normal_log_density(deviation, error / deviation) - variance[:, 0] / noise / 2
        return value + log_jacobian, (error / noise)[:, None], 1 / noise[:, None]

    def of_one(own: Likelihood, y: Array, mean: Array, variance: Array) -> tuple[Array, ...]:
        value, slope, precision = averages(own, y, mean[0], variance[0])
        return value, slope[None], precision[None]

    def of_several(own: Any, y: Array, mean: Array, variance: Array) -> tuple[Array, ...]:
        value, (slope, widening) = jax.value_and_grad(own.average_log, (1, 2))(y, mean, variance)
        return value, slope, -2 * widening

    return likelihood.over_rows(
        of_several if likelihood.as_several() else of_one, y, mean, variance
    )


def _first_terms(
    likelihood: Any, X: Array, y: Array, centre: Array, guess: Any
) -> tuple[Array, ...]:
    """A guess of the (k, L) latent values, and as `_terms` there."""
    zeros = jnp.zeros_like(centre)
    if likelihood.as_several():
        mean, precision = likelihood.over_rows(
            lambda own, *row: own.first_precisions(*row), y, centre
        )
        return mean, zeros[:, 0], zeros, precision
    mean = centre if guess is None else guess[:, None]
    if likelihood.as_gaussian():
        return mean, *_terms(likelihood, X, y, mean, zeros)
    slope, precision = (
        likelihood.each_row(name, y, mean[:, 0]) for name in ("slope", "information")
    )
    return mean, zeros[:, 0], slope[:, None], jnp.maximum(precision, 0.0)[:, None]


@eqx.filter_custom_jvp
def _implicit(problem: Projected, found: Belief) -> Belief:
    return found


@_implicit.def_jvp
def _through_the_root(primals: tuple, tangents: tuple) -> tuple[Belief, Belief]:
    flat, unravel = ravel_pytree(primals[1])

    def as_root(problem: Projected) -> Belief:
        def excess(own: Array) -> Array:
            belief = unravel(own)
            pull = problem.pull(belief, belief.whiteners())[0]
            return own - ravel_pytree(problem.moved(belief, pull, 1.0)[0])[0]

        def solve(operator: Any, right: Array) -> Array:
            return solve_near_identity(operator, right, _CAUTIOUS)

        return unravel(jax.lax.custom_root(excess, flat, lambda _, own: own, solve))

    return eqx.filter_jvp(as_root, primals[:1], tangents[:1])


@eqx.filter_custom_jvp
def _stationary(problem: Projected, found: Belief) -> Array:
    return problem.bound(found)


@_stationary.def_jvp
def _with_the_belief_held(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    belief = _implicit(*primals)  # which only a second derivative looks through
    value, slope = eqx.filter_jvp(lambda own: own.bound(belief), primals[:1], tangents[:1])
    return value, jnp.zeros_like(value) if slope is None else slope


class InducingInference(Inference):
    """Its state is a `Belief`."""

    failure: ClassVar[str] = (
        "the natural gradients did not settle. Try fewer inducing points, or jg.Vecchia()"
    )

    rough: Array | bool = False

    def adapted(self, plan: Density) -> InducingPlan:
        return plan.require(InducingPlan, "This inference")

    def with_precision(self, rough: bool) -> Self:
        return dataclasses.replace(self, rough=jax.device_put(np.array(rough)))

    def evidence(self, gp: GP, plan: Density, data: Observations, start: Any = None) -> Evidence:
        problem, belief, settled = self._optimum(gp, plan, data, start)
        belief = jax.lax.stop_gradient(belief)
        return Evidence(_stationary(problem, belief) * jnp.where(settled, 1, jnp.nan), belief)

    def gaussian_form(self, gp: GP, plan: Density, data: Observations) -> GaussianForm:
        precision, residual, _, settled = self._pseudo_data(gp, plan, data)
        return GaussianForm(Prior(gp.kernel, data.X, 1 / precision[:, 0]), residual[:, 0], settled)

    @stored_jit
    def separated(self, gp: GP, plan: Density, data: Observations) -> tuple[list, Array]:
        """As in `SeveralInference`."""
        precision, residual, centre, settled = self._pseudo_data(gp, plan, data)
        return one_by_one(gp, data, precision.T, (centre + residual).T), settled

    def _optimum(self, gp: GP, plan: Density, data: Observations, start: Any) -> tuple:
        problem, rough = Projected(gp, own := self.adapted(plan), data), self.rough
        if start is None and own.trained is not None:  # each pass may then take minutes
            start, rough = Belief(*(jnp.asarray(x, data.y.dtype) for x in own.trained)), True
        return problem, *problem.optimum(start, rough)

    def _pseudo_data(self, gp: GP, plan: Density, data: Observations) -> tuple[Array, ...]:
        problem, belief, settled = self._optimum(gp, plan, data, None)
        precision, residual, centre = problem.pull(belief, belief.whiteners())[1]
        return precision, residual * jnp.where(settled, 1, jnp.nan), centre, settled

    def __str__(self) -> str:
        return "variational inference"
