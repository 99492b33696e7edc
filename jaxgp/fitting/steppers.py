"""Sequences of trial points: L-BFGS, and any optax optimiser.

The loops run on the host, so the objective is compiled once however it is driven. A
stepper ends when it sees no more to gain; `descent` decides whether it is right.
"""

import functools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import equinox as eqx
import jax
import numpy as np
from jax import Array
from numpy.typing import NDArray

from jaxgp.aliases import AnyArray, Numeric, PyTree
from jaxgp.fitting.objective import Objective, Point
from jaxgp.linalg.stored import stored_jit
from jaxgp.optimize import lbfgs as machine
from jaxgp.runtime.buckets import bucket, pad_rows
from jaxgp.runtime.host import host_float64
from jaxgp.runtime.native import in_background, interrupts_deferred

if TYPE_CHECKING:
    import optax

Stepper = Callable[[Point, NDArray | None], Iterator[Point]]
type _Iterate = tuple[AnyArray, PyTree]

_start: Callable[..., machine.State] = stored_jit(machine.start)
_advance_lbfgs: Callable[..., machine.State] = stored_jit(machine.advance)

_PADDED_PARAMETERS = 32  # so that L-BFGS compiles once for all ordinary models
_PATIENCE = 20  # steps, over which slow progress is judged
_SLOW_GAIN = 100  # in tolerances; less than this over so many steps is slow
_FIRST_WINDOW = 3  # steps that gain less than the tolerance make a pause; it doubles after each


def compile_lbfgs_meanwhile(size: int) -> None:
    """Compile it on another core, while the objective compiles on this one."""
    _compile_in_background(bucket(size, _PADDED_PARAMETERS))


@functools.cache
def _compile_in_background(size: int) -> None:
    def advance() -> None:
        zeros = np.zeros(size)
        with host_float64():
            result = machine.Evaluation(*jax.device_put((zeros, np.zeros(()), zeros)))
            _advance_lbfgs(_start(zeros), result, np.zeros(()), _padded_whitening(None, size))

    in_background(advance)


def _padded_whitening(matrix: NDArray | None, size: int) -> machine.Whitening:
    padded = np.eye(size)
    if matrix is not None:
        padded[: len(matrix), : len(matrix)] = matrix
    parts = padded, np.linalg.inv(padded), np.array(matrix is not None)
    return machine.Whitening(*jax.device_put(parts))


def lbfgs(objective: Objective, tolerance: float) -> Stepper:
    """L-BFGS, in whitened coordinates if they are given."""

    def steps(point: Point, whitening: NDArray | None) -> Iterator[Point]:
        count = len(point.theta)
        size = bucket(count, _PADDED_PARAMETERS)
        basis = _padded_whitening(whitening, size)
        state, result = _start(pad_rows(point.theta, size, 0)), point
        tried: list[Point] = []
        while True:
            theta, gradient = (pad_rows(part, size, 0) for part in (result.theta, result.gradient))
            evaluation = machine.Evaluation(
                *jax.device_put((theta, np.array(result.loss), gradient))
            )
            state = _advance_lbfgs(state, evaluation, np.array(tolerance), basis)
            seen = jax.device_get(state._replace(memory=()))
            if seen.point.loss < point.loss:
                point, tried = next(p for p in tried if p.loss == seen.point.loss), []
                yield point
            if not seen.running:
                return
            tried.append(
                result := objective.evaluate(np.asarray(machine.trial(seen))[:count], point)
            )

    return steps


def from_optax(
    optimizer: "optax.GradientTransformation",
    objective: Objective,
    tolerance: float,
    batch_size: int | None,
) -> Stepper:
    """Run an optax optimiser on the loss per observation, pausing whenever it levels off.

    With minibatches, a step is one pass's worth of them, followed by a full evaluation.
    """
    # A pause keeps the optimiser's state, and so its schedule.
    progress: tuple[Point, PyTree, int] | None = None
    shortest_window = _FIRST_WINDOW

    def steps(start: Point, whitening: NDArray | None) -> Iterator[Point]:
        nonlocal progress, shortest_window
        point, state, count = progress or (start, optimizer.init(jax.numpy.asarray(start.theta)), 0)
        # Being resumed shows that the last pause came too early, as in a warm-up.
        windows = [
            (shortest_window, tolerance),
            (max(shortest_window, _PATIENCE), _SLOW_GAIN * tolerance),
        ]
        losses, shortest_window = [point.loss], 2 * shortest_window
        while np.isfinite(point.loss):
            with interrupts_deferred():
                arguments = objective, jax.tree.map(np.asarray, point), state, np.asarray(count)
                theta, state = jax.block_until_ready(_advance(optimizer, *arguments, batch_size))
            # An optimiser that accumulates gradients stands still in between.
            if not np.array_equal(theta, point.theta):
                point = objective.evaluate(np.asarray(theta), point)
                losses.append(point.loss)
            count += 1
            progress = point, state, count
            yield point
            if any(
                len(losses) >= size and max(losses[-size:]) - min(losses[-size:]) < gain
                for size, gain in windows
            ):
                return
            if batch_size and len(losses) - np.argmin(losses) > _PATIENCE:
                return

    return steps


@eqx.filter_jit
def _advance(
    optimizer: "optax.GradientTransformation",
    objective: Objective,
    point: Point,
    state: PyTree,
    count: NDArray,
    batch_size: int | None,
) -> _Iterate:
    """The next parameters and state."""
    import optax

    transform, rows = optax.with_extra_args_support(optimizer), objective.count

    def update(
        objective: Objective,
        theta: AnyArray,
        loss: Numeric,
        gradient: AnyArray,
        state: PyTree,
    ) -> _Iterate:
        change, state = transform.update(
            gradient / rows,
            state,
            theta,
            value=loss / rows,
            grad=gradient / rows,
            value_fn=lambda theta, information_fn=None: objective.loss(theta)[0] / rows,
            information_fn=lambda theta: objective.information(theta) / rows,
        )
        return theta + change, state

    if batch_size is None:
        return update(objective, point.theta, point.loss, point.gradient, state)

    def on_batch(carry: _Iterate, key: Array) -> tuple[_Iterate, None]:
        theta, state = carry
        batch = objective.minibatch(key, batch_size, point.details.coefficients)
        (loss, _), gradient = jax.value_and_grad(batch.loss, has_aux=True)(theta)
        return update(batch, theta, loss, gradient, state), None

    keys = jax.random.split(jax.random.key(count), -(-len(objective.data.y) // batch_size))
    first: _Iterate = point.theta, state
    return jax.lax.scan(on_batch, first, keys)[0]
