"""GeoPandas's points. This is imported only when some are given."""

from collections.abc import Hashable
from typing import Any

import geopandas
import numpy as np

from jaxgp.data.names import Names
from jaxgp.data.places.contract import Places

_COORDINATES = "x", "y"


class Points(Places):
    """A frame's rows. Its geometry gives `x` and `y`, unless columns of those names come first."""

    def __init__(self, source: Any, columns_first: bool) -> None:
        self.geometry, self.shape = source.geometry, (len(source),)
        is_frame = isinstance(source, geopandas.GeoDataFrame)
        self.columns = dict(source.drop(columns=self.geometry.name).items()) if is_frame else {}
        self.crs = source.crs.to_wkt() if source.crs else ""
        self.columns_first = columns_first

    def inputs(self) -> Names:
        return tuple(dict.fromkeys([*_COORDINATES, *self.columns]))

    def column(self, name: Hashable) -> Any:
        if name not in _COORDINATES or (self.columns_first and name in self.columns):
            return self.columns.get(name)
        if others := set(self.geometry.geom_type.dropna()) - {"Point"}:
            raise TypeError(
                f"The geometry must be points, but has a {min(others)}. Use its `centroid`."
            )
        return getattr(self.geometry, str(name))

    def collected(self, layers: dict[str, Any]) -> Any:
        if any(np.ndim(layer) > 1 for layer in layers.values()):
            raise ValueError("A column holds one number for each point. Use `.mean` for classes.")
        return geopandas.GeoDataFrame(layers, index=self.geometry.index, geometry=self.geometry)
