"""The stages of a fit: rough descents from several starts, neighbours to suit, then the optimum."""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from jaxgp.fitting import starts
from jaxgp.fitting.convergence import Curvature, Status
from jaxgp.fitting.descent import Outcome, descend, minimize
from jaxgp.fitting.estimates import record_of
from jaxgp.fitting.monitor import Monitor
from jaxgp.fitting.objective import Objective, Point
from jaxgp.fitting.overlap import plan_while_compiling
from jaxgp.fitting.problem import Problem
from jaxgp.fitting.record import Record
from jaxgp.fitting.steppers import compile_lbfgs_meanwhile
from jaxgp.kernels import Kernel
from jaxgp.solvers import Plan
from jaxgp.solvers.vecchia import nearness

_ROUGH_GAIN = 0.01  # in log-likelihood; enough to rank optima
_EVERY_START_UP_TO = 300  # rows; small problems often have several optima, and are cheap
_SAME_BASIN = 0.5  # on the optimiser's scale; a descent so near a known optimum is going there
_HOPELESS_STEPS, _HOPELESS_SHARE = 4, 0.02  # so many steps made up less of the deficit than this
_MOST_REPLANS = 3  # after the rough stage, and again after the last
_SAMPLED_ROWS = 8000  # enough to rank optima, and to get within a few steps of one
_LEAST_STRIDE, _LONGEST_STRIDE = 3, 32  # below, a sample saves little; above, other costs rule
_WIDENING = 4  # halves a sample's standard errors
_SEEN_WITHIN = 0.2  # the standard error of a log lengthscale that can be said to be seen


class Candidate(NamedTuple):
    """The end of a rough descent."""

    start: NDArray
    point: Point  # of the search's sample, if it has one
    trace: list[float]
    path: Sequence[Point] = ()  # the points on the way, with the start's details to save memory


class Search:
    """The search for one model's optimum, on a plan that follows the kernel's geometry."""

    objective: Objective
    sample: Objective | None
    measured: Curvature | None = None  # the last on the sample
    whitening: NDArray | None = None  # a pilot's guess of the estimates' errors
    nearby: Point | None = None  # a rough optimum, whose state starts any iteration

    def __init__(
        self,
        problem: Problem,
        monitor: Monitor,
        planned: Kernel,
        plan: Plan | None = None,
        stride: int | None = None,
    ) -> None:
        self.problem, self.monitor, self.plateaus = problem, monitor, problem.plateaus()
        self.effort = problem.effort
        if size := len(self.plateaus.lengths):
            compile_lbfgs_meanwhile(size)
        usual_stride = min(len(problem.data.y) // _SAMPLED_ROWS, _LONGEST_STRIDE)
        self.stride = usual_stride if stride is None else stride
        self._use(planned, plan or plan_while_compiling(problem, planned))

    def with_kernel(self, kernel: Kernel) -> "Search":
        """The search for another kernel, on the same plan so that their losses compare."""
        return Search(
            self.problem.with_kernel(kernel), self.monitor, self.planned, self.plan, self.stride
        )

    @property
    def rough(self) -> Objective:
        """The objective of the rough descents."""
        return self.sample or self.objective.roughened()

    @property
    def _rough_gain(self) -> float:
        return _ROUGH_GAIN * float(self.rough.weight)

    def explore(self, given: list[NDArray], ladders: list[starts.Ladder]) -> Candidate:
        """The best optimum below the given starts and the best of each ladder."""
        ranked = [starts.usable(self.rough, given), *(own.points(self.rough) for own in ladders)]
        tried = None if self.objective.rows <= _EVERY_START_UP_TO else 1
        points = sorted((p for own in ranked for p in own[:tried]), key=lambda point: point.loss)
        if not points:
            raise ValueError(
                "The log-likelihood or its gradient is not finite at any starting point: "
                f"{self.problem.inference.failure}. Check that the kernel is positive definite, "
                "and differentiable at zero distance."
            )
        found = [self.roughly(points[0])]
        for point in points[1:]:
            optima = [candidate.point for candidate in found]
            # Where steps are dear, a descent that joins another's path is taken to follow it.
            dear = tried is not None and not self.problem.inference.closed_form
            known = optima + [step for other in found for step in other.path if dear]
            found.append(self.roughly(point, min(other.loss for other in optima), known))
        # Starts that reach the same optimum differ by rounding, which should not pick the winner.
        least = min(candidate.point.loss for candidate in found) + self._rough_gain
        return next(candidate for candidate in found if candidate.point.loss <= least)

    def roughly(
        self, start: Point, to_beat: float = np.inf, known: Sequence[Point] = ()
    ) -> Candidate:
        """Get near the optimum below a start, unless it is known or will not beat some loss."""
        point, losses, path = start, [start.loss], []
        steps = descend(self.rough, self.plateaus, start, self._rough_gain, self.whitening)
        for point in itertools.islice(steps, self.effort.max_steps):
            losses.append(point.loss)
            path.append(point._replace(details=start.details))
            self._report(point, on_all_rows=self.sample is None)
            recent = losses[-_HOPELESS_STEPS - 1 :]
            deficit, gained = point.loss - to_beat, recent[0] - point.loss
            if len(recent) > _HOPELESS_STEPS and gained < _HOPELESS_SHARE * deficit:
                break
            if deficit > 0 and any(self._are_near(point, optimum) for optimum in known):
                break
        return Candidate(start.theta, point, [-loss for loss in losses], path)

    def widened_sample(self, candidate: Candidate) -> bool:
        """Take a larger sample, if this one sees no lengthscale at all, as in heavy noise."""
        if self.sample is None:
            return False
        if self.sees_a_length(self._sample_curvature(candidate), self.stride):
            return False
        self.stride //= _WIDENING
        self._use(self.planned, self.plan)
        return True

    def sees_a_length(self, curvature: Curvature, stride: int = 1) -> bool:
        """Whether one in so many rows pins down some lengthscale, if the kernel learns any."""
        errors = np.linalg.norm(curvature.whitening, axis=1)[self.plateaus.lengths]
        return not len(errors) or bool(errors.min() * np.sqrt(stride) < _SEEN_WITHIN)

    def _sample_curvature(self, candidate: Candidate) -> Curvature:
        point = candidate.point
        if self.measured is None or self.measured.theta is not point.theta:
            self.measured = Curvature.at(self.rough, point, self.plateaus.settled(point.theta))
        return self.measured

    def errors_near(self, candidate: Candidate) -> NDArray:
        """W such that W Wᵀ is the covariance of the estimates, at a rough optimum."""
        point = self.objective.evaluate(candidate.point.theta, candidate.point)
        return Curvature.at(self.objective, point, self.plateaus.settled(point.theta)).whitening

    def with_neighbors_for(self, candidate: Candidate) -> Candidate:
        """Choose neighbours to suit a rough optimum, and move it to suit them."""
        for _ in range(_MOST_REPLANS):
            if not self._replanned(candidate.point.theta):
                break
            moved = self.explore([candidate.point.theta], [])
            candidate = Candidate(candidate.start, moved.point, candidate.trace[:-1] + moved.trace)
        return candidate

    def finish(self, candidate: Candidate, trusted: Sequence[NDArray] = ()) -> "Found":
        """From a rough optimum to the estimates. `trusted` starts may beat what a sample found."""
        theta, trace, whitening = candidate.point.theta, candidate.trace[:-1], self.whitening
        self.nearby = candidate.point
        if self.effort.optimizer is not None:  # it is shown the way, and goes there itself
            theta, trace = candidate.start, []
        elif self.sample is not None:
            trace, whitening = [], self._sample_curvature(candidate).whitening
        others = trusted if self.sample is not None else ()
        return Found(self, self._optimum([*others, theta], trace, whitening))

    def resume(self, theta: NDArray) -> "Found":
        """The optimum, from one start that is near it."""
        return Found(self, self._optimum([theta], [], None))

    def correct(self, outcome: Outcome, however_little: bool) -> "Found | None":
        """The optimum, from another solver's; None if chance alone would put it further away."""
        if outcome.curvature is None:
            return None
        theta, whitening = outcome.point.theta, outcome.curvature.whitening
        point = self.objective.evaluate(theta)
        # Twice Newton's gain is the squared distance in standard errors, of which chance gives p.
        shifts = point.gradient @ whitening
        if not np.isfinite(point.loss) or not (however_little or shifts @ shifts > len(theta)):
            return None
        return Found(self, self._optimum([theta], outcome.trace[:-1], whitening))

    def _optimum(
        self, thetas: list[NDArray], trace: list[float], whitening: NDArray | None
    ) -> Outcome:
        outcome = self._minimized(thetas, trace, whitening)
        for _ in range(_MOST_REPLANS):
            if not self._replanned(outcome.point.theta):
                break
            whitening = outcome.curvature and outcome.curvature.whitening
            outcome = self._minimized([outcome.point.theta], outcome.trace[:-1], whitening)
        return self._off_the_flat(outcome)

    def _off_the_flat(self, outcome: Outcome) -> Outcome:
        """Far below the spacing of the sites a lengthscale has no slope, so try longer ones."""
        if outcome.status is not Status.CONVERGED or outcome.curvature is None:
            return outcome
        theta, flat = outcome.point.theta, outcome.curvature.undetermined
        # A longer one than is typical may be undetermined too, but only along a ridge.
        flat &= theta < self.problem.theta(self.problem.scaled())
        if not np.any(flat & self.plateaus.lengths):
            return outcome
        ladders = [
            starts.Ladder([np.where(flat, start, theta) for start in ladder.thetas], None)
            for ladder in starts.ladders(self.problem)
        ]
        found = self.explore([theta], ladders).point.theta
        if self.objective.evaluate(found).loss > outcome.point.loss - _ROUGH_GAIN:
            return outcome
        return self._minimized([found], outcome.trace, None)

    def _minimized(
        self, thetas: list[NDArray], trace: list[float], whitening: NDArray | None
    ) -> Outcome:
        points = starts.usable(self.objective, thetas, self.nearby)
        self.nearby = None
        if not points:
            raise ValueError(f"The log-likelihood is not finite: {self.problem.inference.failure}.")
        effort = self.effort._replace(max_steps=self.effort.max_steps - len(trace))
        report = functools.partial(self._report, on_all_rows=True)
        outcome = minimize(self.objective, self.plateaus, points[0], effort, report, whitening)
        return outcome._replace(trace=trace + outcome.trace)

    def _are_near(self, point: Point, other: Point) -> bool:
        thetas = np.stack([point.theta, other.theta])
        if abs(point.loss - other.loss) < 1:  # two places on one plateau are then the same
            thetas = np.clip(thetas, self.plateaus.small_below, self.plateaus.long_above)
        return bool(np.ptp(thetas, axis=0).max(initial=0) < _SAME_BASIN)

    def _use(self, planned: Kernel, plan: Plan | None = None) -> None:
        vars(self).update(plan=None, objective=None, sample=None)  # free the old plan first
        self.planned, self.plan = planned, plan or self.problem.plan(planned)
        self.objective = self.problem.objective(self.plan)
        self.sample = self.objective.sample(self.stride) if self.stride >= _LEAST_STRIDE else None

    def _replanned(self, theta: NDArray) -> bool:
        """Plan again, if the kernel has outgrown the plan or now has many better neighbours."""
        kernel, X = self.problem.model_at(theta).kernel, self.problem.data.X
        if not self.plan.suits(kernel):
            self._use(kernel)
            return True
        if not self.problem.solver.uses_geometry():
            return False
        if not nearness.differ(*(nearness.sample_neighbors(X, k) for k in (self.planned, kernel))):
            return False
        before, planned = self.objective.evaluate(theta).loss, self.planned
        self._use(kernel)
        # Neighbours for a chance estimate would hide what shows it to be wrong.
        if self.objective.evaluate(theta).loss <= before:
            return True
        self._use(planned)
        return False

    def _report(self, point: Point, on_all_rows: bool) -> None:
        if on_all_rows:
            outcome = Outcome(point, None, Status.INTERRUPTED, [-point.loss])
            self.monitor.offer(
                point.loss, functools.partial(record_of, self.problem, outcome, self.planned)
            )
        self.monitor.step()


class Found(NamedTuple):
    """The end of a search."""

    search: Search
    outcome: Outcome

    def record(self) -> Record:
        """In natural units."""
        search = self.search
        return record_of(search.problem, self.outcome, search.planned).with_plans(search.plan)
