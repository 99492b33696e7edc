"""The default solver's check of itself: what a better one would gain, to fit and to predict.

Nearest neighbours are enough for quiet data in few inputs. They cannot average noise over many
rows, or follow a smooth function of many inputs.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from jaxgp.fitting import starts
from jaxgp.fitting.convergence import Status
from jaxgp.fitting.defaults import FEW_INPUTS, approximate_solver
from jaxgp.fitting.probes import Probes
from jaxgp.fitting.record import Record
from jaxgp.fitting.search import Found, Search
from jaxgp.kernels import Kernel
from jaxgp.runtime.host import host_float64
from jaxgp.solvers import Exact, Kalman, Plan, Solver, Vecchia
from jaxgp.solvers.contract import Unsupported

_CHEAP_EXACT, _LARGEST_EXACT = 4096, 8192  # rows: a factorisation of under a second, or of a few
_LARGEST_BASIS = 2**27  # rows times inducing points: 1 GiB
_FITTED_BASIS = 128  # inducing points; a gradient then costs a few times the plain one

# The least ratios of error that are worth removing by a cheap remedy, by a dear one, and by
# fitting again: the estimates suffer far less from lost information than predictions do.
_WORTH_LITTLE, _WORTH_MUCH, _WORTH_A_REFIT = 1.01, 1.04, 1.1
_WORTH_A_LONG_REFIT = 1.25  # of many rows in many inputs, whose search takes hundreds of steps

_MOSTLY = 0.5  # of the variance of y

# From the cheapest: neighbours for each new point, and then those with inducing points as well.
_NEIGHBORS = 64, 96, 128
_IN_FEW_INPUTS = (64, 128), (64, 512), (256, 512)
_IN_MANY_INPUTS = (256, 0), (256, 512)  # many inputs dilute a basis


class Choice(NamedTuple):
    """A solver, its plan if that has been made, and the error to expect of its predictions."""

    solver: Solver
    plan: Plan | None
    error: float


def self_checked(found: Found, reconsider: Callable[[Found], Found] | None = None) -> Record:
    """The record of a default fit, with a better solver wherever that would make a difference.

    After a better solver has moved the estimates, `reconsider` may change the model as well.
    """
    fit, problem = found.record(), found.search.problem
    if fit.solver.is_exact or problem.effort.mesh is not None:
        return fit
    # Only a likelihood's curvature says what is worth a refit.
    plain = problem.effort.optimizer is None and problem.goal.objective == "likelihood"
    may_refit = plain and fit.status is not Status.MAX_STEPS
    if may_refit and (exact := _by_kalman(found, fit)):
        return exact.record()
    if not problem.inference.closed_form:
        return fit
    probes = Probes.of(fit)
    if may_refit and (moved := _refitted(found, fit, probes)):
        fit = (reconsider(moved) if reconsider else moved).record()
        probes = Probes.of(fit)
    if fit.solver.is_exact:
        return fit
    choice, least_error = _for_predictions(fit, probes)
    predictor = None if choice.solver == fit.solver else choice.solver
    excess = choice.error / least_error - 1
    checked = dataclasses.replace(fit, predictor=predictor, excess_error=excess)
    return checked.with_plans(fit.plan, choice.plan if predictor else None)


def excess_error(fit: Record) -> float | None:
    """By what share the error of a fit's predictions is estimated to exceed the exact GP's."""
    if fit.excess_error is not None or not fit.inference_method.closed_form:
        return fit.excess_error
    with host_float64():
        _, least_error = _for_predictions(fit, probes := Probes.of(fit))
        return max(probes.error_of(fit.prediction_plan) / least_error - 1, 0.0)


def kept_predictor(fit: Record, rows: int) -> Solver | None:
    """A fit's predictor once it has so many rows: the dearest that the check would allow them."""
    if fit.predictor != Exact() or rows <= _LARGEST_EXACT:
        return fit.predictor
    inputs = fit.data.X.shape[1]
    return [None, *_dearer(approximate_solver(fit.model, inputs), rows, inputs)][-1]


def _by_kalman(found: Found, fit: Record) -> Found | None:
    """The exact optimum of a series, from the approximate one, which has spared it most steps."""
    (rows, inputs), kernel, solver = fit.data.X.shape, fit.model.kernel, Kalman()
    if inputs > 1 or fit.model.likelihood.as_several() or not solver.affords(kernel, rows):
        return None
    problem = found.search.problem._replace(solver=solver, any_smoothness=False)
    with contextlib.suppress(Unsupported):  # the cycle may yet turn out too sharp
        return Search(problem, found.search.monitor, kernel).correct(found.outcome, True)
    return None


def _refitted(found: Found, fit: Record, probes: Probes) -> Found | None:
    """The optimum by a solver that keeps much that neighbours lose, if one is cheap enough."""
    problem, rows = found.search.problem, len(fit.data.y)
    usual, large = probes.error_from_nearest(_NEIGHBORS[0]), probes.error_from_large_set

    def search_with(solver: Solver, kernel: Kernel, plan: Plan | None = None) -> Search:
        return Search(problem._replace(solver=solver), found.search.monitor, kernel, plan)

    # A basis costs by the pair, and blocks share their pairs, in any number of inputs.
    basis = dataclasses.replace(approximate_solver(fit.model, 1), inducing=_FITTED_BASIS)
    affordable = rows * _FITTED_BASIS <= _LARGEST_BASIS
    if not problem.searched or fit.solver == basis:
        return None
    if affordable and _may_have_missed_the_signal(found, probes):
        # The estimates are then chance, and say nothing of what is lost, or of the geometry.
        search = search_with(basis, problem.scaled().kernel)
        start = search.explore([found.outcome.point.theta], starts.ladders(problem))
        return search.finish(search.with_neighbors_for(start))
    long = rows > _CHEAP_EXACT and fit.data.X.shape[1] > FEW_INPUTS
    if not usual > large * (_WORTH_A_LONG_REFIT if long else _WORTH_A_REFIT):
        return None
    if affordable:
        choice = _measured(basis, fit, probes)
        if choice.error < min(usual / _WORTH_A_REFIT, large * _WORTH_A_REFIT):
            return search_with(basis, fit.planned, choice.plan).correct(found.outcome, True)
    # An exact fit is dear, so it must first show that it would move the estimates.
    return (
        search_with(Exact(), fit.planned).correct(found.outcome, False)
        if rows <= _CHEAP_EXACT
        else None
    )


def _may_have_missed_the_signal(found: Found, probes: Probes) -> bool:
    """Whether neighbours explain little of y, and show no lengthscale clearly."""
    search, curvature = found.search, found.outcome.curvature
    unexplained = probes.error_from_nearest(_NEIGHBORS[0]) ** 2 + probes.typical_noise
    mostly_noise = unexplained > _MOSTLY * search.problem.trend.variance
    return mostly_noise and curvature is not None and not search.sees_a_length(curvature)


def _for_predictions(fit: Record, probes: Probes) -> tuple[Choice, float]:
    """The cheapest solver that is nearly as good as any, and the least error that was seen."""
    rows, inputs = fit.data.X.shape
    first, least = approximate_solver(fit.model, inputs), probes.error_from_large_set
    margin = _WORTH_LITTLE if rows <= _CHEAP_EXACT else _WORTH_MUCH
    choices = [Choice(first, None, probes.error_from_nearest(_NEIGHBORS[0]))]
    for count in _NEIGHBORS[1:]:
        wider = dataclasses.replace(first, prediction_neighbors=count)
        choices.append(Choice(wider, None, probes.error_from_nearest(count)))
    for solver in _dearer(first, rows, inputs) if choices[-1].error > least * margin else ():
        if solver == Exact():  # none is better, so it need not be measured
            return Choice(solver, None, least), least
        choices.append(_measured(solver, fit, probes))
        # A remedy that adds little to the last, and matches the large set, leaves little more.
        if max(choices[-2].error / choices[-1].error, choices[-1].error / least) <= margin:
            break
    best = min(choice.error for choice in choices)
    least = min(least, best)
    return next(c for c in choices if c.error <= max(least * margin, best)), least


def _dearer(first: Vecchia, rows: int, inputs: int) -> Iterator[Solver]:
    """The remedies that the rows can afford, from the cheapest."""
    ladder = _IN_FEW_INPUTS if inputs <= FEW_INPUTS else _IN_MANY_INPUTS
    affordable = ((m, k if rows * k <= _LARGEST_BASIS else 0) for m, k in ladder)
    for neighbors, inducing in dict.fromkeys(affordable) if rows > _CHEAP_EXACT else ():
        if inducing or neighbors > _NEIGHBORS[-1]:
            wider = neighbors if neighbors > _NEIGHBORS[0] else None
            yield dataclasses.replace(first, prediction_neighbors=wider, inducing=inducing)
    if rows <= _LARGEST_EXACT:
        yield Exact()


def _measured(solver: Solver, fit: Record, probes: Probes) -> Choice:
    plan = fit.plan if solver == fit.solver else fit.plan_of(solver)
    return Choice(solver, plan, float(np.nan_to_num(probes.error_of(plan), nan=np.inf)))
