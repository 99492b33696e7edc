"""What a fit remembers of a table's columns, so that new rows are read in the same way."""

from collections.abc import Hashable, Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from jaxgp.aliases import AnyArray
from jaxgp.data.arrays import check_finite
from jaxgp.data.columns import CATEGORIES, DATES, DURATIONS, NUMBERS, Column, label_of, read_columns
from jaxgp.data.names import Names, column_names


class Coded(NamedTuple):
    """Rows that are already as a fit holds them: in seconds, level numbers and contrasts."""

    values: AnyArray


class Schema(NamedTuple):
    """Each field has an entry for each column."""

    names: Names | None
    kinds: tuple[str, ...]
    zones: tuple[str | None, ...]
    levels: tuple[tuple[str, ...], ...]  # of categories
    references: tuple[int, ...]  # how many of the first levels have no contrast: 1, or 0

    @classmethod
    def of(
        cls, names: Names | None, columns: Mapping[Hashable, Column], kept: NDArray, level: bool
    ) -> "Schema":
        """For the kept rows. Unless the model has a `level`, the first category supplies it."""
        kinds, own = tuple(column.kind for column in columns.values()), columns.values()
        levels = tuple(
            tuple(column.levels[int(k)] for k in np.unique(column.values[kept]))
            if column.levels
            else ()
            for column in own
        )
        first = kinds.index(CATEGORIES) if CATEGORIES in kinds and not level else None
        references = tuple(int(k != first) for k in range(len(kinds)))
        return cls(names, kinds, tuple(column.zone for column in own), levels, references)

    @property
    def timed(self) -> tuple[bool, ...]:
        """Which columns are in seconds."""
        return tuple(kind in (DATES, DURATIONS) for kind in self.kinds)

    @property
    def contrast_names(self) -> Names:
        """Those of the columns of `contrasts`."""
        return tuple(
            label
            for name, levels, skipped in zip(self._keys, self.levels, self.references, strict=True)
            for label in ([f"{name}={level}" for level in levels[skipped:]] if levels else [name])
        )

    def read(self, table: object, name: str) -> dict[Hashable, Column]:
        """The columns of new rows, having checked that they hold what the fit's did."""
        columns = read_columns(table, name, self.names)
        if len(columns) != len(self.kinds):
            raise ValueError(
                f"{name} has {len(columns)} columns, but the training data have {len(self.kinds)}."
            )
        check_columns(columns, name)
        for key, column, kind, zone in zip(
            self._keys, columns.values(), self.kinds, self.zones, strict=True
        ):
            same = (column.kind, column.zone is None) == (kind, zone is None)
            labels = (column.kind, kind) == (NUMBERS, CATEGORIES) and column_names(table)
            if not (same or labels) and len(column.values):
                raise TypeError(
                    f"Column {key!r} of {name} holds {_described(column.kind, column.zone)}, but "
                    f"the fit was given {_described(kind, zone)}."
                )
        return columns

    def with_levels_of(self, table: object, name: str) -> "Schema":
        """The same, knowing also the levels that only these new rows have."""
        pairs = zip(self.read(table, name).values(), self.levels, strict=True)
        return self._replace(levels=tuple((*own, *_places(new, own)[1]) for new, own in pairs))

    def codes(self, columns: Mapping[Hashable, Column]) -> NDArray:
        """The (n, d) numbers. A level is its place among the fit's, and new ones follow those."""
        pairs = zip(columns.values(), self.levels, strict=True)
        return np.column_stack([_places(*pair)[0] for pair in pairs]).astype(np.float64)

    def contrasts(self, columns: Mapping[Hashable, Column], name: str) -> NDArray:
        """The (n, p) numbers, with an indicator for each level but the reference."""
        parts = []
        for key, column, levels, skipped in zip(
            self._keys, columns.values(), self.levels, self.references, strict=True
        ):
            values, new = _places(column, levels)
            if new:
                raise ValueError(
                    f"Column {key!r} of {name} has the level {new[0]!r}, which the fit has not "
                    f"seen. It knows {list(levels)}."
                )
            parts.append(values[:, None] == np.arange(skipped, len(levels)) if levels else values)
        return np.column_stack(parts).astype(np.float64)

    @property
    def _keys(self) -> Names:
        return self.names or tuple(range(len(self.kinds)))


def check_columns(
    columns: Mapping[Hashable, Column], name: str, needed: NDArray | bool = True
) -> None:
    """Raise unless every entry of the needed rows is there."""
    values = [np.where(needed, column.values, 0) for column in columns.values()]
    check_finite(np.column_stack(values), name, tuple(columns))


def _places(column: Column, levels: tuple[str, ...]) -> tuple[NDArray, list[str]]:
    """A category's values as places among these levels, and the levels that it adds to them."""
    if not levels:
        return column.values, []
    found, rows = np.unique(column.values, return_inverse=True)
    labels = [column.levels[int(k)] if column.levels else label_of(k) for k in found]
    places = {level: k for k, level in enumerate(levels)}
    numbers = np.array([places.setdefault(label, len(places)) for label in labels], float)
    return numbers[rows], list(places)[len(levels) :]


def _described(kind: str, zone: str | None) -> str:
    return kind + (f" in the zone {zone}" if zone else " with no zone" if kind == DATES else "")
