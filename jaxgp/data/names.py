"""Column names, which pandas allows to be any hashable object, and matching by them."""

import dataclasses
from collections.abc import Hashable

import numpy as np

type Names = tuple[Hashable, ...]


@dataclasses.dataclass(frozen=True, repr=False)
class PrintedName:
    """Stands for a name that a file cannot hold, such as an interval or a date.

    It matches the column whose name is neither text nor a number, and prints the same.
    """

    text: str  # the name's `str`
    shown: str = dataclasses.field(compare=False)  # its `repr`, which varies between releases

    def __str__(self) -> str:
        return self.text

    def __repr__(self) -> str:
        return self.shown


def column_names(table: object) -> Names | None:
    """The column names of a dict or of a pandas, Polars or Arrow table; otherwise None."""
    if isinstance(table, dict):
        return tuple(table)
    kind = type(table)  # pandas would take a series' label or a frame's column for an attribute
    found = next((name for name in ("column_names", "columns") if hasattr(kind, name)), None)
    return None if found is None else tuple(getattr(table, found))


def portable(name: Hashable) -> Hashable:
    """The name in terms that a file can hold: text, numbers, `PrintedName`s and tuples of them."""
    if isinstance(name, tuple):
        return tuple(map(portable, name))
    if name is None or isinstance(name, str | np.bool_):
        return name
    # NaN equals nothing, so it too is matched by how it prints.
    if isinstance(name, int | float | np.number) and name == name:
        return name
    return PrintedName(str(name), repr(name))


def matched(own: Names, required: Names | None, name: str) -> Names:
    """Those of a frame's own names that are required, in the required order."""
    if len(set(own)) < len(own):
        raise ValueError(f"{name} has repeated column names: {list(own)}.")
    if required is None:
        return own
    if set(required) <= set(own):
        return required
    by_portable = {portable(key): key for key in own}
    if len(by_portable) < len(own) or not set(map(portable, required)) <= by_portable.keys():
        raise ValueError(f"{name} has columns {list(own)}, but the fit needs {list(required)}.")
    return tuple(by_portable[portable(key)] for key in required)
