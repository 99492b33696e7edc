"""Predictions that allow for the errors of the estimates, without MCMC.

A low-discrepancy design is laid around the mode of the posterior of θ, in the shape of Student's t
with the curvature there. Its points are weighted by the ratio of the two densities, the design is
moved once to their weighted mean and covariance, and a few points then stand for all.
"""

import dataclasses
import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jaxgp.data.arrays import check_count
from jaxgp.fitting import Fit, Mapped, Status, steppers
from jaxgp.fitting.convergence import TOLERANCE, Curvature
from jaxgp.fitting.descent import Outcome
from jaxgp.fitting.estimates import record_of
from jaxgp.fitting.objective import Objective, Point
from jaxgp.fitting.options import Effort
from jaxgp.fitting.problem import Problem
from jaxgp.inference.mixed import Mixed
from jaxgp.runtime.host import host_float64

_PRIOR_DEVIATION = 2.0  # in the log of a variance or a lengthscale: a factor of 7
_TYPICAL_REACH = 0.7  # a lengthscale of about a fifth of the extent
_DESIGN_POINTS, _FREEDOM = 128, 5  # heavy tails, since a likelihood's are often so on one side
_BULK = 4.0  # standard deviations
_NUDGE = 1e-2  # of a central difference


class Averaged(NamedTuple):
    """What `averaged` returns.

    Attributes:
        fits: A `Fit` at each point of the design that was kept.
        weights: Theirs, which sum to one.
        effective_size: How many independent draws the design was worth. Under 10, use MCMC.
    """

    fits: tuple[Fit, ...]
    weights: NDArray
    effective_size: float

    def predict(self, X_new: Any, **options: Any) -> Any:
        """As `Fit.predict`. The result is a mixture, so its intervals have heavier tails."""
        parts = [fit.predict(X_new, **options) for fit in self.fits]
        mixed = Mixed.over([getattr(part, "rows", part) for part in parts], self.weights)
        return Mapped(mixed, parts[0].cells) if isinstance(parts[0], Mapped) else mixed

    def sample(self, seed: int, X_new: Any, count: int = 1, **options: Any) -> NDArray:
        """As `Fit.sample`, with each draw from a fit that is chosen by weight."""
        rng = np.random.default_rng(seed)
        counts = rng.multinomial(count, self.weights)
        # All draw as many, so that one program serves.
        draws = [
            np.asarray(fit.sample(int(rng.integers(2**31)), X_new, int(counts.max()), **options))[
                :own
            ]
            for fit, own in zip(self.fits, counts, strict=True)
            if own or not count
        ]
        return rng.permutation(np.concatenate(draws))


class _Posterior(NamedTuple):
    """Minus the log density of the optimiser's vector."""

    problem: Problem
    objective: Objective
    centre: NDArray
    precision: NDArray  # of the default prior; zero where there is none
    given: NDArray  # which have the user's prior, which is a density in natural units

    def evaluate(self, theta: NDArray, near: Point | None = None) -> Point:
        point, gap = self.objective.evaluate(theta, near), theta - self.centre
        ahead, here, behind = (self._log_stretch(theta + h) for h in (_NUDGE, 0, -_NUDGE))
        return point._replace(
            loss=point.loss + self.precision @ gap**2 / 2 - here.sum(),
            gradient=point.gradient + self.precision * gap - (ahead - behind) / (2 * _NUDGE),
        )

    def _log_stretch(self, theta: NDArray) -> NDArray:
        stretch = np.resize(
            self.problem.space.stretch(theta[: len(self.problem.space.low)]), len(theta)
        )
        return np.log(np.where(self.given, np.maximum(stretch, np.finfo(float).tiny), 1.0))


def averaged(fit: Fit, points: int = 20, *, priors: Mapping[str, Any] | None = None) -> Averaged:
    """Integrate a fit's predictions over the posterior of its estimates.

    It costs some 300 evaluations of the likelihood, and each prediction up to `points` times more.

    Args:
        fit: The fit.
        points: The most to keep.
        priors: As in `fit`, beside the fit's own. A variance, a lengthscale or another bounded
            parameter that has none is log-normal about the data's scale, with deviation 2.

    Example:
        >>> import numpy as np
        >>> import jaxgp as jg
        >>> X = np.linspace(0, 6, 12)
        >>> fit = jg.fit(X, np.sin(X) + 0.2 * np.random.default_rng(0).standard_normal(12))
        >>> bool(jg.averaged(fit).predict([7.0]).std > fit.predict([7.0]).std)
        True
    """
    check_count("points", points, 1)
    if (several := fit.model.likelihood.as_several()) and several.scores_classes:
        raise TypeError("Averaging is of one number for each row, and not of classes.")
    # With Gaussian noise the coefficients are integrated out exactly.
    changes = {"reml": fit.inference_method.closed_form, "objective": "likelihood"}
    goal = fit.goal._replace(priors=fit.goal.priors | dict(priors or {}), **changes)  # type: ignore[arg-type]
    with host_float64():
        problem = Problem.of(fit.data, fit.model, fit.solver, goal, Effort())
        if not problem.searched:
            return Averaged((fit,), np.ones(1), np.inf)
        posterior: Any = _posterior(problem, fit)
        start = problem.theta(fit.model, fit.coefficients)
        # An estimate that ran to a limit is far out in its prior.
        reach = 3 / np.sqrt(np.maximum(posterior.precision, np.finfo(float).tiny))
        mode = posterior.evaluate(
            np.clip(start, posterior.centre - reach, posterior.centre + reach)
        )
        mode = [mode, *steppers.lbfgs(posterior, TOLERANCE)(mode, None)][-1]
        root = Curvature.at(posterior, mode, np.zeros(len(start), bool)).whitening
        design, weights = _design(posterior, mode, mode.theta, root)
        if 1 / np.sum(weights**2) > 2 * len(start):
            thetas = np.array([point.theta for point in design])
            spread = np.atleast_2d(np.cov(thetas.T, aweights=weights))
            design, weights = _design(posterior, mode, weights @ thetas, np.linalg.cholesky(spread))
        shares = _thinned(np.array([point.theta for point in design]), weights, points)
        fits = tuple(_fit_at(posterior, design[k], fit) for k in np.flatnonzero(shares))
    return Averaged(fits, shares[shares > 0], float(1 / np.sum(weights**2)))


def _thinned(thetas: NDArray, weights: NDArray, count: int) -> NDArray:
    """Weights on at most `count` points that keep as many moments (Carathéodory's theorem)."""
    from scipy import optimize

    if count == 1:
        return 1.0 * (np.arange(len(weights)) == np.argmax(weights))
    gaps = thetas - (weights @ thetas)[None]
    spread = np.maximum(np.sqrt(weights @ gaps**2), np.finfo(float).eps)
    scores = np.tanh(gaps / (_BULK * spread[None]))  # so that no far point stands in for many
    every = (itertools.combinations_with_replacement(scores.T, k) for k in itertools.count())
    monomials = itertools.islice(itertools.chain.from_iterable(every), count)
    moments = weights[None] * [np.prod([np.ones(len(weights)), *own], axis=0) for own in monomials]
    shares = weights * optimize.nnls(moments, moments.sum(axis=1))[0]
    return shares / shares.sum()


def _posterior(problem: Problem, fit: Fit) -> _Posterior:
    space, centre = problem.space, problem.theta(problem.scaled(_TYPICAL_REACH))
    paths = [leaf.path for leaf in problem.searched for _ in range(np.size(leaf.value))]
    given = np.isin(paths, list(problem.goal.priors))
    bounded = np.isfinite(space.low) | np.isfinite(space.high)
    precision = (bounded & ~given) * (np.asarray(space.unit) / _PRIOR_DEVIATION) ** 2
    coefficients = 0, len(centre) - len(paths)
    objective = problem.objective(fit.plan)
    return _Posterior(
        problem, objective, centre, np.pad(precision, coefficients), np.pad(given, coefficients)
    )


def _design(
    posterior: _Posterior, mode: Point, centre: NDArray, root: NDArray
) -> tuple[list[Point], NDArray]:
    """Its points, and their weights."""
    from scipy import special, stats

    levels = stats.qmc.Sobol(len(centre), rng=0).random(_DESIGN_POINTS // 2)
    steps = special.stdtrit(_FREEDOM, np.vstack([levels, 1 - levels]))
    design = [posterior.evaluate(centre + root @ step, mode) for step in steps]
    logs = -np.array([point.loss for point in design]) - stats.t.logpdf(steps, _FREEDOM).sum(axis=1)
    return design, special.softmax(np.nan_to_num(logs, nan=-np.inf))


def _fit_at(posterior: _Posterior, point: Point, fit: Fit) -> Fit:
    problem, point = posterior.problem, posterior.objective.evaluate(point.theta, point)
    record = record_of(problem, Outcome(point, None, Status.CONVERGED, [-point.loss]), fit.planned)
    record = dataclasses.replace(record, predictor=fit.predictor, status=fit.status)
    return Fit.of(record.with_plans(fit.plan, fit.prediction_plan))
