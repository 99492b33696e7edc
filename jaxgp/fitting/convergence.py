"""The test of whether an optimum was found, from the curvature of the loss."""

import enum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from jaxgp.fitting.objective import Objective, Point

TOLERANCE = 1e-3  # in log-likelihood: estimates are within 0.05 standard errors of the optimum

_DIFFERENCE_STEP = 1e-4  # small beside any curvature, and large beside ordinary rounding
_WIDEST_STEP = 0.1  # beyond it, a difference is no longer a derivative
_FLAT = 1e-4  # the least curvature believed: a standard error of 100 on the optimiser's scale
_UNDETERMINED = 10.0  # such a standard error on a log scale says nothing of the value
_NEGLIGIBLE_ROUNDING = 1e-6  # in the loss; more than this spoils the narrow differences
_CLEAR = 0.02  # of the least curvature; so little asymmetry leaves standard errors within about 1%
_VISIBLE = 3.0  # how many rounding errors a gain must be, to be told from one
_MOST_HIDDEN = 1.0  # with more rounding than this, the loss cannot place the estimates at all


class Status(enum.Enum):
    """Why a fit stopped. The value explains it."""

    CONVERGED = "converged"
    MAX_STEPS = "not converged: the step limit was reached; raise max_steps"
    DEGENERATE = "not converged: the mean explains y exactly, so no variance can be estimated"
    AT_EDGE = "not converged: every y is at the same extreme, which no finite latent level explains"
    INTERRUPTED = "not converged: the search was interrupted; call resume() to go on"
    TRAINED = "trained on a set number of minibatches, with no test of convergence"
    NO_MODE = (
        "not converged: just beside the best point, the iteration for the latent values does not "
        "settle; try a rougher kernel, or another inference method"
    )
    MISFIT = (
        "not converged: the best fit predicts far more than was ever observed, so the likelihood "
        "does not suit y; for counts, try NegativeBinomial"
    )
    STALLED = (
        "not converged: no step improved on the best point; rounding may hide the optimum "
        "(allow more noise or a rougher kernel), or the optimiser's steps are too long or noisy"
    )


class Curvature(NamedTuple):
    """The eigensystem of the loss's Hessian, which is the observed information."""

    theta: NDArray
    values: NDArray
    vectors: NDArray
    complete: bool  # whether the loss was finite on every side
    rounding: float  # the error of the loss itself, which is large where there is no noise
    resolution: float  # the least curvature that the differences can see

    @classmethod
    def at(cls, objective: Objective, point: Point, settled: NDArray) -> "Curvature":
        """Difference the exact gradient, which needs no further compilation.

        The `settled` coordinates are known to be flat, and cost no evaluation.
        """
        axes, size = np.flatnonzero(~settled), len(point.theta)

        def nudged(step: float) -> tuple[NDArray, NDArray]:
            near = [objective.evaluate(point.theta + step * e, point) for e in np.eye(size)[axes]]
            gradients = np.reshape([other.gradient[axes] for other in near], (len(axes),) * 2)
            return np.array([other.loss for other in near]), gradients

        losses, gradients = nudged(step := _DIFFERENCE_STEP)
        slopes, finite = point.gradient[axes], np.isfinite(losses)
        # The trapezoid rule is all but exact over so short a step, so what it misses is rounding.
        errors = (losses - point.loss - step * (slopes + np.diag(gradients)) / 2)[finite]
        rounding = float(np.sqrt(np.sum(errors**2) / max(len(errors), 1)))
        changes = (gradients - slopes) / step
        blurred = rounding > _NEGLIGIBLE_ROUNDING and not _is_clear(changes)
        if blurred:
            step = min(rounding ** (1 / 3), _WIDEST_STEP)
            changes = (nudged(step)[1] - nudged(-step)[1]) / (2 * step)
        hessian = np.zeros((size, size))
        hessian[np.ix_(axes, axes)] = np.where(np.isfinite(changes), changes, 0.0)
        values, vectors = np.linalg.eigh((hessian + hessian.T) / 2)
        complete, resolution = bool(np.isfinite(changes).all()), _FLAT
        if blurred:  # a true Hessian is symmetric, so the rest is error
            resolution = max(_FLAT, rounding / step, np.linalg.norm(hessian - hessian.T, 2) / 2)
        return cls(point.theta, values, vectors, complete, rounding, resolution)

    @property
    def whitening(self) -> NDArray:
        """W such that W Wᵀ is the covariance of the estimates, as far as it can be seen."""
        return self.vectors / np.sqrt(np.maximum(np.abs(self.values), self.resolution))

    @property
    def undetermined(self) -> NDArray:
        """Which coordinates the data do not pin down."""
        seen = np.where(np.abs(self.values) > self.resolution, np.abs(self.values), _FLAT)
        return self.vectors**2 @ (1 / seen) > _UNDETERMINED**2

    @property
    def flat_directions(self) -> NDArray:
        """Which eigenvectors the data do not pin down."""
        return np.abs(self.values) < _UNDETERMINED**-2

    def among(self, axes: slice) -> "Curvature":
        """That in some coordinates, with the others held."""
        block = (self.vectors[axes] * np.abs(self.values)) @ self.vectors[axes].T
        values, vectors = np.linalg.eigh(block)
        return self._replace(theta=self.theta[axes], values=values, vectors=vectors)

    @property
    def tolerance(self) -> float:
        """The gain below which the search has converged."""
        return max(TOLERANCE, min(_VISIBLE * self.rounding, _MOST_HIDDEN))

    def levelling_off(self, point: Point) -> NDArray:
        """Which coordinates approach a limit, where the slope fades as fast as the curvature."""
        return np.abs(point.gradient) > 0.25 * np.abs(self.vectors**2 @ self.values) + 1e-12

    def downhill(self) -> NDArray | None:
        """At a saddle, the direction in which the loss curves down the most."""
        # Differences err in proportion to the largest curvature.
        doubt = 0.1 + 1e-3 * self.values.max(initial=0) + _VISIBLE * self.resolution
        return self.vectors[:, 0] if self.values.min(initial=0) < -doubt else None

    def remaining_gain(self, point: Point) -> float:
        """What a Newton step would add to the log-likelihood; infinite at a saddle."""
        if not self.complete or self.downhill() is not None:
            return np.inf
        return float(0.5 * np.sum((point.gradient @ self.whitening) ** 2))

    @property
    def is_blurred(self) -> bool:
        """Whether rounding, and the corners that the noise's floor makes, defeat the test above."""
        return self.complete and _NEGLIGIBLE_ROUNDING < self.rounding < _MOST_HIDDEN

    def partial_steps(self, point: Point) -> list[NDArray]:
        """Newton's step along each single axis and eigenvector that promises a visible gain."""
        diagonal = np.maximum(self.vectors**2 @ np.abs(self.values), self.resolution)
        directions = np.vstack([np.diag(diagonal**-0.5), self.whitening.T])
        slopes = directions @ point.gradient
        steps = (-slopes[:, None] * directions).clip(-1, 1)
        return [point.theta + step for step in steps[slopes**2 / 2 > self.tolerance]]


def _is_clear(changes: NDArray) -> bool:
    """Whether differences of gradients are a Hessian, to judge by how symmetric they are."""
    if len(changes) < 3 or not np.isfinite(changes).all():  # too few pairs could agree by chance
        return False
    least = np.linalg.eigvalsh(changes + changes.T)[0]
    return bool(np.linalg.norm(changes - changes.T, 2) < _CLEAR * least)
