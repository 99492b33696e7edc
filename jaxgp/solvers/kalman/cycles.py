"""Periodic kernels as sums of oscillators (Solin and Särkkä 2014).

With z = 1 / lengthscale² and ω = 2π / period,

    exp(z (cos ωτ - 1)) = Σⱼ qⱼ cos jωτ        q₀ = e⁻ᶻ I₀(z),  qⱼ = 2 e⁻ᶻ Iⱼ(z)

Each harmonic is a state of two numbers that only rotates. Leaving out those above J changes no
covariance by more than the share Σ_{j > J} qⱼ of the variance.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from jaxgp import kernels
from jaxgp.kernels.stationary import per_input

_ANGLES_PER_HARMONIC = 8  # for the trapezoid rule, which then aliases only far higher ones


class Cycle(NamedTuple):
    """A state that starts with independent entries, and then rotates."""

    rotations: Array  # (n, s, s)
    variances: Array  # (s,)
    value: NDArray
    slope: Array


def harmonics_needed(kernel: kernels.Kernel, tolerance: float) -> int:
    """The fewest with which each `Periodic` part is within this share of its variance."""
    lengths = [
        part.lengthscale for part in kernel.components() if isinstance(part, kernels.Periodic)
    ]
    if not lengths:
        return 0
    from scipy.special import ive

    z = max(1 / float(np.min(length)) ** 2 for length in lengths)
    orders = np.arange(1, 40 + 10 * math.sqrt(min(z, 1e6)))
    tails = 2 * np.cumsum(np.nan_to_num(ive(orders, min(z, 1e6)))[::-1])[::-1]
    return max(1, int(np.sum(tails > tolerance)))


def cycle(kernel: kernels.Periodic | kernels.Cosine, times: Array, harmonics: int) -> Cycle:
    """At ascending times."""
    dtype = times.dtype
    if isinstance(kernel, kernels.Cosine):
        orders, shares = np.ones(1), jnp.ones(1, dtype)
    else:
        orders, count = np.arange(harmonics + 1.0), _ANGLES_PER_HARMONIC * (harmonics + 1)
        angles = 2 * np.pi * np.arange(count) / count
        length = per_input(kernel.lengthscale, 1).reshape(())
        shape = jnp.exp((np.cos(angles) - 1).astype(dtype) / length**2)
        cosines = (1 + (orders > 0))[:, None] * np.cos(np.outer(orders, angles)) / count
        shares = jnp.maximum(jnp.sum(cosines.astype(dtype) * shape[None], axis=1), 0.0)
    # The harmonic of order zero has no second entry.
    kept = slice(None) if orders[0] else np.delete(np.arange(2 * len(orders)), 1)
    drift = np.kron(np.diag(orders), [[0, -1], [1, 0]])[kept][:, kept].astype(dtype)
    own = np.repeat(orders, 2)[kept].astype(dtype)
    rate = 2 * math.pi / per_input(kernel.period, 1, "periods").reshape(())
    turns = (rate * jnp.diff(times, prepend=times[:1]))[:, None, None] * own[None, :, None]
    rotations = (
        jnp.cos(turns) * np.eye(len(own), dtype=dtype)[None] + jnp.sin(turns) * np.sign(drift)[None]
    )
    value = np.tile([1.0, 0.0], len(orders))[kept]
    variances = kernel.variance * jnp.repeat(shares, 2)[kept]
    return Cycle(rotations, variances, value, rate * (value @ drift).astype(dtype))
