"""Reading rows that a fit has not seen, in whatever form they come."""

from typing import Any, NamedTuple

import numpy as np

from jaxgp.aliases import AnyArray, Numeric
from jaxgp.data.alignment import check_aligned
from jaxgp.data.arrays import as_per_row
from jaxgp.data.names import Names, column_names
from jaxgp.data.places import Cells, places_of
from jaxgp.data.places.cells import check_same_system, table_of
from jaxgp.data.places.contract import Places
from jaxgp.fitting.data import Data
from jaxgp.parameters import is_traced


class NewRows(NamedTuple):
    """As a fit holds its own."""

    points: AnyArray  # (k, d)
    covariates: AnyArray  # (k, p)
    offset: Numeric
    known: dict[str, Any]  # whatever else was given by row
    cells: Cells | None  # if they came as places
    table: Any  # the inputs before they were coded

    @classmethod
    def read(cls, data: Data, X_new: Any, whole: bool = True, **given: Any) -> "NewRows":
        """With any `covariates`, `offset` and `mask`, which a `whole` prediction may need."""
        known = {name: part for name, part in given.items() if part is not None}
        check_aligned({"X_new": X_new, **known})
        mask, cells = known.pop("mask", None), None
        names = data.covariate_schema.names if data.covariate_schema else data.covariate_names
        wanted = names if whole and "covariates" not in known else None
        if places := places_for(data, X_new, wanted):
            X_new = inputs_of(data, places)
            if wanted:
                known["covariates"] = table_of(places, wanted, "covariates")
            elif "covariates" in known:
                table = places.flat(known["covariates"], "covariates")
                if names and set(names) <= set(column_names(table) or ()):
                    table = {name: table[name] for name in names}  # gaps in others are no matter
                known["covariates"] = table
            cells = Cells.of(places, mask, {"X_new": X_new, **known})
            X_new = cells.rows(X_new, "X_new")
            known = {name: cells.rows(part, name) for name, part in known.items()}
        elif mask is not None:
            raise TypeError("A mask needs a jg.Grid, an xarray object or GeoPandas points.")
        elif wanted and data.input_names and set(wanted) <= set(column_names(X_new) or ()):
            known["covariates"] = X_new
        points, covariates = data.new_rows(X_new, known.pop("covariates", None), whole)
        if whole and data.offset is not None and "offset" not in known:
            raise ValueError("The fit has an offset, so give one here too; 0 leaves it out.")
        offset = as_per_row(known.pop("offset", 0.0), len(points), "offset")
        covariates = covariates if is_traced(covariates) else np.asarray(covariates, np.float64)
        return cls(points, covariates, offset, known, cells, X_new)


def places_for(data: Data, X_new: Any, also: Names | None = None) -> Places | None:
    """The places that new points stand for, if they are not just an array of coordinates."""
    names, width = data.input_names or (), data.X.shape[1]
    places = places_of(X_new, (*names, *(also or ())), from_places=data.crs is not None)
    if places is None:
        return None
    if (values := places.own_values()) is not None:
        # An xarray array may hold the coordinates themselves, with one row for each point.
        has_inputs = names and all(places.column(name) is not None for name in names)
        if not has_inputs and np.shape(values)[1:] in ((width,), *[()] * (width == 1)):
            return None
    check_same_system(data.crs, places.crs)
    return places


def inputs_of(data: Data, places: Places) -> dict[Any, Any]:
    """Their columns for a fit's inputs: by name, or in order if either side has no names."""
    own, names = places.inputs(), data.input_names
    if names and own != tuple(range(len(own))):
        return table_of(places, names, "inputs")
    if len(own) != data.X.shape[1]:
        raise ValueError(f"The places have {list(own)}, but the fit has {data.X.shape[1]} inputs.")
    return dict(zip(names or own, map(places.column, own), strict=True))
