"""Recognising places, and going between their cells and a table's rows."""

import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jaxgp.data.columns import read_columns
from jaxgp.data.names import Names
from jaxgp.data.places.contract import Places
from jaxgp.data.places.grid import rows_of


def places_of(source: Any, needed: Names | None = None, from_places: bool = True) -> Places | None:
    """The places that something stands for, if it is of a kind that does.

    `needed` names a fit's columns, and `from_places` says whether it was itself given places.
    """
    if isinstance(source, Places):
        return source
    if _is_from(source, "xarray", "DataArray", "Dataset"):
        from jaxgp.data.places.raster import Raster

        return Raster(source, needed)
    if _is_from(source, "geopandas", "GeoSeries", "GeoDataFrame"):
        from jaxgp.data.places.points import Points

        return Points(source, columns_first=not from_places)
    return None


def _is_from(source: object, library: str, *kinds: str) -> bool:
    module = sys.modules.get(library)  # whoever has one of its objects has imported it
    return module is not None and isinstance(source, tuple(getattr(module, k) for k in kinds))


class Cells(NamedTuple):
    """Those of some places that are to be predicted."""

    places: Places
    chosen: NDArray  # their numbers

    @classmethod
    def of(cls, places: Places, mask: Any, parts: Mapping[str, Any]) -> "Cells":
        """The cells that the mask keeps, and where none of the named parts is missing."""
        kept = np.ones(np.prod(places.shape, dtype=int), bool)
        if mask is not None:
            flags = np.asarray(places.flat(mask, "mask"))
            if flags.dtype != bool or flags.shape != kept.shape:
                raise TypeError(f"mask must be Boolean, of shape {places.shape}: True to predict.")
            kept &= flags
        for name, part in parts.items():
            if isinstance(part, Mapping) or np.ndim(part):
                for column in read_columns(places.flat(part, name), name).values():
                    kept &= ~np.isnan(column.values)
        return cls(places, np.flatnonzero(kept))

    def rows(self, values: Any, name: str) -> Any:
        """From values for every cell, those for these."""
        return rows_of(self.places.flat(values, name), self.chosen)

    def spread(self, values: Any, name: str, extra: Mapping[str, Any] | None = None) -> Any:
        """From (k, ...) values for these cells, the places' own form, with NaN at the others."""
        whole = np.full((np.prod(self.places.shape, dtype=int), *np.shape(values)[1:]), np.nan)
        whole[self.chosen] = values
        extra = extra or {}
        return self.places.shaped(whole.swapaxes(0, 1) if "draw" in extra else whole, name, extra)


def table_of(places: Places, names: Names, purpose: str) -> dict[Any, Any]:
    """The named columns."""
    table = {name: places.column(name) for name in names}
    if lacking := [name for name, column in table.items() if column is None]:
        raise ValueError(
            f"The places have {list(places.inputs())}, but the fit needs {lacking} as {purpose}."
        )
    return table


def check_same_system(fitted: str | None, given: str) -> None:
    """Raise if both reference systems are known, and differ."""
    if not fitted or not given or fitted == given:
        return
    from pyproj import CRS  # which GeoPandas and rioxarray both install

    if not CRS(fitted).equals(given, ignore_axis_order=True):
        raise ValueError(
            f"The fit's coordinates are in {CRS(fitted).name}, but these are in {CRS(given).name}. "
            "Convert them first, with `to_crs` or `rio.reproject`."
        )
