"""Rows are matched by position, so pandas objects must agree on what their rows are."""

import itertools
from collections.abc import Mapping

from jaxgp.parameters.labelled import index_of


def check_aligned(parts: Mapping[str, object]) -> None:
    """Raise if two of the named parts have as many rows, under different indexes.

    Reordering by label would be wrong for a series whose index is only the default one.
    """
    columns = {
        name if part is column else f"{name}[{key!r}]": column
        for name, part in parts.items()
        for key, column in (part.items() if isinstance(part, dict) else [(None, part)])
    }
    indexes = [
        (name, index) for name, part in columns.items() if (index := index_of(part)) is not None
    ]
    for (first, expected), (name, index) in itertools.pairwise(indexes):
        if len(index) == len(expected) and not index.equals(expected):
            raise ValueError(
                f"{first} and {name} have different indexes, so their rows may not match. Match "
                f"them by label with `.loc[{first}.index]`, or by position with `.to_numpy()`."
            )
