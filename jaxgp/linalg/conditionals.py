"""Gaussian conditionals on small sets: the fastest form on each platform, for any transform."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from jaxgp.linalg import sets as definition
from jaxgp.linalg.cpu import lowering
from jaxgp.linalg.platforms import with_cpu_lowering
from jaxgp.linalg.sets import System, normal_log_density

_whiten = with_cpu_lowering(definition.whiten, lowering.whiten)
_log_density_and_gradient = with_cpu_lowering(
    definition.log_density_and_gradient, lowering.log_density_and_gradient
)


def whiten(system: System, sets: Array) -> tuple[Array, Array]:
    """Each target's conditional standard deviation (sets,) and residuals (sets, columns).

    The residuals are the target's values less their conditional means, over that deviation.
    """
    result = _whiten(system, sets)
    return result[:, 0], result[:, 1:]


@eqx.filter_custom_jvp
def log_density(system: System, sets: Array) -> Array:
    """The sum over sets of log p(target | other members), for one column of values."""
    deviations, whitened = whiten(system, sets)
    return jnp.sum(normal_log_density(deviations, whitened[:, 0]))


@log_density.def_jvp
def _one_pass_derivative(primals: Any, tangents: Any) -> tuple[Array, Array]:
    (system, sets), (direction, _) = primals, tangents
    perturbed = jax.tree.map(lambda _, tangent: tangent is not None, system, direction)
    value, gradient = _log_density_and_gradient(*eqx.partition(system, perturbed), sets)
    products = jax.tree.map(lambda a, b: jnp.sum(a * b).astype(value.dtype), gradient, direction)
    return value, sum(jax.tree.leaves(products), jnp.zeros_like(value))
