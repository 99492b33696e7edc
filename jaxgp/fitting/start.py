"""Defaults and starting values, taken from the scales of the data."""

import equinox as eqx
import jax
import numpy as np
from numpy.typing import NDArray

from jaxgp import kernels, means
from jaxgp.model import GP
from jaxgp.parameters import Bounds, Leaf, Rebuild, replace_leaves
from jaxgp.solvers import Exact, Solver, Vecchia

LARGEST_EXACT = 1000

_REACHES = 0.2, 1.0, 0.04  # lengthscales to try, in standard deviations of the inputs
_NOISE_SHARE = 0.1
_LEAST_VARIANCE = 1e-10  # relative to the data's


def default_model(inputs: int) -> GP:
    """Matérn 3/2 with a lengthscale per input, a constant mean and learned noise."""
    lengthscale = np.ones(inputs) if inputs > 1 else 1.0
    return GP(kernels.Matern(lengthscale=lengthscale), means.Constant())


def default_solver(rows: int, inputs: int) -> Solver:
    """Exact while that is quick, and Vecchia above, in blocks where those are more accurate."""
    if rows <= LARGEST_EXACT:
        return Exact()
    return Vecchia(neighbors=58, block_size=14) if inputs <= 3 else Vecchia()


def scaled_models(model: GP, free: list[Leaf], X: NDArray, variance: float) -> list[GP]:
    """Copies of the model with its free leaves at the data's scales, the likeliest first."""
    models = []
    for reach in _REACHES:
        parts = (
            model.kernel.at_scale(X, (1 - _NOISE_SHARE) * variance, reach),
            _NOISE_SHARE * variance,
        )
        scaled = jax.tree.leaves(
            eqx.tree_at(lambda m: (m.kernel, m.likelihood.variance), model, parts)
        )
        models.append(replace_leaves(model, {leaf.place: scaled[leaf.place] for leaf in free}))
    return models


def search_space(model: GP, free: list[Leaf], bounds: Bounds, typical: GP) -> Rebuild:
    """The map from the optimiser's vector to a model, in which all steps are of order one."""
    values, floored = jax.tree.leaves(typical), dict(bounds)
    for leaf in free:
        # Without a floor, the likelihood of noise-free or constant data has no maximum.
        low, high = bounds.get(leaf.path, (None, None))
        if leaf.path.endswith(".variance") and low is None:
            size = values[leaf.place] if high is None else np.minimum(values[leaf.place], high)
            floored[leaf.path] = _LEAST_VARIANCE * size, high
    rebuild = Rebuild.of(model, free, floored)
    sizes = np.abs(rebuild.join(typical))
    return eqx.tree_at(lambda space: space.unit, rebuild, np.where(sizes > 0, sizes, 1.0))
