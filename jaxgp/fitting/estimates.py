"""From the end of a search to estimates and standard errors in natural units."""

from itertools import compress

import numpy as np
from numpy.typing import NDArray

from jaxgp.fitting.convergence import Curvature, Status
from jaxgp.fitting.descent import Outcome
from jaxgp.fitting.problem import Problem
from jaxgp.fitting.record import Record
from jaxgp.kernels import Kernel
from jaxgp.parameters import leaves, replace_leaves


def record_of(problem: Problem, outcome: Outcome, planned: Kernel) -> Record:
    """The record of an outcome that was found on a plan for this kernel."""
    point, curvature, space, trend = outcome.point, outcome.curvature, problem.space, problem.trend
    theta, details = point.theta, point.details
    searched, own = len(space.low), len(trend.rebuild.low)
    whitening = np.full((len(theta), 1), np.nan)
    undetermined = levelling = np.zeros(len(theta), bool)
    if curvature is not None:
        whitening, undetermined = curvature.whitening, curvature.undetermined
        levelling = curvature.levelling_off(point)
    if details.information is None:
        root = np.nan_to_num(whitening[searched:]) * problem.coefficient_unit
        covariance = root @ root.T
    else:
        covariance = np.linalg.inv(details.information)
    solution, root = trend.solution(np.asarray(details.coefficients), covariance)
    held_root, endless = None, np.zeros(len(solution), bool)
    if details.information is None and curvature is not None and len(solution):
        held_root, endless = _with_the_rest_held(problem, curvature)
    model = replace_leaves(problem.model_at(theta), trend.rebuild.split(solution[:own]))

    spread = np.where(undetermined, np.nan, np.linalg.norm(whitening, axis=1))[:searched]
    log_likelihood = -point.loss - float(details.log_prior)
    if details.log_likelihood is not None:  # the curvature is then no information
        log_likelihood, spread = float(details.log_likelihood), np.nan * spread
    errors = space.split(spread * space.stretch(theta[:searched]))
    errors |= trend.rebuild.split(np.linalg.norm(root[:own], axis=1))
    learned = [leaf for leaf in leaves(model) if leaf.place in errors]
    labels = np.array([name for leaf in problem.searched for name in leaf.labels()], object)
    plateaus = problem.plateaus()
    irrelevant = plateaus.at_infinity(theta) | (plateaus.are_long(theta) & undetermined & levelling)
    at_limit = undetermined & levelling | irrelevant | plateaus.settled(theta)
    return Record(
        model=model,
        log_likelihood=log_likelihood,
        log_prior=float(details.log_prior),
        status=_status(problem, outcome),
        standard_errors={leaf.path: errors[leaf.place] for leaf in learned},
        coefficients=solution[own:],
        trend_paths=tuple(leaf.path for leaf in learned if leaf.place not in space.places),
        trend_root=root,
        at_limit=(
            *labels[at_limit[:searched]],
            *compress(problem.data.covariate_labels, endless[own:]),
        ),
        trace=np.array(outcome.trace),
        solver=problem.solver,
        planned=planned,
        data=problem.data,
        goal=problem.goal,
        irrelevant=tuple(labels[irrelevant[:searched]]),
        held_root=held_root,
    )


def _with_the_rest_held(problem: Problem, curvature: Curvature) -> tuple[NDArray, NDArray]:
    """A root of the searched coefficients' covariance, and which have no finite estimate.

    A rare event's intercept trades off against the kernel's variance. Its whole error, with that
    variance held, would inflate every predicted probability.
    """
    block = curvature.among(slice(len(problem.space.low), None))
    columns = problem.coefficient_unit * np.linalg.solve(problem.trend.triangle, block.whitening)
    flat = block.flat_directions
    endless = np.linalg.norm(columns[:, flat], axis=1) > 10 * np.linalg.norm(
        columns[:, ~flat], axis=1
    )
    return np.where(flat, 0.0, columns), endless


def _status(problem: Problem, outcome: Outcome) -> Status:
    """The search's own, unless the data have no optimum to find."""
    if len(outcome.point.theta) and problem.model.likelihood.at_edge(problem.data.y):
        return Status.AT_EDGE
    left_out = problem.inference.left_out(outcome.point.details.state)
    if left_out is not None and outcome.status is Status.CONVERGED:
        mean, variance = (np.asarray(part)[: len(problem.data.y)] for part in left_out)
        if problem.model.likelihood.overshoots(problem.data.y, mean, variance):
            return Status.MISFIT
    return Status.DEGENERATE if problem.trend.exact and problem.searched else outcome.status
