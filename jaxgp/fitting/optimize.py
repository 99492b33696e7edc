"""The search for the optimum, and the test of whether it was found."""

import enum
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from jaxgp.fitting import steppers
from jaxgp.fitting.objective import Objective, Point

TOLERANCE = 1e-3  # in log-likelihood: estimates are within 0.05 standard errors of the optimum

_DIFFERENCE_STEP = 1e-4
_FLAT = 1e-4
_CURVATURE_HOLDS_WITHIN = 0.01


class Status(enum.Enum):
    """Why a fit stopped. The value explains it."""

    CONVERGED = "converged"
    MAX_STEPS = "not converged: the step limit was reached; raise max_steps"
    DEGENERATE = "not converged: the mean explains y exactly, so no variance can be estimated"
    STALLED = (
        "not converged: no step improved on the best point; rounding may hide the optimum "
        "(allow more noise or a rougher kernel), or the optimiser's steps are too long or noisy"
    )


class Curvature(NamedTuple):
    """The eigensystem of the loss's Hessian, which is the observed information."""

    theta: NDArray
    values: NDArray
    vectors: NDArray

    @classmethod
    def at(cls, objective: Objective, point: Point) -> "Curvature":
        """Difference the exact gradient, which needs no further compilation."""
        nudges = _DIFFERENCE_STEP * np.eye(len(point.theta))
        changes = [objective.evaluate(point.theta + d).gradient - point.gradient for d in nudges]
        hessian = np.nan_to_num(np.reshape(changes, nudges.shape)) / _DIFFERENCE_STEP
        return cls(point.theta, *np.linalg.eigh((hessian + hessian.T) / 2))

    @property
    def whitening(self) -> NDArray:
        """W such that W Wᵀ is the covariance of the estimates."""
        return self.vectors / np.sqrt(np.maximum(np.abs(self.values), _FLAT))

    def levelling_off(self, point: Point) -> NDArray:
        """Which coordinates approach a limit, where the slope fades as fast as the curvature."""
        return np.abs(point.gradient) > 0.25 * np.abs(self.vectors**2 @ self.values) + 1e-12

    def remaining_gain(self, point: Point) -> float:
        """What a Newton step would add to the log-likelihood; infinite at a saddle."""
        if self.values.min(initial=0) < -0.1 - 1e-3 * self.values.max(initial=0):
            return np.inf
        return float(0.5 * np.sum((point.gradient @ self.whitening) ** 2))


class Outcome(NamedTuple):
    """The best point of a search."""

    point: Point
    curvature: Curvature
    status: Status
    trace: list[float]  # the log-likelihood at the start, and after each step


def minimize(
    objective: Objective,
    start: Point,
    optimizer: object,
    batch_size: int | None,
    max_steps: int,
    report: Callable[[float], None],
) -> Outcome:
    """Step until the curvature confirms an optimum, the steps run out, or nothing improves."""
    least_gain = max(1e-7, 1e-10 * len(objective.y))
    if optimizer is None:
        stepper = steppers.lbfgs(objective, least_gain)
    else:
        stepper = steppers.from_optax(optimizer, objective, least_gain, batch_size)
    best, trace, curvature = start, [-start.loss], None
    while True:
        before = best.loss
        if len(start.theta) and max_steps:
            for point in stepper(best, curvature and curvature.whitening):
                best = min(best, point, key=lambda candidate: candidate.loss)
                trace.append(-point.loss)
                report(-best.loss)
                if len(trace) > max_steps:
                    break
        if not curvature or np.any(np.abs(best.theta - curvature.theta) > _CURVATURE_HOLDS_WITHIN):
            curvature = Curvature.at(objective, best)
        gain, exhausted = curvature.remaining_gain(best), len(trace) > max_steps
        if gain < 10 * least_gain or exhausted or before - best.loss < least_gain:
            failure = Status.MAX_STEPS if exhausted else Status.STALLED
            return Outcome(
                best, curvature, Status.CONVERGED if gain < TOLERANCE else failure, trace
            )
