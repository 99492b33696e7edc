"""The contract of a collection of places that has a form of its own."""

import abc
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxgp.data.names import Names


class Places(abc.ABC):
    """Its k cells are taken in C order, as the rows of a table."""

    shape: tuple[int, ...]
    #: The reference system as WKT, or "" if it has none.
    crs: str = ""

    @abc.abstractmethod
    def inputs(self) -> Names:
        """The columns that a fit takes for its inputs, eastings first."""

    @abc.abstractmethod
    def column(self, name: Hashable) -> Any:
        """The (k,) values of a coordinate or a variable, or None if it has no such thing."""

    def own_values(self) -> Any:
        """What it holds at each cell, if that is one thing."""
        return None

    def flat(self, values: Any, name: str) -> Any:
        """From values by cell, or a table of them by name, the same by row."""
        if isinstance(values, Mapping):
            return {key: self.flat(column, f"{name}[{key!r}]") for key, column in values.items()}
        if hasattr(values, "tocsr"):  # a sparse matrix of weights
            raise TypeError(f"With places, {name} has a value for each cell. Use `regions`.")
        shape, axes = np.shape(values), len(self.shape)
        if axes > 1 and shape[:axes] == self.shape:
            return np.asanyarray(values).reshape(-1, *shape[axes:])
        if shape and shape[0] != np.prod(self.shape):
            raise ValueError(f"The places have shape {self.shape}, but {name} has shape {shape}.")
        return values

    def shaped(self, values: NDArray, name: str, extra: Mapping[str, Any]) -> Any:
        """From values with an axis of k. `extra` has the labels of the others, by their names.

        Draws come before that axis, and classes after it.
        """
        first = int("draw" in extra)
        return values.reshape(*values.shape[:first], *self.shape, *values.shape[first + 1 :])

    def collected(self, layers: dict[str, Any]) -> Any:
        """Several results of `shaped`, as one thing of its own kind."""
        return layers
