"""Conditioning sets found ahead of time, and whether they suit the posterior that is given them."""

from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgp.linalg.stored import stored_jit
from jaxgp.linalg.triangular import rows_of
from jaxgp.parameters import is_traced
from jaxgp.solvers.vecchia.prediction_sets import Reach, Sets, Training

_SAMPLED = 64  # new points whose neighbours' sites are remembered
# Sites may move under a plan, by this share of their distance to the new points that they serve.
# Most neighbours are then still among the nearest.
_LEEWAY = 0.25


class PlannedSets(eqx.Module):
    """Sets, with enough about their training plan and sites to know those again."""

    sets: Sets
    sites: Array  # (s, a, d) of some new points' nearest nodes
    distance: Array  # the norm of their differences from those points
    checksum: Array  # of the training order
    kind: tuple[object, ...] = eqx.field(static=True)

    @classmethod
    def of(cls, sets: Sets, X_new: Array, X: Array, training: Training, reach: Reach) -> Self:
        """From the sets of `X_new` among the nodes at `X`."""
        sites, distance, checksum = _remember(sets.nearest, X_new, X, training)
        return cls(sets, sites, distance, checksum, _kind(training, reach))

    def suit(self, X: Array, training: Training, reach: Reach) -> Array:
        """Whether they suit this posterior. Where that can be known, a mismatch is an error."""
        if self.kind == _kind(training, reach):
            same = self._recognises(X, training)
            if is_traced(same) or same:
                return same
        raise ValueError(
            "These points were planned for a posterior with other sites or another solver. "
            "Call plan(X_new) on this one, or pass the points themselves."
        )

    @stored_jit
    def _recognises(self, X: Array, training: Training) -> Array:
        moved = jnp.linalg.norm(_sites(self.sets.nearest, X) - self.sites)
        return (_checksum(training) == self.checksum) & (moved <= _LEEWAY * self.distance)


@stored_jit
def _remember(
    nearest: Array, X_new: Array, X: Array, training: Training
) -> tuple[Array, Array, Array]:
    sites = _sites(nearest, X)
    distance = jnp.linalg.norm(sites - _sample(X_new)[:, None])
    return jax.lax.stop_gradient((sites, distance, _checksum(training)))


def _sample(rows: Array) -> Array:
    return rows[:: -(-len(rows) // _SAMPLED)]


def _sites(nearest: Array, X: Array) -> Array:
    return rows_of(jax.lax.stop_gradient(X), _sample(nearest))


def _checksum(training: Training) -> Array:
    order = jnp.asarray(training.order, np.uint32)
    return jnp.sum(order * (2 * jnp.arange(len(order), dtype=np.uint32) ** 2 + 1), dtype=np.uint32)


def _kind(training: Training, reach: Reach) -> tuple[object, ...]:
    return reach, *(None if part is None else part.shape for part in training)
