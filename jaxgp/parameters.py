"""Parameter fields, their domains and paths, and the map to an unconstrained vector."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike
from numpy.typing import NDArray

Tree = TypeVar("Tree")

# Anything array-like on the way in, and a NumPy or JAX array once stored.
Parameter: TypeAlias = Any
Fixed: TypeAlias = str | Iterable[str]
Bounds: TypeAlias = Mapping[str, tuple[Any, Any]]

_LEGAL: dict[str, Callable[[NDArray], NDArray]] = {
    "real": np.isfinite,
    "positive": lambda value: np.isfinite(value) & (value > 0),
    "non-negative": lambda value: np.isfinite(value) & (value >= 0),
}


def is_traced(tree: Any) -> bool:
    """Whether any leaf is a placeholder of a JAX transformation."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def is_float(leaf: Any) -> bool:
    """Whether a leaf is a floating-point number or array."""
    return isinstance(leaf, float) or eqx.is_inexact_array(leaf)


def _as_parameter(value: Any) -> Any:
    if is_traced(value):
        return jnp.asarray(value) * 1.0
    if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jnp.floating):
        return value
    # NumPy keeps all 64 bits whether or not JAX has them enabled.
    return np.array(value, dtype=np.float64)


def _field(domain: str, default: Any) -> Any:
    return eqx.field(default=default, converter=_as_parameter, metadata={"domain": domain})


def positive(default: Any = dataclasses.MISSING) -> Any:
    """Declare a field that is above zero, and is learned on the log scale."""
    return _field("positive", default)


def non_negative(default: Any = dataclasses.MISSING) -> Any:
    """Declare a field that is learned on the log scale, and may be given as zero."""
    return _field("non-negative", default)


def real(default: Any = dataclasses.MISSING) -> Any:
    """Declare a field that may take any finite value."""
    return _field("real", default)


class Component(eqx.Module):
    """An immutable pytree whose declared fields are checked when it is constructed."""

    def __check_init__(self) -> None:
        for field in dataclasses.fields(self):
            domain, value = field.metadata.get("domain"), getattr(self, field.name)
            if domain and not is_traced(value) and not _LEGAL[domain](np.asarray(value)).all():
                name = f"{type(self).__name__}.{field.name}"
                raise ValueError(f"{name} must be finite and {domain}, but is {value}.")

    def known_fields(self) -> tuple[str, ...]:
        """The fields that hold data, and so are never learned."""
        return ()


def cast(tree: Any, dtype: DTypeLike) -> Any:
    """The same tree with its floating-point leaves as JAX arrays of one dtype."""
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, dtype) if is_float(leaf) else leaf, tree)


class Leaf(NamedTuple):
    """One floating-point leaf of a model."""

    path: str  # as in Python, such as "kernel.terms[0].variance"
    place: int  # among all of the model's leaves
    value: Any
    positive: bool
    known: bool

    def labels(self, names: tuple[Any, ...] | None = None) -> list[str]:
        """A path for each number in the leaf, by name if there is one for each."""
        shape = np.shape(self.value)
        if names is not None and shape == (len(names),):
            return [f"{self.path}[{name!r}]" for name in names]
        return [f"{self.path}{list(index) or ''}" for index in np.ndindex(shape)]


def leaves(model: Any) -> list[Leaf]:
    """Describe the floating-point leaves of a model."""
    found = []
    for place, (keys, value) in enumerate(jax.tree_util.tree_leaves_with_path(model)):
        if not is_float(value):
            continue
        node, domain, known = model, "real", False
        for key in keys:
            if isinstance(node, Component):
                undeclared = "positive" if key.name in ("variance", "lengthscale") else "real"
                domain = node.__dataclass_fields__[key.name].metadata.get("domain", undeclared)
                known = known or key.name in node.known_fields()
            node = dict(_children(node))[key]
        found.append(Leaf(_path(keys), place, value, domain != "real", known))
    return found


def _children(node: Any) -> list[tuple[Any, Any]]:
    flat = jax.tree_util.tree_leaves_with_path(node, is_leaf=lambda child: child is not node)
    return [(keys[0], child) for keys, child in flat if keys]


def _path(keys: tuple[Any, ...]) -> str:
    return jax.tree_util.keystr(keys).lstrip(".")


def settings(model: Any, keys: tuple[Any, ...] = ()) -> Iterator[tuple[str, Any]]:
    """The paths and values of fields that are part of a model's structure, such as `nu`."""
    for field in dataclasses.fields(model) if isinstance(model, Component) else ():
        value = getattr(model, field.name)
        if field.metadata.get("static") or isinstance(value, int):
            yield _path((*keys, jax.tree_util.GetAttrKey(field.name))), value
    for key, child in _children(model):
        yield from settings(child, (*keys, key))


def is_under(path: str, prefix: str) -> bool:
    """Whether a path is `prefix` or lies below it."""
    return path == prefix or path.startswith((prefix + ".", prefix + "["))


def replace_leaves(model: Tree, values: Mapping[int, Any]) -> Tree:
    """The model with the leaves at some places replaced."""
    flat, structure = jax.tree.flatten(model)
    return jax.tree.unflatten(
        structure, [values.get(place, leaf) for place, leaf in enumerate(flat)]
    )


def free_leaves(model: Any, fixed: Fixed = (), bounds: Bounds | None = None) -> list[Leaf]:
    """The leaves to be learned, having checked the paths and bounds given."""
    if isinstance(fixed, Mapping):
        raise TypeError("`fixed` lists paths only. Give the values to hold in the model itself.")
    fixed = [fixed] if isinstance(fixed, str) else list(fixed)
    everything = leaves(model)
    paths = [leaf.path for leaf in everything] + [path for path, _ in settings(model)]
    for name in fixed:
        if not any(is_under(path, name) for path in paths):
            raise ValueError(f"`fixed` names {name!r}, but the model has: {', '.join(paths)}.")
    free = [
        leaf
        for leaf in everything
        if not leaf.known and not any(is_under(leaf.path, name) for name in fixed)
    ]
    learned = {leaf.path: leaf for leaf in free}
    for name in bounds or ():
        if name in learned:
            limits(learned[name], bounds or {})
        else:
            raise ValueError(
                f"`bounds` names {name!r}, but the model learns: {', '.join(learned)}."
            )
    return free


def limits(leaf: Leaf, bounds: Bounds) -> tuple[NDArray, NDArray]:
    """The lowest and highest values that a leaf may take, in its own shape."""
    floor, shape = 0.0 if leaf.positive else -np.inf, np.shape(leaf.value)
    try:
        low, high = bounds.get(leaf.path, (None, None))
        low = np.broadcast_to(np.maximum(floor if low is None else low, floor), shape)
        high = np.broadcast_to(np.asarray(np.inf if high is None else high, float), shape)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"The bounds of {leaf.path} must be (low, high), each None, a number or of "
            f"shape {shape}, but are {bounds[leaf.path]}."
        ) from error
    if not np.all(low < high):
        raise ValueError(f"The bounds of {leaf.path} leave no room: {low} to {high}.")
    return low, high


class Rebuild(eqx.Module):
    """Turns an unconstrained vector back into a model. It is a pytree, so `jit` accepts it."""

    model: Any
    low: Any
    high: Any
    unit: Any
    places: tuple[int, ...] = eqx.field(static=True)

    @classmethod
    def of(cls, model: Any, free: list[Leaf], bounds: Bounds) -> "Rebuild":
        """The map that moves the `free` leaves of `model` within their limits."""
        ranges = [limits(leaf, bounds) for leaf in free]
        low, high = (_join(np, [pair[side] for pair in ranges]) for side in (0, 1))
        return cls(model, low, high, np.ones_like(low), tuple(leaf.place for leaf in free))

    def __call__(self, theta: Any) -> Any:
        """The model at `theta`."""
        return replace_leaves(self.model, self.split(self.natural(theta)))

    def split(self, vector: Any) -> dict[int, Any]:
        """Cut a vector with one entry per free number into leaves, by place."""
        flat, parts, start = jax.tree.leaves(self.model), {}, 0
        for place in self.places:
            stop = start + np.size(flat[place])
            parts[place], start = vector[start:stop].reshape(np.shape(flat[place])), stop
        return parts

    def join(self, model: Any) -> Any:
        """The free numbers of a model of the same structure, as one vector."""
        flat = jax.tree.leaves(model)
        return _join(jnp if is_traced(model) else np, [flat[place] for place in self.places])

    def natural(self, theta: Any) -> Any:
        """The free numbers in natural units. NumPy in gives NumPy out, with no compilation."""
        xp = np if isinstance(theta, np.ndarray) and not is_traced(self) else jnp
        has_low, has_high, low, high = self._limits(xp, theta.dtype)
        growth = xp.exp(xp.where(has_low ^ has_high, theta, 0.0))
        between = low + (high - low) * xp.exp(-xp.logaddexp(0.0, -theta))
        free = theta * xp.asarray(self.unit, theta.dtype)
        return xp.where(
            has_low,
            xp.where(has_high, between, low + growth),
            xp.where(has_high, high - growth, free),
        )

    def unconstrained(self, model: Any) -> Any:
        """The vector of a model of the same structure, nudged inside the limits if need be."""
        xp = jnp if is_traced((self, model)) else np
        value = self.join(model)
        has_low, has_high, low, high = self._limits(xp, value.dtype)
        room = xp.where(has_low & has_high, high - low, xp.inf)

        def log_gap(bounded: Any, gap: Any, limit: Any) -> Any:
            nudge = 0.05 * xp.minimum(room, xp.where(limit == 0, 1e-4, abs(limit)))
            return xp.log(xp.where(bounded, xp.where(gap > 0, xp.minimum(gap, room), nudge), 1.0))

        above, below = log_gap(has_low, value - low, low), log_gap(has_high, high - value, high)
        bounded = xp.where(has_low, above - below, below)
        return xp.where(has_low | has_high, bounded, value / xp.asarray(self.unit, value.dtype))

    def stretch(self, theta: NDArray) -> NDArray:
        """How fast each natural number moves with its entry of `theta`."""
        step = 1e-3
        return np.abs(self.natural(theta + step) - self.natural(theta - step)) / (2 * step)

    def _limits(self, xp: Any, dtype: DTypeLike) -> tuple[Any, ...]:
        low, high = xp.asarray(self.low, dtype), xp.asarray(self.high, dtype)
        has_low, has_high = xp.isfinite(low), xp.isfinite(high)
        return has_low, has_high, xp.where(has_low, low, 0.0), xp.where(has_high, high, 0.0)


def _join(xp: Any, parts: list[Any]) -> Any:
    return xp.concatenate([xp.ravel(part) for part in parts]) if parts else xp.zeros(0)


def unconstrain(
    model: Any, *, fixed: Fixed = (), bounds: Bounds | None = None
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
