"""The slope of a fit in an input whose coefficient varies."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jaxgp.data.places import Cells
from jaxgp.data.schema import Coded
from jaxgp.fitting.data import Data
from jaxgp.fitting.effects import input_number
from jaxgp.fitting.new_rows import NewRows
from jaxgp.kernels import Kernel, VaryingCoefficient
from jaxgp.kernels.algebra import terms_of
from jaxgp.kernels.columns import inputs_used
from jaxgp.runtime.host import host_float64


class Slope(NamedTuple):
    """It is these terms where the input is 1, plus the coefficient of the same covariate."""

    column: int
    terms: list[int]
    along: list[int]  # the inputs on which it depends
    covariate: NDArray  # (p,) 1 for any covariate that is the same column

    @classmethod
    def of(cls, kernel: Kernel, data: Data, column: int | str) -> "Slope":
        """For a fit's kernel and data."""
        place, width = input_number(column, data), data.X.shape[1]
        terms = {
            k: term
            for k, term in enumerate(terms_of(kernel))
            if isinstance(term, VaryingCoefficient) and int(term.column) % width == place
        }
        if not terms:
            raise ValueError(f"No term of {kernel} is a VaryingCoefficient of {column!r}.")
        with host_float64():
            used = {k for term in terms.values() for k in inputs_used(term, data.X)}
        # A covariate that is z in other units, or not centred, has a multiple of its slope.
        z, others = (own - own.mean(axis=0) for own in (data.X[:, place], data.covariates))
        rates = z @ others / (z @ z or 1.0)
        same = np.linalg.norm(others - np.outer(z, rates), axis=0) <= 1e-6 * np.linalg.norm(
            others, axis=0
        )
        return cls(place, list(terms), sorted(used - {place}), np.where(same, rates, 0.0))

    def points(self, data: Data, X_new: Any, mask: Any) -> tuple[NDArray, Cells | None]:
        """Whole points, from ones that need only have the inputs on which the slope depends."""
        plain = isinstance(X_new, Coded | np.ndarray | list)
        is_whole = plain and np.shape(getattr(X_new, "values", X_new))[1:] == data.X.shape[1:]
        inputs = list(range(data.X.shape[1])) if is_whole else self.along
        rows = NewRows.read(data.with_inputs(inputs), X_new, whole=False, mask=mask)
        points = np.repeat(data.X[:1], len(rows.points), axis=0)
        points[:, inputs], points[:, self.column] = rows.points, 1.0
        return points, rows.cells
