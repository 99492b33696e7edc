"""How much of the noise to count as latent, so that an incomplete posterior factor is sound.

That factor drops the links between parents that are not each other's. This is harmless where the
nearest few parents screen off the rest. A smooth kernel spreads large weights of opposite signs
over all of them, and the factor breaks down unless each node's conditional variance d is a fair
share of its posterior variance v. Jitter raises d, but much more than that costs accuracy.

The node at position k of n speaks for about n / k rows. With p their mean precision,

    sₖ = dₖ p n / k        φ = Σ sₖ / (1 + sₖ) / n        v ≈ φ / p

where φ is the degrees of freedom per row. The share of v that is needed grows slowly with it.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgp.linalg import deflated
from jaxgp.linalg.sets import System

_SAMPLED = 256  # positions, spread evenly over the scales
_OF_THE_PRIOR, _OF_THE_NOISE = 1e-5, 0.01  # the most that a screened field gets
# Of v, where φ is 1. At this value no factor broke in 2 or 3 inputs, with 10 or 30 neighbours,
# lengthscales of 1.5 to 20 spacings and noise of 1e-5 to 10.
_OF_THE_POSTERIOR = 0.5


def steadying_jitter(
    screens: bool | Array, system: System, sets: Array, order: Array, noise: Array
) -> Array:
    """The (n,) jitter of a field with no noise, whose values are any basis to take from it."""
    slight = jnp.minimum(_OF_THE_NOISE * noise, _OF_THE_PRIOR * system.diagonal)
    if screens is True:
        return slight
    rows = jnp.sum(order >= 0).astype(noise.dtype)  # a padded order ends in -1
    edges = jnp.round((rows + 1) ** np.linspace(0, 1, _SAMPLED, dtype=noise.dtype))
    positions, shares = jnp.minimum(edges[:-1], rows), jnp.diff(edges) / rows
    sampled = sets[order[positions.astype(np.int32) - 1]]
    variances = deflated.regress(system, system.values.shape[1], sampled)[1] ** 2

    precision = jnp.sum(jnp.where(order >= 0, 1 / noise, 0.0)) / rows
    signals = variances * precision * rows / positions
    freedom = jnp.sum(shares * signals / (1 + signals))
    wanted = _OF_THE_POSTERIOR * freedom ** (4 / 3) / precision
    needed = wanted * jnp.sum(shares * jnp.maximum(1 - variances / wanted, 0) ** 2)
    return jnp.where(screens, slight, jnp.minimum(needed, noise / 2))
