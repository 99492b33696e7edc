"""Where a search begins: from the spacing of the sites to their extent, and from quiet to noisy.

The likelihood of a GP often has several optima, which differ in what they take for noise. So the
starts form a ladder of lengthscales at each of a few shares of noise.
"""

import math
from typing import NamedTuple

import jax
import numpy as np
from numpy.typing import NDArray

from jaxgp.fitting.objective import Objective, Point
from jaxgp.fitting.problem import Problem

# A reach is a lengthscale, in standard deviations of the inputs.
_LONGEST_REACH = 1.5  # about half the extent
_SHORTEST_REACH = 0.15  # at most; with many inputs the spacing is wide, but few may matter
_RUNG_RATIO, _MOST_RUNGS = 4.0, 6  # a descent easily makes up a factor of two
# Shares of the data's variance. The quiet one follows the data, and stays apart from the others.
_USUAL_NOISE, _HEAVY_NOISE, _MOST_QUIET, _LEAST_QUIET = 0.1, 0.8, 0.003, 1e-9
_BELOW_NEIGHBORS = 0.03  # of half the squared difference between neighbours, which bounds the noise
_PATCHES, _PATCH_ROWS, _PAIRS_PER_PATCH = 4, 4096, 16  # enough close pairs for an average
_LARGEST_RESCALING = 1e4  # further than that, the lengthscale is too wrong for a start


class Ladder(NamedTuple):
    """Starts of one noise share, from the shortest lengthscale."""

    thetas: list[NDArray]
    scaling: NDArray | None  # the direction in which the whole covariance grows in proportion

    def points(self, objective: Objective) -> list[Point]:
        """The starts at which the loss is finite, best first, each at its best overall scale."""
        points = usable(objective, self.thetas)
        if self.scaling is None or not points:
            return points
        # With the covariance times s, the loss is misfit / s + n log(s) / 2, plus a constant.
        half = objective.rows / 2
        ratios = [1 - point.gradient @ self.scaling / half for point in points]
        ratios = list(np.clip(ratios, 1 / _LARGEST_RESCALING, _LARGEST_RESCALING))
        losses = [
            p.loss + half * (1 - s + math.log(s)) for p, s in zip(points, ratios, strict=True)
        ]
        best = int(np.argmin(losses))
        rescaled = points[best].theta + math.log(ratios[best]) * self.scaling
        return sorted(usable(objective, [rescaled]) + points, key=lambda point: point.loss)


def ladders(problem: Problem) -> list[Ladder]:
    """The distinct ladders of starts."""
    rows, others, spacings = _nearest_pairs(problem.data.X, problem.sites.std(axis=0))
    shortest = min(2 * float(np.median(spacings)), _SHORTEST_REACH)
    rungs = 1 + math.ceil(math.log(_LONGEST_REACH / shortest, _RUNG_RATIO))
    reaches = np.geomspace(shortest, _LONGEST_REACH, min(rungs, _MOST_RUNGS))
    shares = [_USUAL_NOISE]
    if _learns_noise(problem):
        shares += [_quiet_share(problem, rows, others), _HEAVY_NOISE]

    def theta(reach: float, share: float, size: float = 1.0) -> NDArray:
        return problem.theta(problem.scaled(reach, share, size))

    scaling = None
    if problem.inference.closed_form and problem.learns("likelihood"):
        scaling = theta(1.0, shares[0], math.e) - theta(1.0, shares[0])
    return [Ladder([theta(reach, share) for reach in reaches], scaling) for share in shares]


def usable(objective: Objective, thetas: list[NDArray], near: Point | None = None) -> list[Point]:
    """The distinct starts at which the loss is finite, best first."""
    points: list[Point] = []
    for theta in {theta.tobytes(): theta for theta in thetas}.values():
        point = objective.evaluate(theta, points[-1] if points else near)
        points += [point] if np.isfinite(point.loss) else []
    return sorted(points, key=lambda point: point.loss)


def _learns_noise(problem: Problem) -> bool:
    """Whether the likelihood has a learned field that takes up a share of the variance."""
    likelihood = problem.model.likelihood
    quiet, noisy = (jax.tree.leaves(likelihood.at_scale(share)) for share in (0.1, 1.0))
    return problem.learns("likelihood") and not all(map(np.array_equal, quiet, noisy))


def _nearest_pairs(X: NDArray, spread: NDArray) -> tuple[NDArray, NDArray, NDArray]:
    """Some rows, the nearest row at another site for each, and the reach between them."""
    points = X[:, spread > 0] / (spread[spread > 0] * math.sqrt(len(spread)))
    rng, pairs = np.random.default_rng(0), []
    for centre in rng.choice(points, _PATCHES):
        size = min(len(X), _PATCH_ROWS)
        patch = np.argpartition(np.sum((points - centre) ** 2, axis=1), size - 1)[:size]
        for row in rng.choice(patch, _PAIRS_PER_PATCH):
            squares = np.sum((points[patch] - points[row]) ** 2, axis=1)
            squares[squares == 0] = np.inf
            pairs.append((row, patch[squares.argmin()], math.sqrt(squares.min())))
    rows, others, reaches = map(np.array, zip(*pairs, strict=True))
    return rows, others, reaches


def _quiet_share(problem: Problem, rows: NDArray, others: NDArray) -> float:
    """Noise well below the differences between neighbours, so that even those count as signal."""
    trend, z = problem.trend, problem.model.likelihood.rough_latent(problem.data.y)
    if z is None:
        return _MOST_QUIET
    gaps = z[rows] - z[others] - (trend.basis[rows] - trend.basis[others]) @ trend.ordinary
    share = _BELOW_NEIGHBORS * np.mean(gaps**2) / 2 / trend.variance
    return float(np.clip(share, _LEAST_QUIET, _MOST_QUIET))
