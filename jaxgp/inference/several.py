"""Matching pseudo-data for several latent functions at once. `Beliefs` then have shape (L, n).

Given the other rows, a row's latent values are independent normals. With ℓ(m, v) the log of their
average likelihood at the cavity (EP; Girolami and Zhong 2007), or their average log-likelihood at
the posterior (variational), the new pseudo-data come from one gradient:

    EP:           b = (∂ℓ/∂m)² - 2 ∂ℓ/∂v,   τ = b / (1 - v b)
    variational:  τ = -2 ∂ℓ/∂v
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgp.aliases import PyTree
from jaxgp.inference.contract import GaussianForm, Observations
from jaxgp.inference.ep import ExpectationPropagation
from jaxgp.inference.laplace import ModeSearch
from jaxgp.inference.matching import Beliefs, Match, MatchingInference, OneFunction, Sweeps
from jaxgp.inference.variational import VariationalInference
from jaxgp.likelihoods import Gaussian
from jaxgp.likelihoods.several import SeveralLatents
from jaxgp.linalg.stored import stored_jit
from jaxgp.means import Constant
from jaxgp.model import GP
from jaxgp.solvers import Density

_FASTEST_FALL = 0.25  # of a precision in one sweep; a sudden fall would send the mean far astray
_NARROWEST = 1e-3  # of a cavity's variance; a label never tells so much, but quadrature could err


class _Functions(NamedTuple):
    """The `Latents` of several functions, in groups that share a kernel and so a prepared plan."""

    likelihood: SeveralLatents
    data: Observations
    groups: list[ModeSearch]  # whose centres have shape (c, n)

    @classmethod
    def of(cls, gp: GP, plan: Any, data: Observations) -> "_Functions":
        likelihood, trend = _several(gp), data.offset + gp.mean.vector(data.X)
        groups: list[ModeSearch] = []
        for kernel, levels in likelihood.functions(gp.kernel):
            # A unit of noise stands in for the pseudo-data's.
            bare = GP(kernel, likelihood=Gaussian().replace(variance=jnp.ones((), trend.dtype)))
            search = ModeSearch.of(bare, plan, data._replace(offset=0 * trend))
            leads = not groups and not likelihood.scores_classes
            centres = jnp.asarray(levels, trend.dtype)[:, None] + leads * trend[None]
            groups.append(search._replace(centre=centres))
        return cls(likelihood, data, groups)

    @property
    def is_stationary(self) -> bool:
        return self.groups[0].plan.noise_is_additive

    @property
    def centres(self) -> Array:
        return jnp.concatenate([group.centre for group in self.groups])

    @property
    def least_precision(self) -> Array:
        return jnp.concatenate([g.least_precision + 0 * g.centre for g in self.groups])

    @property
    def most_precision(self) -> Array:
        return jnp.concatenate([g.most_precision[None] + 0 * g.centre for g in self.groups])

    def first_beliefs(self) -> Beliefs:
        def method(likelihood: SeveralLatents, y: Array, levels: Array) -> tuple[Array, Array]:
            return likelihood.first_precisions(y, levels)

        guess, precision = (
            a.T for a in self.likelihood.over_rows(method, self.data.y, self.centres.T)
        )
        return Beliefs(precision, precision * guess, guess, 0 * guess, 0 * guess)

    def log_density(self, beliefs: Beliefs) -> Array:
        return self._each(OneFunction.log_density, beliefs).sum()

    def cavities(self, beliefs: Beliefs, guess: Array) -> tuple[Array, Array]:
        mean, variance = self._each(OneFunction.cavities, beliefs, guess)
        if self.likelihood.scores_classes:
            # The data say nothing of the functions' average, so at the fixed point it is the
            # prior's. Pseudo-data hold it still, and it would take hundreds of sweeps to get there.
            posterior = beliefs._replace(cavity_mean=mean, cavity_variance=variance).mean
            mean -= jnp.mean(posterior - self.centres, axis=0, keepdims=True)
        return mean, variance

    def _each(self, method: Callable[..., Any], *by_function: PyTree) -> Any:
        results, first = [], 0
        for group in self.groups:
            rows = slice(first, first := first + len(group.centre))

            def one(own: PyTree, group: ModeSearch = group) -> Any:
                return method(OneFunction(group._replace(centre=own[0])), *own[1:])

            own = jax.tree.map(lambda values, rows=rows: values[rows], by_function)
            results.append(jax.lax.map(one, (group.centre, *own)))
        return jax.tree.map(lambda *parts: jnp.concatenate(parts), *results)


class SeveralInference(MatchingInference):
    """A rule for matching the pseudo-data of a likelihood with several latent functions."""

    def latents(self, gp: GP, plan: Density, data: Observations) -> _Functions:
        return _Functions.of(gp, self.adapted(plan), data)

    def cold_start(self, gp: GP, rows: int) -> Beliefs:
        count = sum(len(group.levels) for group in _several(gp).functions(gp.kernel))
        return Beliefs(*[jax.device_put(np.full((count, rows), np.nan))] * len(Beliefs._fields))

    def left_out(self, state: Beliefs) -> tuple[Array, Array]:
        return state.cavity_mean[0], state.cavity_variance[0]

    def gaussian_form(self, gp: GP, plan: Density, data: Observations) -> GaussianForm:
        raise TypeError(f"{gp.likelihood} has several latent functions, and so several posteriors.")

    @stored_jit
    def separated(
        self, gp: GP, plan: Density, data: Observations
    ) -> tuple[list[tuple[GP, Observations]], Array]:
        """A Gaussian model and pseudo-data for each function, and whether those settled."""
        beliefs, settled = Sweeps(self, self.latents(gp, plan, data)).fixed_point(None)
        values = beliefs.shift / beliefs.precision * jnp.where(settled, 1, jnp.nan)
        return one_by_one(gp, data, beliefs.precision, values), settled


def one_by_one(
    gp: GP, data: Observations, precisions: Array, values: Array
) -> list[tuple[GP, Observations]]:
    """From (L, n) pseudo-data, a Gaussian model and its data for each function."""
    likelihood = _several(gp)
    problems: list[tuple[GP, Observations]] = []
    for kernel, levels in likelihood.functions(gp.kernel):
        for level in jnp.asarray(levels, data.y.dtype):
            k, leads = len(problems), not problems and not likelihood.scores_classes
            model = GP(kernel, gp.mean if leads else Constant(level), Gaussian(1 / precisions[k]))
            problems.append((model, data._replace(y=values[k], offset=leads * data.offset)))
    return problems


class SeveralEP(SeveralInference, ExpectationPropagation):
    """Expectation propagation that takes a row's latent values as independent."""

    def match(self, likelihood: Any, y: Array, beliefs: Beliefs) -> Match:
        centre, spread = beliefs.cavity_mean, beliefs.cavity_variance
        value, (slope, widening) = jax.value_and_grad(likelihood.log_average, (1, 2))(
            y, centre, spread
        )
        bend = slope**2 - 2 * widening
        precision = bend / jnp.maximum(1 - spread * bend, _NARROWEST)
        correction = value / len(centre) - self.stand_in(beliefs)
        return Match(centre + spread * slope, slope, precision, correction)


class SeveralVariational(SeveralInference, VariationalInference):
    """The best Gaussian in which the functions are independent."""

    def match(self, likelihood: Any, y: Array, beliefs: Beliefs) -> Match:
        value, (slope, widening) = jax.value_and_grad(likelihood.average_log, (1, 2))(
            y, beliefs.mean, beliefs.variance
        )
        precision = jnp.maximum(-2 * widening, _FASTEST_FALL * beliefs.precision)
        return Match(beliefs.mean, slope, precision, value / len(slope) - self.stand_in(beliefs))


def _several(gp: GP) -> SeveralLatents:
    likelihood = gp.likelihood.as_several()
    assert likelihood is not None
    return likelihood
