"""The Kalman filter and smoother for one observation per step.

The model is xₜ = Aₜ xₜ₋₁ + N(0, Qₜ), observed as yₜ = hᵀxₜ + N(0, Rₜ). From the filtered moments
(m, P) of the step before, the forecast, the innovation v and the update are

    a = A m      S = A P Aᵀ + Q      v = y - hᵀa      F = hᵀS h + R      k = S h / F
    m = a + k v                      P = S - k hᵀS

and log p(y) = Σ log N(vₜ; 0, Fₜ). The smoother is the adjoint form of Durbin and Koopman, which
inverts nothing, so repeated times need no special care. Backwards from zero, with M = I - k hᵀ,

    r ← h v / F + Mᵀr      N ← h hᵀ / F + MᵀN M      x | y ~ N(a + S r, S - S N S)

and then r ← Aᵀr and N ← AᵀN A. Each recursion is a loop, or with `parallel` an associative scan
of logarithmic depth (Särkkä and García-Fernández).
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxgp.linalg.normal import normal_log_density
from jaxgp.linalg.prefixes import prefixes
from jaxgp.linalg.semidefinite import matmul
from jaxgp.linalg.varying import varying_like

_MOST_WRITTEN_OUT = 12  # states; above, a library's product is quicker, and compiles far sooner


class Steps(NamedTuple):
    """A state-space model and its data. Each field has a leading axis over time, or is one step."""

    transition: Array  # (s, s)
    shock: Array  # (s, s)
    noise: Array  # infinite where nothing is observed
    value: Array


class Forecast(NamedTuple):
    """What is known of a step before its observation, and how that observation differs."""

    mean: Array  # (s, 1)
    covariance: Array  # (s, s)
    gain: Array  # (s, 1)
    precision: Array  # of the observation
    innovation: Array


class _Moments(NamedTuple):
    mean: Array  # (s, 1)
    covariance: Array  # (s, s)


class _Adjoint(NamedTuple):
    r: Array  # (s, 1)
    N: Array  # (s, s)


class _Smoothed(NamedTuple):
    """The adjoints of a step's forecast, and the derivatives of log p(y) in its observation."""

    r: Array
    N: Array
    score: Array  # minus the first derivative
    curvature: Array  # minus the second


class _Span(NamedTuple):
    """Steps that take x to N(A x + b, C), and whose data have likelihood exp(eᵀx - xᵀJ x / 2)."""

    A: Array
    b: Array
    C: Array
    e: Array
    J: Array


class _AdjointSpan(NamedTuple):
    """Steps that take the adjoints (r', N') back to (L r' + r, L N' Lᵀ + N)."""

    L: Array
    r: Array
    N: Array


def _times(*factors: Array) -> Array:
    """A product of small matrices, written out so that XLA fuses it."""

    def pair(a: Array, b: Array) -> Array:
        if len(b) > _MOST_WRITTEN_OUT:
            return matmul(a, b)
        return functools.reduce(jnp.add, (a[:, k, None] * b[None, k] for k in range(len(b))))

    return functools.reduce(pair, factors)


def _read(readout: tuple[int, ...], matrix: Array) -> Array:
    """H matrix, where h is the row with ones at `readout`."""
    return functools.reduce(jnp.add, (matrix[k : k + 1] for k in readout))


def _column(readout: tuple[int, ...], like: Array) -> Array:
    return jnp.array([[k in readout] for k in range(len(like))], like.dtype)


def _forecast(readout: tuple[int, ...], previous: _Moments, step: Steps) -> Forecast:
    mean = _times(step.transition, previous.mean)
    covariance = _times(step.transition, previous.covariance, step.transition.T) + step.shock
    cross = _read(readout, covariance).T
    precision = 1 / (_read(readout, cross)[0, 0] + step.noise)
    innovation = step.value - _read(readout, mean)[0, 0]
    return Forecast(mean, covariance, cross * precision, precision, innovation)


def _update(readout: tuple[int, ...], forecast: Forecast) -> _Moments:
    covariance = forecast.covariance - forecast.gain * _read(readout, forecast.covariance)
    mean = forecast.mean + forecast.gain * forecast.innovation
    return _Moments(mean, (covariance + covariance.T) / 2)


def _nothing(steps: Steps) -> tuple[Array, Array]:
    return jnp.zeros_like(steps.shock[0, :, :1]), jnp.zeros_like(steps.shock[0])


def _before_each[State](states: State, reverse: bool = False) -> State:
    """From the states after each step to those before it, starting from zero."""

    def shift(x: Array) -> Array:
        zero = jnp.zeros_like(x[:1])
        return jnp.concatenate([x[1:], zero] if reverse else [zero, x[:-1]])

    return jax.tree.map(shift, states)


def _loop[State, Inputs](
    step: Callable[[State, Inputs], State], start: State, inputs: Inputs, reverse: bool = False
) -> State:
    """The state before each step."""
    start = varying_like(start, inputs)
    return jax.lax.scan(lambda state, x: (step(state, x), state), start, inputs, reverse=reverse)[1]


def _filtered(readout: tuple[int, ...], steps: Steps, parallel: bool) -> _Moments:
    """For each step, the mean and covariance of the previous state given the data up to it."""
    zero = _Moments(*_nothing(steps))
    if not parallel:
        return _loop(
            lambda state, step: _update(readout, _forecast(readout, state, step)), zero, steps
        )

    def element(step: Steps) -> _Span:
        alone, seen = _forecast(readout, zero, step), _read(readout, step.transition)
        evidence = seen.T * alone.precision
        carried = step.transition - alone.gain * seen
        return _Span(carried, *_update(readout, alone), evidence * step.value, evidence * seen)

    def compose(earlier: _Span, later: _Span) -> _Span:
        (A1, b1, C1, e1, J1), (A2, b2, C2, e2, J2) = earlier, later
        damping = _inverse(jnp.eye(len(A1), dtype=A1.dtype) + _times(C1, J2))
        ahead, back = _times(A2, damping), _times(damping, A1).T
        return _Span(
            _times(ahead, A1),
            _times(ahead, b1 + _times(C1, e2)) + b2,
            _times(ahead, C1, A2.T) + C2,
            _times(back, e2 - _times(J2, b1)) + e1,
            _times(back, J2, A1) + J1,
        )

    spans = prefixes(compose, jax.vmap(element)(steps))
    return _before_each(_Moments(spans.b, spans.C))


def _inverse(matrix: Array) -> Array:
    return 1 / matrix if len(matrix) == 1 else jnp.linalg.inv(matrix)


def _adjoint_step(
    readout: tuple[int, ...], later: _Adjoint, inputs: tuple[Array, Forecast]
) -> tuple[_Adjoint, _Smoothed]:
    """From the adjoints (r, N) of a step's filtered state to those of its forecast, and back."""
    (r, N), (transition, forecast) = later, inputs
    h = _column(readout, transition)
    weighted = _times(N, forecast.gain)
    score = forecast.precision * forecast.innovation - _times(forecast.gain.T, r)[0, 0]
    curvature = forecast.precision + _times(forecast.gain.T, weighted)[0, 0]
    r, N = r + h * score, N - h * weighted.T - weighted * h.T + curvature * h * h.T
    earlier = _Adjoint(_times(transition.T, r), _times(transition.T, N, transition))
    return earlier, _Smoothed(r, N, score, curvature)


def _adjoints(
    readout: tuple[int, ...], steps: Steps, forecasts: Forecast, parallel: bool
) -> _Smoothed:
    step, zero = functools.partial(_adjoint_step, readout), _Adjoint(*_nothing(steps))
    inputs = steps.transition, forecasts

    def element(transition: Array, forecast: Forecast) -> _AdjointSpan:
        carried = transition - forecast.gain * _read(readout, transition)
        earlier, _ = step(zero, (transition, forecast))
        return _AdjointSpan(carried.T, earlier.r, earlier.N)

    def compose(first: _AdjointSpan, then: _AdjointSpan) -> _AdjointSpan:
        r, N = _times(then.L, first.r) + then.r, _times(then.L, first.N, then.L.T) + then.N
        return _AdjointSpan(_times(then.L, first.L), r, N)

    if parallel:
        scanned = prefixes(compose, jax.vmap(element)(*inputs), reverse=True)
        later = _before_each(_Adjoint(scanned.r, scanned.N), reverse=True)
    else:
        later = _loop(lambda state, x: step(state, x)[0], zero, inputs, reverse=True)
    return jax.vmap(step)(later, inputs)[1]


def _run(readout: tuple[int, ...], steps: Steps, parallel: bool) -> tuple[_Moments, Forecast]:
    previous = _filtered(readout, steps, parallel)
    return previous, jax.vmap(functools.partial(_forecast, readout))(previous, steps)


def _whitened(forecasts: Forecast) -> Array:
    return forecasts.innovation * jnp.sqrt(forecasts.precision)


def _total(forecasts: Forecast) -> Array:
    terms = normal_log_density(jax.lax.rsqrt(forecasts.precision), _whitened(forecasts))
    return jnp.sum(jnp.where(forecasts.precision == 0, 0.0, terms))  # where nothing is observed


def whiten(readout: tuple[int, ...], parallel: bool, steps: Steps) -> Array:
    """The (n,) standardised innovations."""
    return _whitened(_run(readout, steps, parallel)[1])


def smooth(
    readout: tuple[int, ...], parallel: bool, steps: Steps, weights: Array
) -> tuple[Array, Array]:
    """The (n,) means and variances of weights · state, given all the data."""
    forecasts = _run(readout, steps, parallel)[1]

    def one(forecast: Forecast, r: Array, N: Array) -> tuple[Array, Array]:
        row = weights[None]
        cross = _times(row, forecast.covariance)
        mean = _times(row, forecast.mean) + _times(cross, r)
        return mean[0, 0], (_times(cross, row.T) - _times(cross, N, cross.T))[0, 0]

    adjoints = _adjoints(readout, steps, forecasts, parallel)
    return jax.vmap(one)(forecasts, adjoints.r, adjoints.N)


def simulate(readout: tuple[int, ...], parallel: bool, transitions: Array, kicks: Array) -> Array:
    """The (n,) values of h · state, where state[t] = transitions[t] state[t-1] + kicks[t]."""

    def advance(state: Array, step: tuple[Array, Array]) -> Array:
        transition, kick = step
        return _times(transition, state) + kick

    def compose(first: tuple[Array, Array], then: tuple[Array, Array]) -> tuple[Array, Array]:
        return _times(then[0], first[0]), advance(first[1], then)

    inputs = transitions, kicks[..., None]
    if parallel:
        states = prefixes(compose, inputs)[1]
    else:
        states = jax.vmap(advance)(_loop(advance, jnp.zeros_like(inputs[1][0]), inputs), inputs)
    return jax.vmap(functools.partial(_read, readout))(states)[:, 0, 0]


def covariance_times(
    readout: tuple[int, ...], parallel: bool, steps: Steps, vector: Array
) -> Array:
    """The prior covariance of the function at all steps, times an (n,) vector."""
    run = functools.partial(simulate, readout, parallel, steps.transition)
    (on_kicks,) = jax.vjp(run, jnp.zeros_like(steps.shock[..., 0]))[1](vector)
    return run(jnp.sum(steps.shock * on_kicks[:, None], axis=-1))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def log_density(readout: tuple[int, ...], parallel: bool, steps: Steps) -> Array:
    """The log density of all the values."""
    return _total(_run(readout, steps, parallel)[1])


@log_density.defjvp
def _derivative_by_smoothing(
    readout: tuple[int, ...], parallel: bool, primals: tuple[Steps], tangents: tuple[Steps]
) -> tuple[Array, Array]:
    # The smoother's adjoints are the gradient, so nothing differentiates through the loop.
    def gradient(
        step: Steps, previous: _Moments, r: Array, N: Array, score: Array, curvature: Array
    ) -> Steps:
        twice_shock = r * r.T - N
        transition = r * previous.mean.T + _times(twice_shock, step.transition, previous.covariance)
        return Steps(transition, twice_shock / 2, (score**2 - curvature) / 2, -score)

    (steps,), (change,) = primals, tangents
    previous, forecasts = _run(readout, steps, parallel)
    slopes = jax.vmap(gradient)(steps, previous, *_adjoints(readout, steps, forecasts, parallel))
    terms = (jnp.sum(a * b) for a, b in zip(slopes, change, strict=True))
    return _total(forecasts), functools.reduce(jnp.add, terms)
