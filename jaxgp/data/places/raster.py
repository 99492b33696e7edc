"""xarray's arrays and data sets. This is imported only when one is given."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import NDArray

from jaxgp.data.names import Names
from jaxgp.data.places.contract import Places

# Files keep rows before columns, but kernels and plots take eastings first, and time last.
_EAST, _NORTH = (
    {"x", "lon", "longitude", "east", "easting"},
    {"y", "lat", "latitude", "north", "northing"},
)


class Raster(Places):
    """The cells of an array, or those that a data set's `needed` variables span."""

    def __init__(self, source: xr.DataArray | xr.Dataset, needed: Names | None) -> None:
        self.array = source if isinstance(source, xr.DataArray) else None
        self.dataset = source = _as_dataset(source)
        used = [source[name] for name in needed or () if self._has(name)]
        if self.array is not None or not used:
            used = [*source.data_vars.values()] or [source[name] for name in source.dims]
        spanned = {dim for own in used for dim in own.dims}
        # The order is that of the variables, and failing those of the coordinates.
        order = [dim for own in source.data_vars.values() for dim in own.dims] + [*source.dims]
        self.sizes = {dim: source.sizes[dim] for dim in order if dim in spanned}
        self.shape = tuple(self.sizes.values())
        self.coords = {k: v for k, v in source.coords.items() if set(v.dims) <= spanned}
        self.mapping = next((k for k, v in self.coords.items() if "crs_wkt" in v.attrs), None)
        self.crs = self.coords[self.mapping].attrs["crs_wkt"] if self.mapping else ""

    def inputs(self) -> Names:
        dims = [dim for dim, size in reversed(self.sizes.items()) if size > 1]
        dims.sort(key=lambda dim: (str(dim).lower() not in _EAST, str(dim).lower() not in _NORTH))
        return *dims, *(self.dataset.data_vars if self.array is None else ())

    def column(self, name: Hashable) -> Any:
        return self.flat(self.dataset[name], repr(name)) if self._has(name) else None

    def own_values(self) -> Any:
        return self.array

    def flat(self, values: Any, name: str) -> Any:
        if isinstance(values, xr.Dataset):
            return super().flat(dict(_as_dataset(values).data_vars), name)
        if not isinstance(values, xr.DataArray):
            return super().flat(values, name)
        values = values.squeeze([dim for dim in values.dims if values.sizes[dim] == 1], drop=True)
        try:
            xr.align(values, self.dataset, join="exact", copy=False)
            whole = values.variable.set_dims(self.sizes).transpose(*self.sizes)
        except ValueError as error:
            raise ValueError(f"{name} is not on the same grid as the places: {error}") from error
        series = pd.Series(whole.values.ravel())
        # A file that was opened without masking still holds its mark for "no data".
        blank = values.attrs.get("_FillValue", values.attrs.get("missing_value"))
        series = series if blank is None else series.mask(series == blank)
        dtype = values.dtype
        return (
            series.astype(dtype) if isinstance(dtype, pd.api.extensions.ExtensionDtype) else series
        )

    def shaped(self, values: NDArray, name: str, extra: Mapping[str, Any]) -> Any:
        dims = sorted([*self.sizes, *extra], key=lambda dim: dim != "draw")
        coords = {**self.coords, **extra}
        array = xr.DataArray(super().shaped(values, name, extra), coords, dims, name)
        array = array.transpose(*extra, ...)  # a GeoTIFF's bands come first
        array.encoding = {"_FillValue": np.nan}
        if self.mapping:
            array.encoding["grid_mapping"] = self.mapping
        return array

    def collected(self, layers: dict[str, Any]) -> Any:
        return xr.Dataset(layers)

    def _has(self, name: Hashable) -> bool:
        return name in self.dataset.variables or name in self.dataset.dims


def _as_dataset(source: xr.DataArray | xr.Dataset) -> xr.Dataset:
    """With any reference system among the coordinates, where NetCDF makes it a variable."""
    if isinstance(source, xr.DataArray):
        unnamed = source.name is None or source.name in source.coords
        return source.to_dataset(name="_values" if unnamed else source.name)
    return source.set_coords([k for k, v in source.data_vars.items() if "crs_wkt" in v.attrs])
