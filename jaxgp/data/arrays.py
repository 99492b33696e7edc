"""Turning callers' data into checked arrays. Traced arrays have only their shapes checked."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike, NDArray

from jaxgp.aliases import AnyArray
from jaxgp.data.columns import CATEGORIES, from_array, from_series, is_table, read_columns
from jaxgp.data.names import Names, column_names
from jaxgp.parameters import is_traced
from jaxgp.runtime.forks import check_not_forked
from jaxgp.runtime.meshes import gathered

_MOST_BLUR = 1e-3  # of the spacing of the sites; more would show in the kernel between neighbours


def as_points(
    X: ArrayLike, name: str = "X", width: int | None = None, names: Names | None = None
) -> AnyArray:
    """A finite (n, d) array. A frame is read in the order of `names`, if they are given."""
    own_names = None
    if is_table(X):
        check_not_forked()
        columns = read_columns(X, name, names)
        if labels := [key for key, column in columns.items() if column.kind == CATEGORIES]:
            raise TypeError(
                f"{name} must hold numbers or times, but its column {labels[0]!r} holds categories."
            )
        own_names = column_names(X) and tuple(columns)
        points: AnyArray = np.column_stack([column.values for column in columns.values()])
    else:
        points = _as_numbers(X, name)
    if points.ndim == 1:
        points = points.reshape(len(points), 1 if len(points) else width or 1)
    if points.ndim != 2 or not points.shape[1]:
        raise ValueError(f"{name} must have shape (n, d) or (n,), but has shape {points.shape}.")
    if width is not None and points.shape[1] != width:
        raise ValueError(
            f"{name} has {points.shape[1]} columns, but the training data have {width}. "
            f"Give one point per row, in shape (n, {width})."
        )
    check_finite(points, name, own_names)
    return points


def check_finite(points: AnyArray, name: str, names: Names | None) -> None:
    """Raise at the first entry of a concrete (n, d) array that is missing or infinite."""
    if not is_traced(points) and not np.isfinite(values := np.asarray(points)).all():
        row, column = np.argwhere(~np.isfinite(values))[0]
        label = repr(names[column]) if names else column
        raise ValueError(f"{name} is {values[row, column]} in row {row}, column {label}.")


def as_response(y: ArrayLike, rows: int, allow_missing: bool = False, name: str = "y") -> AnyArray:
    """A finite (rows,) array, or one with NaN for missing values if they are allowed."""
    response = _as_numbers(y, name)
    if response.ndim == 2 and response.shape[1] == 1:
        response = response[:, 0]
    if response.shape != (rows,):
        raise ValueError(
            f"X has {rows} rows, so {name} must have shape ({rows},), "
            f"but it has shape {response.shape}."
        )
    if not is_traced(response):
        values = np.asarray(response)
        bad = np.flatnonzero(np.isinf(values) if allow_missing else ~np.isfinite(values))
        if len(bad):
            advice = " Delete the row, as `jg.fit` does." if np.isnan(values[bad[0]]) else ""
            raise ValueError(f"{name} is {values[bad[0]]} in row {bad[0]}.{advice}")
    return response


def as_per_row(values: ArrayLike, rows: int, name: str) -> AnyArray:
    """One finite number, or a (rows,) array of them."""
    array = _as_numbers(values, name)
    if array.shape not in ((), (rows,), (rows, 1)):
        raise ValueError(f"There are {rows} points, but {name} has shape {array.shape}.")
    checked = as_points(array.reshape(-1), name)[:, 0]
    return checked if array.ndim else array


def as_known(values: ArrayLike, needed: NDArray, name: str) -> NDArray:
    """A float64 number for each row, from one or (n,) that are finite in the needed rows."""
    array = np.asarray(_as_numbers(values, name), np.float64)
    if array.shape in ((len(needed),), (len(needed), 1)):
        array = np.where(needed, array.ravel(), 0.0)
    return np.array(np.broadcast_to(as_per_row(array, len(needed), name), needed.shape))


def check_repeats(
    X: ArrayLike, y: ArrayLike, noise: ArrayLike, row_numbers: NDArray | None = None
) -> None:
    """Raise if two noise-free rows give different values at one site."""
    if is_traced((X, y, noise)) or np.all(np.asarray(noise)):
        return
    X, y = np.asarray(X), np.asarray(y)
    rows = np.flatnonzero(np.broadcast_to(np.ravel(np.asarray(noise)) == 0, y.shape))
    _, first, site = np.unique(X[rows], axis=0, return_index=True, return_inverse=True)
    twins = rows[first[site.ravel()]]
    if len(clashes := np.flatnonzero(y[rows] != y[twins])):
        pair = [twins[clashes[0]], rows[clashes[0]]]
        a, b = pair if row_numbers is None else row_numbers[pair]
        raise ValueError(
            f"Rows {a} and {b} are at the same site with no noise, but y is {y[pair].tolist()}. "
            "Allow some noise, or average them."
        )


def check_choice(name: str, value: object, choices: Iterable[str]) -> None:
    """Raise unless the value is one of the names."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def check_count(name: str, value: object, least: int) -> None:
    """Raise unless the value is a whole number of at least `least`."""
    if not isinstance(value, int | np.integer) or value < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}.")


def working_dtype(*arrays: AnyArray) -> np.dtype:
    """The widest float among the arrays that JAX has enabled; at least float32."""
    floats = [array.dtype for array in arrays if jnp.issubdtype(array.dtype, jnp.floating)]
    widest = max(np.dtype(dtype).itemsize for dtype in floats) if floats else 8
    return jax.dtypes.canonicalize_dtype(np.float64 if widest >= 8 else np.float32)


def float32_problem(points: AnyArray) -> str | None:
    """Say how float32 would blur these points, where an offset is to blame."""
    if is_traced(points) or not len(points):
        return None
    points = np.asarray(points)
    for column, values in enumerate(points.T):
        low, high = float(values.min()), float(values.max())
        size, spread = max(abs(low), abs(high)), high - low
        if not 0 < spread < size / 2:
            continue
        single = values.astype(np.float32)
        # Points that are float32 already may have been rounded on the way here.
        rounded = values.dtype == np.float32
        blur = np.spacing(np.float32(size)) / 2 if rounded else np.abs(single - values).max()
        if blur > _MOST_BLUR * spread / len(values) ** (1 / points.shape[1]):
            return (
                f"float32 cannot separate these points: column {column} lies near {size:.3g}, "
                f"spans {spread:.3g}, and is rounded by up to {blur:.2g}. Subtract the offset "
                "from X first, or enable float64 with jax.config.update('jax_enable_x64', True)."
            )
    return None


def _as_numbers(data: ArrayLike, name: str) -> AnyArray:
    """An array of real numbers, with times in seconds and NaN for masked entries."""
    check_not_forked()  # every entry point reads its data here first
    if isinstance(data, jax.Array) or (isinstance(data, list | tuple) and is_traced(data)):
        array: AnyArray = gathered(data if isinstance(data, jax.Array) else jnp.asarray(data))
    else:
        array = _as_numpy(data, name)
    if jnp.issubdtype(array.dtype, jnp.complexfloating):
        raise TypeError(f"{name} must be real, but is complex.")
    return array


def _as_numpy(data: Any, name: str) -> NDArray:
    if not is_table(data):
        return from_array(data, name).values
    if (names := column_names(data)) is None:
        return from_series(data, name, numerals=True).values
    return np.column_stack([from_series(data[key], name, numerals=True).values for key in names])
