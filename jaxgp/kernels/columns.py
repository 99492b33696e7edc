"""Following a table's columns down to each kernel of a model."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from jaxgp.aliases import Tree
from jaxgp.kernels.base import Kernel
from jaxgp.parameters import is_float

# If a kernel can tell these apart by more than equality, it is reading them as numbers.
_LABELS = np.array([0.0, 1e-6, 1.0, 1e6])
_TRIED_ROWS = 64


def map_kernels(change: Callable[[Kernel, tuple], Kernel], model: Tree, columns: tuple) -> Tree:
    """Apply `change(kernel, its columns)` to every kernel, from the outside in."""
    whole: Any = change(model, columns) if isinstance(model, Kernel) else model
    inner = whole.columns_seen(columns) if isinstance(whole, Kernel) else columns
    return jax.tree.map(
        lambda part: map_kernels(change, part, inner) if isinstance(part, Kernel) else part,
        whole,
        is_leaf=lambda part: part is not whole and isinstance(part, Kernel),
    )


def for_columns(model: Tree, names: Any) -> Tree:
    """A kernel or a GP with the columns that it chooses by name given by number instead.

    `jg.fit` does this for a frame. The pure functions take only numbers.

    Example:
        >>> from jaxgp.kernels import Matern, Select, for_columns
        >>> for_columns(Select(Matern(), ["north", "east"]), ["east", "depth", "north"]).inputs
        (2, 0)
    """
    return map_kernels(lambda kernel, own: kernel.by_number(own), model, tuple(names))


def with_durations_blank(model: Tree, timed: tuple[bool, ...]) -> Tree:
    """The model with NaN for each number that is in seconds, if these columns are."""

    def blanked(kernel: Kernel, own: tuple) -> Kernel:
        fields, changes = vars(kernel), {}
        if "timescale" in fields and own:
            changes["timescale"], own = np.nan if own[-1] else fields["timescale"], own[:-1]
        name = "period" if "period" in fields else "lengthscale"  # a periodic one's has no unit
        if name in fields and own:
            each = np.shape(fields[name]) == (len(own),)
            changes[name] = np.where(
                np.array(own, bool) if each else all(own), np.nan, fields[name]
            )
        return kernel.replace(**changes)

    return map_kernels(blanked, model, timed)


def search_steps(model: Tree, extents: NDArray) -> Tree:
    """The model with its kernels' `search_steps` in place of their fields, and NaN for the rest."""

    def with_steps(kernel: Kernel, own: tuple) -> Kernel:
        steps = kernel.search_steps(own)
        return kernel.replace(**{name: np.array(step) for name, step in steps.items()})

    return jax.tree.map(
        lambda new, old: np.nan * np.asarray(old) if new is old and is_float(old) else new,
        map_kernels(with_steps, model, tuple(extents)),
        model,
    )


def relabelled(point: NDArray, column: int) -> NDArray:
    """Copies of a point that differ only in one column's label."""
    return np.where(np.arange(len(point))[None] == column, _LABELS[:, None], point[None])


def sees_only_equality(kernel: Kernel, points: NDArray) -> bool:
    """Whether it treats `relabelled` points alike."""
    matrix = np.asarray(kernel.matrix(points))
    same = np.eye(len(points), dtype=bool)
    return bool(np.ptp(matrix[same]) == 0 and np.ptp(matrix[~same]) == 0)


def inputs_used(kernel: Kernel, X: NDArray) -> list[int]:
    """The columns of the (n, d) sites that make a difference to the kernel."""
    some = X[np.linspace(0, len(X) - 1, _TRIED_ROWS).astype(int)]
    usual, used = np.asarray(kernel.matrix(some)), []
    for k, column in enumerate(X.T):
        moved = some.copy()
        moved[::2, k], moved[1::2, k] = column.min(), column.max()
        used += [k] * (not np.array_equal(kernel.matrix(moved), usual))
    return used
