"""The levels of a grouped term, and the points at which that term equals each level's effect."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import NDArray

from jaxgp.fitting.data import Data
from jaxgp.kernels import Kernel
from jaxgp.kernels.algebra import terms_of
from jaxgp.parameters import cast
from jaxgp.runtime.host import host_float64

Columns = int | str | Sequence[int | str]


class Effects(NamedTuple):
    """What `Fit.effects` returns.

    Attributes:
        levels: The q labels in order, as text for categories; of shape (q, g) for g nested columns.
        estimates: Each level's posterior mean.
        standard_errors: Its posterior standard deviation, given the estimated variances.
    """

    levels: NDArray
    estimates: NDArray
    standard_errors: NDArray


class Probes(NamedTuple):
    """Where to predict a component, to get the effects of these levels."""

    component: int
    levels: NDArray
    points: NDArray


class _Grouping(NamedTuple):
    labels: set[int]  # the columns that make the groups
    slopes: NDArray  # those that multiply the effect


def probes(kernel: Kernel, data: Data, column: Columns, component: int | None) -> Probes:
    """For the term that is grouped by these columns: the first, or else the given one."""
    columns = input_numbers(column, data)
    groupings = {k: _grouping(term, data.X.shape[1]) for k, term in enumerate(terms_of(kernel))}
    found = {k: own.slopes for k, own in groupings.items() if own and own.labels == set(columns)}
    if not found:
        raise ValueError(f"No term of {kernel} is one effect for each level of column {column!r}.")
    if component is None:
        component = min(found, key=lambda k: len(found[k]))  # an intercept, if there is one
    if component not in found:
        raise ValueError(f"The terms grouped by {column!r} are {list(found)}, not {component!r}.")
    levels, first = np.unique(data.X[:, columns], axis=0, return_index=True)
    points = data.X[first]
    points[:, found[component]] = 1
    if data.input_schema and any(named := [data.input_schema.levels[k] for k in columns]):
        pairs = zip(named, levels.T, strict=True)
        texts = [np.array(own, object)[codes.astype(int)] if own else codes for own, codes in pairs]
        levels = np.column_stack(texts)
    return Probes(component, levels if np.ndim(column) else levels[:, 0], points)


def input_numbers(columns: Any, data: Data) -> list[int]:
    """The places among a fit's inputs of one column or several."""
    return [input_number(own, data) for own in np.array(columns, object).ravel()]


def input_number(column: int | str, data: Data) -> int:
    """The place among a fit's inputs of a column that goes by name or number."""
    width, names = data.X.shape[1], list(data.input_names or ())
    if column in names and isinstance(column, str):
        return names.index(column)
    if isinstance(column, str | bool) or not -width <= operator.index(column) < width:
        raise ValueError(f"X has no column {column!r}: it has {names or width}.")
    return int(column) % width


def _grouping(term: Kernel, width: int) -> _Grouping | None:
    """How a term uses the columns, if it has one number for each level."""
    with host_float64():
        term, point = cast(term, np.float64), np.arange(1.0, width + 1)[None]
        if jax.eval_shape(term.effects, point) is None:
            return None
        slopes, effects = jax.jacfwd(lambda X: (term.effects(X),) * 2, has_aux=True)(point)
    if len(effects) > 1 or effects[0].loadings.size > 1:
        return None
    labels = {int(label) - 1 for label in np.ravel(effects[0].labels)}
    return _Grouping(labels, np.flatnonzero(slopes[0].loadings))
