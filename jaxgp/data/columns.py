"""A table's columns as NumPy arrays, with what each one holds. Frames are read here alone."""

import datetime
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import NDArray

from jaxgp.data.names import Names, column_names, matched
from jaxgp.parameters.durations import in_seconds
from jaxgp.runtime.meshes import gathered

NUMBERS, DURATIONS, DATES, CATEGORIES = "numbers", "durations", "dates", "categories"


class Column(NamedTuple):
    """Times are in seconds, dates counted from 1970 in UTC. NaN marks a missing entry."""

    values: NDArray  # for categories, places in `levels`
    kind: str = NUMBERS
    zone: str | None = None
    levels: tuple[str, ...] = ()  # those that occur, in their declared order or else sorted


def is_table(data: object) -> bool:
    """Whether it is a frame, a series or an index, as against an array, a list or a number."""
    return column_names(data) is not None or hasattr(type(data), "to_frame")


def read_columns(table: Any, name: str, names: Names | None = None) -> dict[Hashable, Column]:
    """By name for a frame, in the order of `names` if they are given; otherwise by number."""
    if not is_table(table):
        array = _as_array(gathered(table) if isinstance(table, jax.Array) else table, name)
        if array.ndim not in (1, 2):
            raise ValueError(f"{name} must have shape (n, d) or (n,), but has shape {array.shape}.")
        columns = array[None] if array.ndim == 1 else array.T
        return {k: _from_entries(column, name) for k, column in enumerate(columns)}
    if (own := column_names(table)) is None:
        return {0: from_series(table, name)}
    keys = matched(own, names, name)
    if isinstance(table, dict):
        if (
            len(shapes := {np.shape(table[key]) for key in keys}) > 1
            or len(min(shapes, default=())) != 1
        ):
            raise ValueError(f"The columns of {name} must be vectors of one length: {shapes}.")
        return {key: read_columns(table[key], f"Column {key!r} of {name}")[0] for key in keys}
    import narwhals.stable.v2 as nw  # which arrays need not wait for

    series = list(nw.from_native(table, eager_only=True).iter_columns())
    return {key: from_series(series[own.index(key)], f"Column {key!r} of {name}") for key in keys}


def from_series(data: Any, name: str, numerals: bool = False) -> Column:
    """One series or index. With `numerals`, text and categories are read as numbers."""
    import narwhals.stable.v2 as nw

    series = nw.from_native(
        data.to_series() if hasattr(data, "to_series") else data, series_only=True
    )
    if str(getattr(native := series.to_native(), "dtype", "")).startswith("period"):
        series = nw.from_native(native.dt.to_timestamp(), series_only=True)
    dtype, present = series.dtype, ~series.is_null().to_numpy().astype(bool)
    zone, series = getattr(dtype, "time_zone", None), series.drop_nulls()
    if zone is not None:
        series = series.dt.convert_time_zone("UTC").dt.replace_time_zone(None)
    values, declared = series.to_numpy(), dtype in (nw.Categorical, nw.Enum)
    if not numerals and (declared or (len(values) and isinstance(values[0], str))):
        # Only an Enum has an order in Polars; its other categories are shared by all columns.
        ordered = dtype == nw.Enum or (declared and series.implementation.is_pandas_like())
        order = series.cat.get_categories().to_list() if ordered else None
        column = _categories(values, order, declared, name)
    else:
        column = from_array(values, name)
    if not present.all():
        spread = np.full(len(present), np.nan, np.result_type(column.values, np.float32))
        spread[present] = column.values
        column = column._replace(values=spread)
    return column._replace(zone=zone or column.zone)


def from_array(data: Any, name: str) -> Column:
    """An array or a list of any shape, whose entries are all of one kind."""
    array, kind, zone = _as_array(data, name), NUMBERS, None
    first = array.flat[0] if array.dtype == object and array.size else None
    try:
        if isinstance(first, datetime.date | np.datetime64) or hasattr(first, "to_timestamp"):
            array, zone = _dates(array)
        if array.dtype.kind == "M":
            array, kind = in_seconds(array - np.datetime64(0, "s")), DATES
        elif array.dtype.kind == "m" or isinstance(first, datetime.timedelta | np.timedelta64):
            array, kind = in_seconds(array), DURATIONS
        if array.dtype.kind in "OSU":
            array = array.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must hold numbers or times: {error}.") from error
    if array.dtype.kind == "c":
        raise TypeError(f"{name} must be real, but is complex.")
    values = np.ma.filled(array.astype(float), np.nan) if np.ma.is_masked(array) else array
    return Column(np.asarray(values), kind, zone)


def label_of(level: object) -> str:
    """A level as text, the same whether a file or a missing entry has made 3 into 3.0."""
    whole = isinstance(level, float | np.floating) and float(level).is_integer()
    return str(int(level) if whole else level)  # type: ignore[call-overload]


def is_missing(label: Any) -> bool:
    """Whether it is None, NaN, which differs from itself, or pandas's NA, which will not say."""
    return label is None or (label != label) is not False


def holds_plain_numbers(table: Any) -> bool:
    """Whether it has neither times nor text, as far as can be told at once."""
    return isinstance(table, jax.Array) or (
        not is_table(table) and _as_array(table, "The table").dtype.kind in "fiubc"
    )


def _from_entries(column: NDArray, name: str) -> Column:
    # An array that mixes text with numbers has made text of the numbers too.
    if len(column) and isinstance(column[0], str) and not all(map(_is_numeral, column)):
        return _categories(column, None, False, name)
    return from_array(column, name)


def _as_array(data: Any, name: str) -> NDArray:
    try:
        return data if np.ma.isMaskedArray(data) else np.asarray(data)
    except ValueError as error:
        raise TypeError(f"{name} must hold numbers or times: {error}.") from error


def _dates(objects: NDArray) -> tuple[NDArray, str | None]:
    """Python's or pandas's dates in UTC, and the zone of the first."""
    dates = [x.to_timestamp() if hasattr(x, "to_timestamp") else x for x in objects.flat]
    zones = [getattr(date, "tzinfo", None) for date in dates]
    if any(zones) and not all(zones):
        raise ValueError("some have a time zone and some have none")
    if zones[0]:
        dates = [date.astimezone(datetime.UTC).replace(tzinfo=None) for date in dates]
    if not all(isinstance(date, datetime.date | np.datetime64 | None) for date in dates):
        raise ValueError("some are dates and some are not")
    return np.array(dates, "datetime64[us]").reshape(objects.shape), zones[0] and str(zones[0])


def _categories(values: NDArray, order: list | None, declared: bool, name: str) -> Column:
    places: dict[Any, int] = {}
    codes = np.array([places.setdefault(x, len(places)) for x in values.tolist()], np.intp)
    if not declared and 2 * np.sum(np.array([_is_numeral(x) for x in places])[codes]) > len(codes):
        raise TypeError(
            f"{name} holds numbers as text, such as {next(filter(_is_numeral, places))!r}. "
            "Convert it to numbers, or to a categorical type if they are labels."
        )
    levels = [x for x in order if x in places] if order else sorted(places, key=label_of)
    ranks = np.argsort([places[level] for level in levels])
    return Column(ranks[codes].astype(float), CATEGORIES, None, tuple(map(label_of, levels)))


def _is_numeral(text: object) -> bool:
    try:
        float(str(text).replace(",", ""))
    except ValueError:
        return False
    return True
