"""Kernels of one input as linear stochastic differential equations.

A Matérn kernel with ν = p - 1/2 is the stationary solution of (d/dt + λ)ᵖ f = white noise, where
λ = √(2ν) / lengthscale. Its state holds f and p - 1 derivatives, and has the drift matrix G. Over
a gap τ, in units of 1 / λ,

    A(τ) = exp(τ G)        Q(τ) ∝ ∫ A(u) eₚ eₚᵀ A(u)ᵀ du, from 0 to τ

Both have closed forms, since G + I is nilpotent. A sum of kernels stacks its terms' states.
"""

import functools
import math
from typing import NamedTuple, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from jaxgp import kernels
from jaxgp.kernels.algebra import terms_of
from jaxgp.kernels.matern import HALF_INTEGERS
from jaxgp.kernels.stationary import per_input
from jaxgp.parameters import cast
from jaxgp.parameters.shortcuts import keeps_formulas
from jaxgp.solvers.kalman.cycles import Cycle, cycle
from jaxgp.solvers.target import Target

_SERIES_TERMS = 18  # the series serves x < 1, where its next term is below float64's rounding
_FORGETTING_GAP = 1e3  # exp(-gap) is then exactly zero, and the gap's powers are still finite


class Dynamics(NamedTuple):
    """state[t] = transitions[t] state[t-1] + N(0, shocks[t]), starting from zero."""

    transitions: Array  # (n, s, s)
    shocks: Array  # (n, s, s)
    value: NDArray  # (s,) the function is value · state
    slope: Array  # (s,) and its derivative, if it has one, is slope · state


def has_state_space_form(kernel: kernels.Kernel) -> bool:
    """Whether `dynamics` takes the kernel."""
    if _is(kernel, kernels.Sum):
        return all(map(has_state_space_form, kernel.terms))
    if _is(kernel, kernels.Scaled):
        return has_state_space_form(kernel.kernel)
    if _is(kernel, kernels.Product):
        others = [factor for factor in kernel.factors if not _is_cyclic(factor)]
        return len(others) <= 1 and all(map(has_state_space_form, others))
    return _is_markov(kernel) or _is_cyclic(kernel)


def check_kernel(kernel: kernels.Kernel) -> None:
    """Raise unless the kernel has a state-space form."""
    if not has_state_space_form(kernel):
        raise ValueError(
            f"Kalman takes Matern with nu in {HALF_INTEGERS}, Wiener, Constant, Periodic, Cosine, "
            f"their sums and multiples, and their products with those last two, but not this "
            f"{kernel}. Use jg.Vecchia() or jg.Exact()."
        )


def _is_cyclic(kernel: kernels.Kernel) -> TypeGuard[kernels.Periodic | kernels.Cosine]:
    formulas = "__call__", "embedding"
    return any(
        keeps_formulas(type(kernel), own, formulas) for own in (kernels.Periodic, kernels.Cosine)
    )


def _is[Kind: kernels.Kernel](kernel: kernels.Kernel, kind: type[Kind]) -> TypeGuard[Kind]:
    return keeps_formulas(type(kernel), kind, ("__call__", "correlation"))


def _is_markov(kernel: kernels.Kernel) -> bool:
    if _is(kernel, kernels.Matern):
        return kernel.nu in HALF_INTEGERS
    return _is(kernel, kernels.Wiener) or _is(kernel, kernels.Constant)


def dynamics(kernel: kernels.Kernel, times: Array, harmonics: int) -> Dynamics:
    """The kernel's state-space model at ascending times, with so many harmonics in each cycle."""
    check_kernel(kernel)
    if _is(kernel, kernels.Sum):
        return _stacked([dynamics(term, times, harmonics) for term in kernel.terms])
    if _is(kernel, kernels.Scaled):
        inner = dynamics(kernel.kernel, times, harmonics)
        return inner._replace(shocks=kernel.variance * inner.shocks)
    if _is(kernel, kernels.Product) or _is_cyclic(kernel):
        factors = getattr(kernel, "factors", [kernel])
        others = [own for own in factors if not _is_cyclic(own)] or [kernels.Constant(1.0)]
        cycles = [cycle(own, times, harmonics) for own in factors if _is_cyclic(own)]
        return functools.reduce(
            _times_cycle, cycles, dynamics(cast(others[0], times.dtype), times, harmonics)
        )
    if isinstance(kernel, kernels.Matern):
        return _matern(kernel, times)
    assert isinstance(kernel, kernels.Wiener | kernels.Constant)
    if isinstance(kernel, kernels.Wiener):
        growth = jnp.where(times < kernel.start, jnp.nan, jnp.diff(times, prepend=kernel.start))
    else:
        growth = jnp.zeros_like(times).at[0].set(1.0)
    shocks = (kernel.variance * growth)[:, None, None]
    return Dynamics(jnp.ones_like(shocks), shocks, np.ones(1), jnp.zeros(1, times.dtype))


def readout(kernel: kernels.Kernel, times: Array, target: Target, harmonics: int) -> Array:
    """The (s,) weights of the state that give the target."""
    rows = []
    for place, term in enumerate(terms_of(kernel)):
        part = dynamics(term, times[:1], harmonics)
        row = part.value if target.derivative is None else part.slope
        rows.append(row * (target.terms is None or place in target.terms))
    return jnp.concatenate(rows).astype(times.dtype)


def _times_cycle(other: Dynamics, own: Cycle) -> Dynamics:
    """A rotation keeps a cycle's variances, so each of its entries carries a copy of the other."""
    value, theirs = (part.value.astype(own.slope.dtype) for part in (own, other))
    return Dynamics(
        jax.vmap(jnp.kron)(own.rotations, other.transitions),
        jax.vmap(jnp.kron, (None, 0))(jnp.diag(own.variances), other.shocks),
        np.kron(value, theirs),
        jnp.kron(own.slope, theirs) + jnp.kron(value, other.slope),
    )


def _stacked(parts: list[Dynamics]) -> Dynamics:
    edges = np.cumsum([0, *(len(part.value) for part in parts)])

    def block_diagonal(blocks: list[Array]) -> Array:
        margins = [
            ((0, 0), (0, 0), (edges[k], edges[-1] - edges[k + 1])) for k in range(len(parts))
        ]
        return jnp.concatenate(list(map(jnp.pad, blocks, margins)), axis=1)

    return Dynamics(
        block_diagonal([part.transitions for part in parts]),
        block_diagonal([part.shocks for part in parts]),
        np.concatenate([part.value for part in parts]),
        jnp.concatenate([part.slope for part in parts]),
    )


def _matern(kernel: kernels.Matern, times: Array) -> Dynamics:
    """The state is f and its derivatives, with time in units of lengthscale / √(2ν)."""
    powers, moments = _matern_constants(int(kernel.nu) + 1)
    rate = math.sqrt(2 * kernel.nu) / per_input(kernel.lengthscale, 1).reshape(())
    # After a very long gap the state is stationary, which is also how it starts.
    gaps = jnp.concatenate(
        [
            jnp.full(1, _FORGETTING_GAP, times.dtype),
            jnp.minimum(rate * jnp.diff(times), _FORGETTING_GAP),
        ]
    )
    decayed = [jnp.exp(-gaps) * gaps**k for k in range(len(powers))]
    shares = [kernel.variance * share for share in _gamma_shares(len(moments), 2 * gaps)]
    value, slope = np.eye(len(powers), len(powers) + 1).T[:2]
    return Dynamics(
        _mix(decayed, powers), _mix(shares, moments), value, rate * slope.astype(times.dtype)
    )


def _mix(weights: list[Array], matrices: NDArray) -> Array:
    terms = zip(weights, matrices.astype(weights[0].dtype), strict=True)
    return functools.reduce(jnp.add, (w[:, None, None] * matrix[None] for w, matrix in terms))


@functools.cache
def _matern_constants(order: int) -> tuple[NDArray, NDArray]:
    """Pₖ and Mⱼ such that A(τ) = e^(-τ) Σ τᵏ Pₖ and Q(τ) = Σ P(j + 1, 2τ) Mⱼ at unit variance."""
    drift = np.eye(order, k=1)
    drift[-1] = [-math.comb(order, k) for k in range(order)]
    nilpotent = drift + np.eye(order)
    powers = np.array(
        [np.linalg.matrix_power(nilpotent, k) / math.factorial(k) for k in range(order)]
    )
    moments = np.zeros((2 * order - 1, order, order))
    for i, j in np.ndindex(order, order):
        weight = math.factorial(i + j) / 2 ** (i + j + 1)
        moments[i + j] += weight * np.outer(powers[i][:, -1], powers[j][:, -1])
    return powers, moments / moments.sum(axis=0)[0, 0]


def _gamma_shares(count: int, x: Array) -> list[Array]:
    """The regularised incomplete gamma functions P(1, x) to P(count, x).

    A series keeps their relative accuracy at small x, so that the shocks between close
    times stay positive semidefinite.
    """
    poisson = [jnp.exp(-x) * x**k / math.factorial(k) for k in range(count + 1)]
    series = jnp.ones_like(x)
    for k in range(count + _SERIES_TERMS, count, -1):
        series = 1 + series * jnp.minimum(x, 2.0) * (1 / k)
    shares = [jnp.where(x < 1, poisson[count] * series, 1 - sum(poisson[:count]))]
    for k in range(count - 1, 0, -1):
        shares.insert(0, shares[0] + poisson[k])
    return shares
