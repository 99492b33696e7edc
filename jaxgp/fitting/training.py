"""Fitting on inducing points by minibatches: natural gradients for the function, Adam for the rest.

Only one minibatch is on the device at a time.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from jaxgp.aliases import AnyArray
from jaxgp.fitting import starts
from jaxgp.fitting.convergence import Status
from jaxgp.fitting.descent import Outcome
from jaxgp.fitting.estimates import record_of
from jaxgp.fitting.monitor import Monitor
from jaxgp.fitting.objective import Point
from jaxgp.fitting.priors import log_density
from jaxgp.fitting.problem import Problem
from jaxgp.fitting.record import Record
from jaxgp.inference.contract import Observations
from jaxgp.inference.sparse import Belief, Projected, Pull
from jaxgp.linalg.stored import stored_jit
from jaxgp.parameters import Rebuild, cast
from jaxgp.solvers.inducing import Inducing, InducingPlan
from jaxgp.solvers.sites import Sites

_BATCH = 1024  # rows, unless a size is given
_RATE, _NATURAL_RATE = 0.07, 0.3  # at first; both fall linearly, so that the noise averages out
_LEAST_SHARE = 0.05  # of those, at the end
_STARTING_ROWS = 2048  # enough to rank the starts


class _Estimates(NamedTuple):
    """All on scales of about one."""

    theta: Any
    trend: Any
    moves: Any  # (m, d) of the inducing points, in standard deviations of the inputs


class _Batch(NamedTuple):
    data: Observations
    basis: Array
    by_row: dict[str, Array]


class _Task(NamedTuple):
    rebuild: Rebuild
    priors: dict[int, Any]
    points: Any
    spread: Any  # (1, d); zero if the points stay
    weight: Any  # how many rows each of a minibatch stands for

    def on(self, estimates: _Estimates, batch: _Batch) -> Projected:
        """The model at some estimates, with a minibatch."""
        gp, data = self.rebuild(estimates.theta), batch.data
        plan = InducingPlan(
            Sites((len(data.X), data.X.shape[1])), self.points + self.spread * estimates.moves
        )
        data = data._replace(offset=data.offset + batch.basis @ estimates.trend)
        return Projected(gp.replace(likelihood=gp.likelihood.replace(**batch.by_row)), plan, data)


def train(problem: Problem, monitor: Monitor) -> Record:
    """The record after `max_steps` minibatches."""
    import optax

    if problem.goal.reml or problem.goal.objective != "likelihood" or problem.effort.mesh:
        raise ValueError("Minibatches on inducing points take no reml, objective or mesh.")
    data, effort, trend, solver = problem.data, problem.effort, problem.trend, problem.solver
    assert isinstance(solver, Inducing)
    rows, steps, rng = len(data.y), effort.max_steps, np.random.default_rng(0)
    size = min(effort.batch_size or _BATCH, rows)
    theta, points = _start(problem, solver, rng)
    by_row, bare = problem.model.likelihood.by_row(), problem.space.model
    bare = bare.replace(likelihood=bare.likelihood.map_rows(lambda values: values[:1]))
    places = {leaf.path: leaf.place for leaf in problem.searched}
    priors = {places[path]: prior for path, prior in problem.goal.priors.items()}
    spread = problem.sites.std(axis=0, keepdims=True) * solver.learned
    task = cast(
        _Task(dataclasses.replace(problem.space, model=bare), {}, points, spread, rows / size),
        float,
    )
    task = task._replace(priors=priors)
    offset = trend.basis @ trend.ordinary + data.known_term

    def batch() -> _Batch:
        some = np.sort(rng.choice(rows, size, replace=False))
        own = Observations(*cast((data.X[some], data.y[some], offset[some]), float))
        known = {name: values[some] for name, values in by_row.items()}
        return _Batch(own, *cast((problem.coefficient_unit * trend.basis[some], known), float))

    schedule = optax.linear_schedule(1.0, _LEAST_SHARE, max(steps, 1))
    optimizer = effort.optimizer or optax.adam(lambda step: _RATE * schedule(step), b2=0.99)
    estimates = cast(_Estimates(theta, np.zeros(trend.basis.shape[1]), 0 * points), float)
    state, update, trace = optimizer.init(estimates), jax.jit(optimizer.update), []
    belief, whiteners = _first_belief(task, estimates, batch())
    for step in range(steps):
        length = np.array(_NATURAL_RATE * (1 - (1 - _LEAST_SHARE) * step / steps))
        value, slopes, belief, whiteners = _step(
            task, estimates, belief, whiteners, batch(), length
        )
        changes, state = update(slopes, state, estimates)
        estimates = jax.jit(optax.apply_updates)(estimates, changes)
        trace.append(float(value))
        so_far = functools.partial(_record, problem, task, estimates, belief, trace)
        monitor.offer(-trace[-1], functools.partial(so_far, Status.INTERRUPTED), latest=True)
        monitor.step()
    return _record(problem, task, estimates, belief, trace, Status.TRAINED)


def _record(
    problem: Problem,
    task: _Task,
    estimates: _Estimates,
    belief: Belief,
    trace: list[float],
    status: Status,
) -> Record:
    """With the bound on all the rows."""
    (theta, coefficients, moves), belief = jax.device_get((estimates, belief))
    trained = None if problem.inference.closed_form else tuple(belief)
    solver = Inducing(points=np.asarray(task.points + task.spread * moves), trained=trained)
    problem = problem._replace(solver=solver)
    theta = theta if problem.inference.closed_form else np.append(theta, coefficients)
    kernel = problem.model_at(theta).kernel
    loss, details = problem.objective(plan := problem.plan(kernel)).value(theta)
    if not np.isfinite(loss):
        raise ValueError(f"The bound is not finite after training: {problem.inference.failure}.")
    outcome = Outcome(Point(theta, loss, 0 * theta, details), None, status, [*trace, -loss])
    return record_of(problem, outcome, kernel).with_plans(plan)


def _start(problem: Problem, solver: Inducing, rng: np.random.Generator) -> tuple[NDArray, NDArray]:
    """The model's own values or a start at the data's scale, by the bound on a few rows."""
    kernel = problem.scaled().kernel
    points = np.asarray(problem.plan(kernel).require(InducingPlan, "Training").points)
    chosen = rng.permutation(len(problem.data.y)) < _STARTING_ROWS
    solver = dataclasses.replace(solver, points=points, trained=None)
    if (few := problem._replace(solver=solver).on_rows(chosen)) is None:
        return problem.space.unconstrained(problem.scaled()), points
    objective = few.objective(few.plan(kernel)).roughened()
    thetas = [few.theta(few.model), *starts.ladders(few)[0].thetas]
    best = thetas[int(np.argmin([objective.value(theta)[0] for theta in thetas]))]
    return problem.space.unconstrained(few.model_at(best)), points


@stored_jit
def _first_belief(task: _Task, estimates: _Estimates, batch: _Batch) -> tuple[Belief, Array]:
    belief = task.on(estimates, batch).first_belief(task.weight)
    return belief, belief.whiteners()


@stored_jit
def _step(
    task: _Task,
    estimates: _Estimates,
    belief: Belief,
    whiteners: Array,
    batch: _Batch,
    length: AnyArray,
) -> tuple[Array, _Estimates, Belief, Array]:
    """An estimate of the bound, the loss's gradient by row, and the next belief."""

    def bound(estimates: _Estimates) -> tuple[Array, Pull]:
        problem = task.on(estimates, batch)
        pull = jax.tree.map(lambda part: task.weight * part, problem.pull(belief, whiteners)[0])
        leaves = jax.tree.leaves(problem.gp)
        log_prior = sum(jnp.sum(log_density(p)(leaves[place])) for place, p in task.priors.items())
        return pull.value + log_prior - belief.divergence(whiteners), pull

    (value, pull), slopes = jax.value_and_grad(bound, has_aux=True)(estimates)
    slopes = jax.tree.map(lambda own: -own / (task.weight * len(batch.data.y)), slopes)
    following = task.on(estimates, batch).moved(belief, pull, length)
    # A minibatch that overflows, or that would leave no covariance, is passed over.
    usable = jnp.all(
        jnp.array([jnp.isfinite(own).all() for own in jax.tree.leaves((slopes, following))])
    )
    unchanged = jax.tree.map(jnp.zeros_like, slopes), (belief, whiteners)
    slopes, following = jax.tree.map(
        lambda a, b: jnp.where(usable, a, b), (slopes, following), unchanged
    )
    return value, slopes, *following
