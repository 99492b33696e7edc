"""The map between a model and an unconstrained vector."""

from collections.abc import Sequence
from types import ModuleType
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike
from numpy.typing import NDArray

from jaxgp.aliases import AnyArray, PyTree, SameArray
from jaxgp.parameters import Parameter
from jaxgp.parameters.fields import is_traced
from jaxgp.parameters.paths import Bounds, Fixed, Leaf, free_leaves, limits, replace_leaves

# A value at a limit has no logarithm, so it moves inside by a share of the room or of the limit.
_NUDGE = 0.05
_SIZE_OF_ZERO = 1e-4  # stands in for a limit of zero, which has no size of its own
_DIFFERENCE_STEP = 1e-3  # of a central difference; the map bends on a scale of 1


class Rebuild(eqx.Module):
    """Turns an unconstrained vector back into a model. It is a pytree, so `jit` accepts it."""

    model: PyTree
    low: AnyArray
    high: AnyArray
    unit: AnyArray  # of each entry of the vector
    places: tuple[int, ...] = eqx.field(static=True)

    @classmethod
    def of(cls, model: PyTree, free: list[Leaf], bounds: Bounds) -> "Rebuild":
        """The map that moves the `free` leaves of `model` within their limits."""
        ranges = [limits(leaf, bounds) for leaf in free]
        low, high = (_join(np, [pair[side] for pair in ranges]) for side in (0, 1))
        return cls(model, low, high, np.ones_like(low), tuple(leaf.place for leaf in free))

    def __call__(self, theta: AnyArray) -> PyTree:
        """The model at `theta`."""
        return replace_leaves(self.model, self.split(self.natural(theta)))

    def split(self, vector: AnyArray) -> dict[int, Parameter]:
        """Cut a vector with one entry per free number into leaves, by place."""
        flat, parts, start = jax.tree.leaves(self.model), {}, 0
        for place in self.places:
            stop = start + np.size(flat[place])
            parts[place], start = vector[start:stop].reshape(np.shape(flat[place])), stop
        return parts

    def join(self, model: PyTree) -> AnyArray:
        """The free numbers of a model of the same structure, as one vector."""
        flat = jax.tree.leaves(model)
        return _join(jnp if is_traced(model) else np, [flat[place] for place in self.places])

    def natural(self, theta: SameArray) -> SameArray:
        """The free numbers in natural units. NumPy in gives NumPy out, with no compilation."""
        xp = np if isinstance(theta, np.ndarray) and not is_traced(self) else jnp
        has_low, has_high, low, high = self._limits(xp, theta.dtype)
        theta = theta * xp.asarray(self.unit, theta.dtype)
        growth = xp.exp(xp.where(has_low ^ has_high, theta, 0.0))
        between = low + (high - low) * xp.exp(-xp.logaddexp(0.0, -theta))
        return xp.where(
            has_low,
            xp.where(has_high, between, low + growth),
            xp.where(has_high, high - growth, theta),
        )

    def unconstrained(self, model: PyTree) -> Any:
        """The vector of a model of the same structure, nudged inside the limits if need be."""
        xp = jnp if is_traced((self, model)) else np
        value = self.join(model)
        has_low, has_high, low, high = self._limits(xp, value.dtype)
        room = xp.where(has_low & has_high, high - low, xp.inf)

        def log_gap(bounded: AnyArray, gap: AnyArray, limit: AnyArray) -> AnyArray:
            nudge = _NUDGE * xp.minimum(room, xp.where(limit == 0, _SIZE_OF_ZERO, abs(limit)))
            return xp.log(xp.where(bounded, xp.where(gap > 0, xp.minimum(gap, room), nudge), 1.0))

        above, below = log_gap(has_low, value - low, low), log_gap(has_high, high - value, high)
        bounded = xp.where(has_low, above - below, below)
        return xp.where(has_low | has_high, bounded, value) / xp.asarray(self.unit, value.dtype)

    def stretch(self, theta: NDArray) -> NDArray:
        """How fast each natural number moves with its entry of `theta`."""
        step = _DIFFERENCE_STEP
        return np.abs(self.natural(theta + step) - self.natural(theta - step)) / (2 * step)

    def _limits(self, xp: ModuleType, dtype: DTypeLike) -> tuple[AnyArray, ...]:
        low, high = xp.asarray(self.low, dtype), xp.asarray(self.high, dtype)
        has_low, has_high = xp.isfinite(low), xp.isfinite(high)
        return has_low, has_high, xp.where(has_low, low, 0.0), xp.where(has_high, high, 0.0)


def _join(xp: ModuleType, parts: Sequence[AnyArray]) -> AnyArray:
    return xp.concatenate([xp.ravel(part) for part in parts]) if parts else xp.zeros(0)


def unconstrain(
    model: PyTree, *, fixed: Fixed = (), bounds: Bounds | None = None
) -> tuple[Array, Rebuild]:
    """A model's free parameters as one unconstrained vector, and the way back.

    A number x with limits a and b becomes log(x - a), log(b - x), log((x - a) / (b - x))
    or x itself, by which limits it has. Positive fields have a = 0.

    Args:
        model: A `GP`, or any pytree.
        fixed: Paths to hold as they are, such as `"likelihood.variance"` or `"kernel"`.
        bounds: `{path: (low, high)}`, with None for no limit.

    Returns:
        `theta` of shape (p,), and `rebuild`, for which `rebuild(theta)` is the model.

    Example:
        >>> import jaxgp as jg
        >>> gp = jg.GP(jg.kernels.Matern(lengthscale=0.5))
        >>> theta, rebuild = jg.unconstrain(gp, fixed="likelihood")
        >>> theta.shape, round(float(rebuild(theta).kernel.lengthscale), 6)
        ((2,), 0.5)
    """
    rebuild = Rebuild.of(model, free_leaves(model, fixed, bounds), bounds or {})
    return jnp.asarray(rebuild.unconstrained(model)), rebuild
