"""Gaussian pseudo-data that are matched to the likelihood, all at once (Chang et al. 2020).

Each row has a pseudo-datum t = ν / τ with noise 1 / τ. Given all the *other* rows' pseudo-data, its
latent value is N(μ, s): the *cavity*. A method chooses τ and ν anew from the cavity, until they
settle. The evidence is then

    log p(y) ≈ log N(t; m, K + 1 / τ) + Σ corrections

It is stationary in the pseudo-data and the cavities, so its gradient may hold them still.
"""

import abc
import dataclasses
from typing import ClassVar, NamedTuple, Protocol, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgp.inference.contract import Evidence, GaussianForm, Inference, Observations
from jaxgp.inference.laplace import ModeSearch
from jaxgp.likelihoods import Likelihood
from jaxgp.linalg.iterative import solve_near_identity
from jaxgp.linalg.varying import varying_like
from jaxgp.model import GP
from jaxgp.solvers import Density, Prior
from jaxgp.solvers.capabilities import PseudoData, Smoothing

_MOST_SWEEPS = 300  # about ten are usual; the rest serve classes that are all but separate
_TOLERANCE_POWER = 0.45  # of the rounding unit; differences of gradients then give the curvature
# Rounding keeps huge counts from that tolerance. So many sweeps with no gain allow a looser one.
_PATIENCE, _LOOSER_POWER = 4, 0.25
_LEAST_RELAXATION, _CAUTIOUS = 0.02, 0.5  # shares of a sweep's change that are taken


class Beliefs(NamedTuple):
    """The pseudo-data and the cavities, by row."""

    precision: Array  # τ
    shift: Array  # ν
    cavity_mean: Array  # μ
    cavity_variance: Array  # s
    correction: Array  # to the evidence

    @property
    def variance(self) -> Array:
        """The posterior's."""
        return self.cavity_variance / (1 + self.cavity_variance * self.precision)

    @property
    def mean(self) -> Array:
        """The posterior's."""
        return self.cavity_mean + self.variance * (self.shift - self.precision * self.cavity_mean)


class Match(NamedTuple):
    """One row's new pseudo-datum, as a log density with a slope and a curvature at a place."""

    place: Array
    slope: Array
    precision: Array
    correction: Array  # to the evidence, for the pseudo-datum that it had


class Latents(Protocol):
    """The priors of the functions whose pseudo-data are matched, and the data."""

    @property
    def likelihood(self) -> Likelihood:
        """What links them."""

    @property
    def data(self) -> Observations:
        """The rows."""

    @property
    def is_stationary(self) -> bool:
        """Whether the evidence has no slope in the pseudo-data at their fixed point."""

    @property
    def least_precision(self) -> Array:
        """To which lower precisions are raised."""

    @property
    def most_precision(self) -> Array:
        """To which higher ones are lowered."""

    def first_beliefs(self) -> Beliefs:
        """Pseudo-data to start from, with a guess of the mean in place of the cavity's."""

    def log_density(self, beliefs: Beliefs) -> Array:
        """That of the pseudo-data."""

    def cavities(self, beliefs: Beliefs, guess: Array) -> tuple[Array, Array]:
        """Their means and variances, from a guess of the posterior mean."""


class OneFunction(NamedTuple):
    """The `Latents` of a likelihood with one latent function."""

    search: ModeSearch

    @property
    def likelihood(self) -> Likelihood:
        """The model's."""
        return self.search.likelihood

    @property
    def data(self) -> Observations:
        """The rows."""
        return self.search.data

    @property
    def is_stationary(self) -> bool:
        """Negative precisions are raised to zero, which leaves the evidence a slope in them."""
        return self.search.is_newton

    @property
    def least_precision(self) -> Array:
        """Laplace's."""
        return self.search.least_precision

    @property
    def most_precision(self) -> Array:
        """Solvers would raise less noise to their floor, and the cavities would not match."""
        return self.search.most_precision

    def first_beliefs(self) -> Beliefs:
        """Laplace's pseudo-data at a first guess."""
        search, guess = self.search, self.search.first_guess()
        prior, residual = search.pseudo_data(guess)
        shift, zeros = (residual + search.centre) / prior.noise, jnp.zeros_like(guess)
        return Beliefs(1 / prior.noise, shift, guess, zeros, zeros)

    def pseudo_data(self, beliefs: Beliefs) -> tuple[Prior, Array]:
        """The zero-mean Gaussian problem."""
        search, noise = self.search, 1 / beliefs.precision
        return Prior(search.kernel, search.data.X, noise), beliefs.shift * noise - search.centre

    def log_density(self, beliefs: Beliefs) -> Array:
        """That problem's."""
        return self.search.plan.log_density(*self.pseudo_data(beliefs))

    def cavities(self, beliefs: Beliefs, guess: Array) -> tuple[Array, Array]:
        """By smoothing the pseudo-data, and taking each row's own out again."""
        search, (prior, residual) = self.search, self.pseudo_data(beliefs)
        least = jnp.finfo(residual.dtype).eps * search.variance
        plan = search.plan.factorised(prior)
        mean = search.centre + plan.smooth(prior, residual, guess - search.centre)
        spread = plan.left_out_variances(prior, search.data.present)
        # An approximation can stray past the prior's variance, but not far.
        spread = jnp.clip(spread, least, 2 * (search.kernel.diagonal(search.data.X) + least))
        return mean - spread * (beliefs.shift - beliefs.precision * mean), spread


class MatchingInference(Inference):
    """A rule for matching pseudo-data. Its state is their `Beliefs`."""

    failure: ClassVar[str] = (
        "the pseudo-data that stand for the likelihood did not settle. Try inference='laplace', "
        "or a rougher kernel"
    )

    rough: Array | bool = False  # whether the looser tolerance will do

    @abc.abstractmethod
    def match(self, likelihood: Likelihood, y: Array, beliefs: Beliefs) -> Match:
        """For one row, so that there is one number of each kind for each latent function."""

    def latents(self, gp: GP, plan: Density, data: Observations) -> Latents:
        """The functions to which the rule is applied."""
        return OneFunction(ModeSearch.of(gp, self.adapted(plan), data))

    def adapted(self, plan: Density) -> Smoothing:
        return plan.require(PseudoData, "A likelihood that is not Gaussian").for_pseudo_data()

    def with_precision(self, rough: bool) -> Self:
        return dataclasses.replace(self, rough=jax.device_put(np.array(rough)))

    def cold_start(self, gp: GP, rows: int) -> Beliefs:
        return Beliefs(*[jax.device_put(np.full(rows, np.nan))] * len(Beliefs._fields))

    def evidence(
        self, gp: GP, plan: Density, data: Observations, start: Beliefs | None = None
    ) -> Evidence:
        sweeps = Sweeps(self, latents := self.latents(gp, plan, data))
        return Evidence(*(_stationary if latents.is_stationary else _evidence)(sweeps, start))

    def gaussian_form(self, gp: GP, plan: Density, data: Observations) -> GaussianForm:
        function = OneFunction(ModeSearch.of(gp, self.adapted(plan), data))
        beliefs, settled = Sweeps(self, function).fixed_point(None)
        prior, residual = function.pseudo_data(beliefs)
        return GaussianForm(prior, residual * jnp.where(settled, 1, jnp.nan), settled)

    def left_out(self, state: Beliefs) -> tuple[Array, Array]:
        return state.cavity_mean, state.cavity_variance


class _Progress(NamedTuple):
    beliefs: Beliefs  # of the last sweep
    proposed: Beliefs  # with the pseudo-data that it matched
    change: Array  # (2, n) between them, in units of about one
    relaxation: Array
    sweeps: Array
    least: Array  # the smallest change so far
    stale: Array  # sweeps since then

    def settled(self, rough: Array | bool) -> Array:
        """Whether no more is to be gained."""
        power = jnp.where((self.stale >= _PATIENCE) | rough, _LOOSER_POWER, _TOLERANCE_POWER)
        return jnp.abs(self.change).max() <= jnp.finfo(self.change.dtype).eps ** power


class Sweeps(NamedTuple):
    """A rule, and the problem that it is applied to."""

    method: MatchingInference
    latents: Latents

    def evidence(self, beliefs: Beliefs, settled: Array) -> Array:
        """Log p(y), or NaN."""
        corrections = jnp.where(self._present(beliefs), _corrections(self, beliefs), 0).sum()
        return (self.latents.log_density(beliefs) + corrections) * jnp.where(settled, 1, jnp.nan)

    def fixed_point(self, start: Beliefs | None) -> tuple[Beliefs, Array]:
        """Also whether it was reached. Derivatives pass through it, and not through the sweeps."""
        arrays, static = eqx.partition((self, start), eqx.is_array)
        held, start = eqx.combine(jax.lax.stop_gradient(arrays), static)
        found, settled = held._iterate(start)
        return _implicit(self, found), settled

    def as_root(self, found: Beliefs) -> Beliefs:
        """A fixed point, as a function of the problem."""
        weight, spread = self._weights(found), found.cavity_variance
        units = jnp.stack([jnp.sqrt(spread), spread])

        def moved(steps: Array) -> Beliefs:
            precision = weight * steps[0]
            shift = precision * found.mean + jnp.sqrt(weight) * steps[1]
            changes = jnp.stack([precision, shift, *(units * steps[2:])])
            return Beliefs._make([*(jnp.stack(found[:4]) + changes), found.correction])

        def excess(steps: Array) -> Array:
            _, swept = self._sweep(moved(steps), found.mean)
            shifts = (jnp.stack(swept[2:4]) - jnp.stack(found[2:4])) / units
            return steps - jnp.concatenate([self._change(found, swept), shifts])

        steps = jax.lax.custom_root(
            excess,
            jnp.zeros_like(jnp.stack(found[:4])),
            lambda _, zeros: zeros,
            lambda operator, right: solve_near_identity(operator, right, _CAUTIOUS),
        )
        return moved(steps)

    def _iterate(self, start: Beliefs | None) -> tuple[Beliefs, Array]:
        first = self.latents.first_beliefs()
        one = jnp.ones((), first.precision.dtype)
        cold = True if start is None else jnp.isnan(start.precision).any()
        first = jax.tree.map(lambda a, b: jnp.where(cold, a, b), first, start or first)

        def step(state: _Progress) -> _Progress:
            relaxed = jax.tree.map(
                lambda old, new: old + state.relaxation * (new - old), state.beliefs, state.proposed
            )
            beliefs, proposed = self._sweep(relaxed, relaxed.mean)
            change = self._change(beliefs, proposed)
            # Aitken's rule: the share that would have brought the last change to nothing.
            taken = state.change - change
            best = state.relaxation * jnp.sum(state.change * taken) / jnp.sum(taken**2)
            best = jnp.where(best > 0, jnp.clip(best, _LEAST_RELAXATION, 1), _CAUTIOUS)
            relaxation = jnp.where(state.sweeps == 0, state.relaxation, best)
            least = jnp.minimum(state.least, jnp.abs(change).max())
            stale = jnp.where(least < state.least, 0, state.stale + 1)
            return _Progress(beliefs, proposed, change, relaxation, state.sweeps + 1, least, stale)

        def unfinished(state: _Progress) -> Array:
            hopeful = ~jnp.isnan(state.least) & (state.sweeps < _MOST_SWEEPS)
            return hopeful & ~state.settled(self.method.rough)

        unknown, relaxation = jnp.ones_like(jnp.stack(first[:2])), jnp.where(cold, _CAUTIOUS, one)
        zero = jnp.array(0)
        begun = _Progress(first, first, unknown, relaxation, zero, one * jnp.inf, zero)
        last = jax.lax.while_loop(unfinished, step, varying_like(begun, self))
        return last.beliefs, last.settled(self.method.rough)

    def _sweep(self, before: Beliefs, guess: Array) -> tuple[Beliefs, Beliefs]:
        """The beliefs with the cavities of their pseudo-data, and then with new pseudo-data too."""
        present, (centre, spread) = self._present(before), self.latents.cavities(before, guess)
        beliefs = before._replace(cavity_mean=jnp.where(present, centre, 0), cavity_variance=spread)

        match = self.matches(beliefs)
        beliefs = beliefs._replace(correction=jnp.where(present, match.correction, 0))
        latents = self.latents
        precision = jnp.clip(match.precision, latents.least_precision, latents.most_precision)
        shift = match.slope + precision * match.place
        return beliefs, beliefs._replace(
            precision=jnp.where(present, precision, before.precision),
            shift=jnp.where(present, shift, before.shift),
        )

    def matches(self, beliefs: Beliefs) -> Match:
        """The method's, for every row."""
        latents, by_row = self.latents, jax.tree.map(jnp.transpose, beliefs)
        match = latents.likelihood.over_rows(self.method.match, latents.data.y, by_row)
        return jax.tree.map(jnp.transpose, match)

    def _present(self, beliefs: Beliefs) -> Array:
        return jnp.broadcast_to(self.latents.data.present, beliefs.precision.shape)

    def _weights(self, beliefs: Beliefs) -> Array:
        """The precision against which a row's changes count: its own, or a share of all rows'."""
        return beliefs.precision + 1 / (len(self.latents.data.y) * beliefs.variance)

    def _change(self, before: Beliefs, after: Beliefs) -> Array:
        precision, weight = after.precision - before.precision, self._weights(before)
        slope = after.shift - before.shift - precision * before.mean
        return jnp.stack([precision / weight, slope * jax.lax.rsqrt(weight)])


@eqx.filter_custom_jvp
def _implicit(sweeps: Sweeps, found: Beliefs) -> Beliefs:
    """`as_root`, which is slow to trace, put off until a derivative is wanted."""
    return found


@_implicit.def_jvp
def _through_the_root(
    primals: tuple[Sweeps, Beliefs], tangents: tuple[Sweeps, Beliefs]
) -> tuple[Beliefs, Beliefs]:
    return eqx.filter_jvp(lambda sweeps: sweeps.as_root(primals[1]), primals[:1], tangents[:1])


@eqx.filter_custom_jvp
def _corrections(sweeps: Sweeps, beliefs: Beliefs) -> Array:
    """Those of the last sweep. Only a derivative needs the quadrature again."""
    return beliefs.correction


@_corrections.def_jvp
def _by_matching_again(
    primals: tuple[Sweeps, Beliefs], tangents: tuple[Sweeps, Beliefs]
) -> tuple[Array, Array]:
    _, change = eqx.filter_jvp(lambda sweeps, at: sweeps.matches(at).correction, primals, tangents)
    return _corrections(*primals), change


def _evidence(sweeps: Sweeps, start: Beliefs | None) -> tuple[Array, Beliefs]:
    beliefs, settled = sweeps.fixed_point(start)
    return sweeps.evidence(beliefs, settled), jax.lax.stop_gradient(beliefs)


_stationary = eqx.filter_custom_jvp(_evidence)


@_stationary.def_jvp
def _with_beliefs_held(
    primals: tuple[Sweeps, Beliefs | None], tangents: tuple[Sweeps, Beliefs | None]
) -> tuple[tuple[Array, Beliefs], tuple[Array, Beliefs]]:
    beliefs, settled = primals[0].fixed_point(primals[1])
    value, slope = eqx.filter_jvp(
        lambda sweeps: sweeps.evidence(beliefs, settled), primals[:1], tangents[:1]
    )
    slope = jnp.zeros_like(value) if slope is None else slope
    return (value, jax.lax.stop_gradient(beliefs)), (slope, jax.tree.map(jnp.zeros_like, beliefs))
