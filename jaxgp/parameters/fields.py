"""Declaring the fields of kernels, means and likelihoods."""

import copy
import dataclasses
import enum
from collections.abc import Callable, Iterator, Mapping
from types import ModuleType
from typing import Any, ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike
from numpy.typing import ArrayLike, NDArray

from jaxgp.aliases import AnyArray, Numeric, PyTree, Tree
from jaxgp.parameters.durations import in_seconds
from jaxgp.parameters.labelled import labelled_like
from jaxgp.parameters.shortcuts import switch_off_stale_shortcuts

# Anything array-like on the way in, and a NumPy or JAX array once stored.
type Parameter = Any
type _Default = "ArrayLike | dataclasses._MISSING_TYPE"


class Role(enum.Enum):
    """What kind of quantity a field holds."""

    VARIANCE = enum.auto()  # at zero, its term is absent
    LENGTH = enum.auto()  # one, or one per input; at infinity, the input is irrelevant
    SLOPE = enum.auto()  # one per input
    OTHER = enum.auto()


class Domain(NamedTuple):
    """The values that a parameter may take."""

    name: str
    low: float
    high: float
    includes_low: bool = False

    def outside(self, values: NDArray) -> NDArray:
        """The flat places of the illegal values."""
        above = values >= self.low if self.includes_low else values > self.low
        return np.flatnonzero(~(np.isfinite(values) & above & (values <= self.high)))


REAL, POSITIVE = Domain("real", -np.inf, np.inf), Domain("positive", 0.0, np.inf)
NON_NEGATIVE = Domain("non-negative", 0.0, np.inf, includes_low=True)


def is_traced(tree: PyTree) -> bool:
    """Whether any leaf is a placeholder of a JAX transformation."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def namespace(tree: PyTree) -> ModuleType:
    """NumPy for NumPy leaves, so that they keep all 64 bits; otherwise `jax.numpy`."""
    return jnp if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(tree)) else np


def is_float(leaf: object) -> bool:
    """Whether a leaf is a floating-point number or array."""
    return isinstance(leaf, float) or eqx.is_inexact_array(leaf)


def _as_parameter(value: ArrayLike) -> AnyArray:
    if is_traced(value):
        return jnp.asarray(value) * 1.0
    if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jnp.floating):
        return value
    # NumPy keeps all 64 bits whether or not JAX has them enabled.
    return labelled_like(np.array(in_seconds(value), dtype=np.float64), value)


def _field(domain: Domain, default: _Default, **metadata: bool) -> Parameter:
    return eqx.field(
        default=default, converter=_as_parameter, metadata={"domain": domain, **metadata}
    )


def positive(default: _Default = dataclasses.MISSING) -> Parameter:
    """Declare a field that is above zero, and is learned on the log scale."""
    return _field(POSITIVE, default)


def non_negative(default: _Default = dataclasses.MISSING) -> Parameter:
    """Declare a field that is learned on the log scale, and may be given as zero."""
    return _field(NON_NEGATIVE, default)


def real(default: _Default = dataclasses.MISSING) -> Parameter:
    """Declare a field that may take any finite value."""
    return _field(REAL, default)


def between(low: float, high: float, default: _Default = dataclasses.MISSING) -> Parameter:
    """Declare a field that is above `low` and at most `high`."""
    return _field(Domain(f"in ({low:g}, {high:g}]", low, high), default)


def known(default: _Default = dataclasses.MISSING) -> Parameter:
    """Declare a field that holds data, and is never learned."""
    return _field(REAL, default, known=True)


def per_row(default: _Default = dataclasses.MISSING, domain: Domain = REAL) -> Parameter:
    """Declare a likelihood's field that holds data: one number, or one for each row."""
    return _field(domain, default, known=True, per_row=True)


def weights_by_row() -> Parameter:
    """Declare a likelihood's optional field of positive data."""
    return eqx.field(
        default=None,
        converter=lambda value: None if value is None else _as_parameter(value),
        metadata={"domain": POSITIVE, "known": True},
    )


def function() -> PyTree:
    """Declare a field that holds a JAX function. If that is a pytree, its arrays are learned."""
    return eqx.field(converter=as_pytree)


def as_pytree(value: object) -> PyTree:
    """A function as a pytree, whose leaves are its arrays."""
    if not callable(value):
        raise TypeError(f"Expected a function, but got {value!r}.")
    # A bare function as a leaf would keep `jax.jit` and `jax.grad` from taking the model.
    return jax.tree_util.Partial(value) if jax.tree_util.all_leaves([value]) else value


class Component(eqx.Module):
    """An immutable pytree whose declared fields are checked when it is constructed."""

    #: The attributes that stand for formulas, and are reset in a subclass that overrides those.
    shortcuts: ClassVar[Mapping[str, tuple[str, ...]]] = {}
    #: What a fit needs to know of the fields, by name.
    roles: ClassVar[Mapping[str, Role]] = {"variance": Role.VARIANCE, "lengthscale": Role.LENGTH}

    def __init_subclass__(cls, **options: object) -> None:
        super().__init_subclass__(**options)
        switch_off_stale_shortcuts(cls)

    def __check_init__(self) -> None:
        for field in dataclasses.fields(self):
            domain, value = field.metadata.get("domain"), getattr(self, field.name)
            concrete = value is not None and not is_traced(value)
            if domain and concrete and len(bad := domain.outside(np.asarray(value))):
                raise ValueError(
                    f"{type(self).__name__}.{field.name} must be finite and {domain.name}, but is "
                    f"{np.ravel(value)[bad[0]]}{f' in entry {bad[0]}' if np.ndim(value) else ''}."
                )

    def known_fields(self) -> tuple[str, ...]:
        """The fields, or paths below them, that are never learned."""
        return tuple(
            field.name for field in dataclasses.fields(self) if field.metadata.get("known")
        )

    def replace(self, **values: object) -> Self:
        """A copy with some fields replaced, unchecked."""
        names = [field.name for field in dataclasses.fields(self)]
        if unknown := [name for name in values if name not in names]:
            raise TypeError(
                f"{type(self).__name__} has no field {unknown[0]!r}. It has: {', '.join(names)}."
            )
        other = copy.copy(self)
        for name, value in values.items():
            object.__setattr__(other, name, value)
        return other

    def checked_copy(self, **values: ArrayLike) -> Self:
        """A copy with some parameters replaced, and checked as a new one would be."""
        return run_checks(self.replace(**{k: _as_parameter(value) for k, value in values.items()}))

    def components(self) -> Iterator["Component"]:
        """This component and every one inside it."""
        yield self
        inner = jax.tree.leaves(self, lambda node: node is not self and isinstance(node, Component))
        for part in inner:
            yield from part.components() if isinstance(part, Component) else ()

    def domain(self) -> str | None:
        """In words, which points the formula accepts, if not all. It gives NaN for others."""
        return None

    def check_domain(
        self, X: AnyArray, evaluate: Callable[[AnyArray], AnyArray], name: str = "X"
    ) -> None:
        """Raise if `evaluate(X)` shows a row to be outside the domain of some part."""
        limited = [] if is_traced((self, X)) else [p for p in self.components() if p.domain()]
        if not limited or not len(X) or is_traced(values := evaluate(X)):
            return
        if len(rows := np.flatnonzero(~np.isfinite(np.asarray(values)))):
            needs = "; ".join(f"{type(part).__name__} needs {part.domain()}" for part in limited)
            point = np.asarray(X)[rows[0]].tolist()
            raise ValueError(f"Row {rows[0]} of {name}, {point}, is outside the domain: {needs}.")


def run_checks(module: Tree) -> Tree:
    """The module, having passed the checks that its constructor would have run."""
    for kind in type(module).__mro__:
        vars(kind).get("__check_init__", lambda _: None)(module)
    return module


def cast(tree: PyTree, dtype: DTypeLike) -> PyTree:
    """The same tree with its floating-point leaves as JAX arrays of one dtype."""

    def converted(leaf: Numeric) -> Array:
        if isinstance(leaf, jax.Array):
            return jnp.asarray(leaf, dtype)
        return jax.device_put(np.asarray(leaf, dtype))  # unlike `asarray`, it compiles nothing

    return jax.tree.map(lambda leaf: converted(leaf) if is_float(leaf) else leaf, tree)
