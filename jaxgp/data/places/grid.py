"""A grid that needs no other library."""

from collections.abc import Hashable
from typing import Any

import numpy as np

from jaxgp.data.columns import is_table
from jaxgp.data.names import Names
from jaxgp.data.places.contract import Places


class Grid(Places):
    """Every combination of some values of each input, by name or in the order of the inputs.

    A prediction on it has an axis for each input, in the order given.

    Example:
        >>> import jaxgp as jg
        >>> jg.Grid(east=[0.0, 1.0, 2.0], north=[5.0, 6.0]).shape
        (3, 2)
    """

    def __init__(self, *axes: Any, **named: Any) -> None:
        if bool(axes) == bool(named):
            raise TypeError("Give a Grid the values of each input: all by name, or all in order.")
        self.axes = dict[Any, Any](named.items() or enumerate(axes))
        for name, axis in self.axes.items():
            if np.ndim(axis) != 1:
                raise ValueError(f"Axis {name!r} must be a vector, but has shape {np.shape(axis)}.")
        self.shape = tuple(map(len, self.axes.values()))

    def inputs(self) -> Names:
        return tuple(self.axes)

    def column(self, name: Hashable) -> Any:
        if name not in self.axes:
            return None
        steps = np.indices(self.shape, sparse=True)[self.inputs().index(name)]
        axis, rows = self.axes[name], np.broadcast_to(steps, self.shape).ravel()
        return rows_of(axis, rows)


def rows_of(table: Any, rows: Any) -> Any:
    """The rows with these numbers. A series or a frame stays one, and so keeps its types."""
    if isinstance(table, dict):
        return {name: rows_of(column, rows) for name, column in table.items()}
    if not is_table(table):
        return np.asanyarray(table)[rows] if np.ndim(table) else table
    import narwhals.stable.v2 as nw

    native = table.to_series() if hasattr(table, "to_flat_index") else table
    return nw.from_native(native, allow_series=True)[rows].to_native()
