"""Which searches a fit runs: from scratch for a given model, or onwards from earlier estimates."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from jaxgp.fitting import starts
from jaxgp.fitting.convergence import Status
from jaxgp.fitting.defaults import FEW_INPUTS
from jaxgp.fitting.descent import Outcome
from jaxgp.fitting.estimates import record_of
from jaxgp.fitting.monitor import Monitor
from jaxgp.fitting.problem import Problem
from jaxgp.fitting.record import Record
from jaxgp.fitting.search import Candidate, Found, Search
from jaxgp.geometry.kdtree import cut_into_cells
from jaxgp.kernels import Kernel

Stages = Callable[[Problem, Monitor], Found]

_PILOT_ROWS = 4000  # enough to see which inputs matter, and at what scale
_PATCH_ROWS = 125  # enough to show the shortest scales
_PLANNED_REACH = 0.2  # only its proportions matter, and for a sum which term is the finest


def from_scratch(given: bool) -> Stages:
    """The stages that fit a model. If it is the user's, its values are one of the starts."""

    def stages(problem: Problem, monitor: Monitor) -> Found:
        search, candidate = explored(problem, monitor, given)
        return search.finish(candidate, [problem.theta(problem.model)] if given else [])

    return stages


def onwards(coefficients: NDArray, planned: Kernel | None = None) -> Stages:
    """The stages that go on from a problem's model, on a plan for its kernel or for `planned`."""

    def stages(problem: Problem, monitor: Monitor) -> Found:
        search = Search(problem, monitor, planned or problem.model.kernel)
        return search.resume(problem.theta(problem.model, coefficients))

    return stages


def explored(problem: Problem, monitor: Monitor, given: bool) -> tuple[Search, Candidate]:
    """The best rough optimum from every start, and its search, planned to suit it."""
    if piloted := _pilot(problem, monitor, given):
        pilot, whitening = piloted
        search = Search(problem, monitor, pilot.model.kernel)
        search.whitening = whitening
        return search, search.explore([problem.theta(pilot.model, pilot.coefficients)], [])
    search = Search(problem, monitor, problem.scaled(_PLANNED_REACH).kernel)
    own = [problem.theta(problem.model)] if given else []
    ladders = starts.ladders(problem)
    while search.widened_sample(candidate := search.explore(own, ladders)):
        pass
    return search, search.with_neighbors_for(candidate)


def _pilot(problem: Problem, monitor: Monitor, given: bool) -> tuple[Record, NDArray | None] | None:
    """A rough fit to a few of the rows, where trying every start on all would be dear.

    Where each evaluation iterates, it also guesses the whole fit's errors, which spares some.
    """
    data, (rows, inputs) = problem.data, problem.data.X.shape
    # In many inputs, finding neighbours is slow until the few that matter are known.
    dear = inputs > FEW_INPUTS or not problem.inference.closed_form
    possible = problem.solver.takes_subsets() and problem.searched and problem.effort.max_steps
    if not (dear and possible and rows > 2 * _PILOT_ROWS):
        return None
    chosen = _scattered_and_in_patches(data.X, _PILOT_ROWS // 2 if inputs <= FEW_INPUTS else 0)
    if (few := problem.on_rows(chosen)) is None:
        return None
    search, candidate = explored(few, monitor.of_steps_only(), given)
    outcome = Outcome(candidate.point, None, Status.MAX_STEPS, [])
    whitening = None
    if not problem.inference.closed_form:
        whitening = search.errors_near(candidate) * np.sqrt(chosen.mean())
    return record_of(few, outcome, search.planned), whitening


def _scattered_and_in_patches(X: NDArray, in_patches: int) -> NDArray:
    """A mask of the pilot's rows. Scattered ones alone would hide the shortest scales."""
    rng = np.random.default_rng(0)
    chosen = rng.permutation(len(X)) < _PILOT_ROWS - in_patches
    if in_patches:
        order = cut_into_cells(X / np.where(np.ptp(X, axis=0) > 0, X.std(axis=0), 1), _PATCH_ROWS)
        cells = order[: len(X) - len(X) % _PATCH_ROWS].reshape(-1, _PATCH_ROWS)
        chosen[rng.choice(cells, in_patches // _PATCH_ROWS, replace=False)] = True
    return chosen
