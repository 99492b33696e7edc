"""Grids, rasters and GeoPandas points, read as rows and answered in their own form."""

from jaxgp.data.places.cells import Cells, places_of
from jaxgp.data.places.grid import Grid

__all__ = ["Cells", "Grid", "places_of"]
