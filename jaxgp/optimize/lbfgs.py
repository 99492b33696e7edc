"""L-BFGS as a machine that asks for one evaluation at a time.

`trial` says where to evaluate the loss, and `advance` takes the result. So a compiled loop and one
on the host share every rule, and neither compiles the loss twice, as a line search that called it
would. The direction is optax's, and a step must meet the weak Wolfe conditions:

    loss(θ + t d) ≤ loss(θ) + c₁ t ∇loss(θ) · d,        ∇loss(θ + t d) · d ≥ c₂ ∇loss(θ) · d

It stops when the last step gained little and the next promises less than the tolerance.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxgp.aliases import Tree

LONGEST_STRIDE = 3.0  # longer ones in log parameters land on plateaus, where gradients vanish

_MEMORY = 30  # steps; a long memory costs little beside one evaluation
_SUFFICIENT_DECREASE, _SUFFICIENT_FLATTENING = 1e-4, 0.9  # the usual c₁ and c₂
_MOST_TRIALS = 12  # for one step
_EXTRAPOLATION = 4  # the most that one trial lengthens a step that was too short
_BACKTRACKING = 0.1, 0.5  # the shares of a failed step between which the next trial lies
_LITTLE_GAIN = 100  # in tolerances; after a greater gain, the next promise is not yet believed
_ROUNDING = 100  # in units in the last place of the loss; no smaller gain can be seen


class Evaluation(NamedTuple):
    """The loss, infinite where it cannot be computed, and its gradient at a (p,) vector."""

    theta: Array
    loss: Array
    gradient: Array


class Whitening(NamedTuple):
    """A (p, p) matrix W such that W Wᵀ is about the inverse Hessian, and W⁻¹."""

    matrix: Array
    inverse: Array
    measured: Array  # if so, the first step is Newton's; otherwise it has a length of at most 1


class LineSearch(NamedTuple):
    """The state of one step."""

    direction: Array
    length: Array  # of the next trial
    too_long: Array  # the least length that failed
    trials: Array
    best: Evaluation


class State(NamedTuple):
    """Where the search stands."""

    point: Evaluation
    line: LineSearch
    memory: tuple[Array, ...]
    promised: Array  # the gain that the quadratic model expects of the next step
    steps: Array  # -1 until the start has been evaluated
    running: Array


def start(theta: Array) -> State:
    """The state whose first trial is at `theta`."""
    infinity, zeros = jnp.full((), jnp.inf, theta.dtype), jnp.zeros_like(theta)
    point, count = Evaluation(theta, infinity, zeros), jnp.zeros((), jnp.int32)
    line = LineSearch(zeros, jnp.ones_like(infinity), infinity, count, point)
    return State(point, line, tuple(_optax().init(theta)), infinity, count - 1, jnp.array(True))


def trial(state: State) -> Array:
    """Where the loss is to be evaluated next."""
    return state.point.theta + state.line.length * state.line.direction


def least_visible_gain(loss: Array) -> Array:
    """The tolerance below which rounding takes over."""
    return _ROUNDING * jnp.finfo(loss.dtype).eps * (jnp.abs(loss) + 1)


def advance(
    state: State, result: Evaluation, tolerance: float | Array, whitening: Whitening | None = None
) -> State:
    """The state after the evaluation at `trial(state)`."""
    usable = jnp.isfinite(result.loss) & jnp.isfinite(result.gradient).all()
    result = result._replace(loss=jnp.where(usable, result.loss, jnp.inf))
    tolerance = jnp.maximum(tolerance, least_visible_gain(result.loss.clip(max=state.point.loss)))
    line, finished = _searched(state.point, state.line, result, tolerance)
    stepped = _aimed(state, line.best, tolerance, whitening)
    waiting = state._replace(line=line, running=~finished)
    return _select(finished & (line.best.loss < state.point.loss), stepped, waiting)


def _searched(
    point: Evaluation, line: LineSearch, result: Evaluation, tolerance: Array
) -> tuple[LineSearch, Array]:
    """The line search after one more trial, and whether it is over."""
    slope, length = _dot(point.gradient, line.direction), line.length
    longest, found_before = _longest(line.direction), line.best.loss < point.loss
    enough = point.loss + _SUFFICIENT_DECREASE * length * slope
    lower = result.loss < jnp.minimum(line.best.loss, enough)
    flattened = _dot(result.gradient, line.direction) >= _SUFFICIENT_FLATTENING * slope
    finished = jnp.where(
        lower, flattened | (length >= longest), found_before | (-length * slope < tolerance)
    )
    longer = jnp.minimum(
        jnp.minimum(_EXTRAPOLATION * length, (length + line.too_long) / 2), longest
    )
    # The minimum of the parabola through what is known, kept from either extreme.
    excess = result.loss - point.loss - length * slope
    shorter = length * jnp.clip(-0.5 * length * slope / excess, *_BACKTRACKING)
    following = LineSearch(
        direction=line.direction,
        length=jnp.where(lower, longer, shorter),
        too_long=jnp.where(lower, line.too_long, length),
        trials=line.trials + 1,
        best=_select(lower, result, line.best),
    )
    return following, finished | (following.trials >= _MOST_TRIALS)


def _aimed(state: State, point: Evaluation, tolerance: Array, whitening: Whitening | None) -> State:
    """The state at a newly accepted point, with the direction of the next step."""
    first = state.steps < 0
    if whitening is None:
        ascent, memory = _direction(point.gradient, state.memory, point.theta)
    else:
        gradient = _dot(point.gradient[None], whitening.matrix.T)
        place = _dot(point.theta[None], whitening.inverse)
        ascent, memory = _direction(gradient, state.memory, place)
        ascent = _dot(
            jnp.where(first & whitening.measured, gradient, ascent)[None], whitening.matrix
        )
    promised, gained = _dot(point.gradient, ascent) / 2, state.point.loss - point.loss

    # A parameter that runs off along a plateau should not hold the others back.
    clipped = ascent.clip(-LONGEST_STRIDE, LONGEST_STRIDE)
    direction = -jnp.where(~first & (_dot(point.gradient, clipped) > promised), clipped, ascent)
    length, unbounded = jnp.minimum(1, _longest(direction)), jnp.full_like(promised, jnp.inf)
    line = LineSearch(direction, length, unbounded, 0 * state.line.trials, point)
    running = (promised > 0) & ((promised >= tolerance) | (gained >= _LITTLE_GAIN * tolerance))
    return State(point, line, memory, promised, state.steps + 1, running)


def _optax() -> Any:
    import optax  # which a stored program does not need

    return optax.scale_by_lbfgs(memory_size=_MEMORY)


def _direction(gradient: Array, memory: tuple, theta: Array) -> tuple[Array, tuple]:
    kind = type(jax.eval_shape(_optax().init, theta))
    ascent, following = _optax().update(gradient, kind(*memory), theta)
    return ascent, tuple(following)


def _longest(direction: Array) -> Array:
    return LONGEST_STRIDE / jnp.max(jnp.abs(direction), initial=0)


def _dot(first: Array, second: Array) -> Array:
    return jnp.sum(first * second, axis=-1)  # an accelerator would round a matrix product


def _select(condition: Array, chosen: Tree, otherwise: Tree) -> Tree:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), chosen, otherwise)
