"""A fit's own float64 copy of the training data."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from jaxgp.aliases import AnyArray
from jaxgp.data.arrays import as_known, as_points, as_response
from jaxgp.data.columns import CATEGORIES, NUMBERS, Column, holds_plain_numbers, read_columns
from jaxgp.data.names import Names, column_names
from jaxgp.data.schema import Coded, Schema, check_columns
from jaxgp.parameters import is_traced
from jaxgp.runtime.forks import check_not_forked


class Data(NamedTuple):
    """The rows that have a response."""

    X: NDArray  # (n, d)
    y: NDArray  # (n,)
    covariates: NDArray  # (n, p), where p may be 0
    kept: NDArray  # for each of the caller's rows, whether it is here
    input_names: Names | None
    covariate_names: Names | None
    # None if the table's kinds are unknown, or if there was no table.
    input_schema: Schema | None = None
    covariate_schema: Schema | None = None
    offset: NDArray | None = None  # (n,)
    crs: str | None = None  # as `Places` has it, if they were given

    @classmethod
    def read(
        cls,
        X: ArrayLike,
        y: ArrayLike,
        covariates: ArrayLike | None,
        level: bool = True,
        offset: ArrayLike | None = None,
        weights: ArrayLike | None = None,
    ) -> "Data":
        """Check and copy the caller's data, leaving out rows with no y or no weight.

        `level` says whether the model has an intercept, against which categories are contrasted.
        """
        if is_traced((X, y, covariates, offset, weights)):
            raise TypeError("jg.fit runs on the host. Under jit or grad, use jg.log_likelihood.")
        check_not_forked()
        inputs = read_columns(X, "X")
        response, kept = observed_rows(y, weights, _rows_in(inputs, "X"))
        if not kept.any():
            raise ValueError("There is nothing to fit: y has no values, or none with any weight.")
        check_columns(inputs, "X", kept)
        schema = Schema.of(column_names(X), inputs, kept, True)
        points, blank = schema.codes(_rows_of(inputs, kept)), np.zeros((kept.sum(), 0))
        data = cls(points, response[kept], blank, kept, schema.names, None, schema)
        if offset is not None:
            data = data._replace(offset=as_known(offset, kept, "offset")[kept])
        if covariates is None:
            return data
        columns = read_columns(covariates, "covariates")
        _check_rows(len(kept), _rows_in(columns, "covariates"))
        check_columns(columns, "covariates", kept)
        schema = Schema.of(column_names(covariates), columns, kept, level)
        return data._replace(
            covariates=schema.contrasts(_rows_of(columns, kept), "covariates"),
            covariate_names=schema.contrast_names if CATEGORIES in schema.kinds else schema.names,
            covariate_schema=schema,
        )

    @property
    def known_term(self) -> NDArray | float:
        """The offset, or zero."""
        return 0.0 if self.offset is None else self.offset

    def whole_offset(self, coefficients: NDArray) -> NDArray:
        """The (n,) terms that are added to the model's function: that, and the covariates'."""
        return self.covariates @ coefficients + self.known_term

    def spread(self, values: NDArray, filler: ArrayLike) -> NDArray:
        """Values in the caller's rows, so that an error can name the right one."""
        rows = np.full((len(self.kept), *values.shape[1:]), filler)
        rows[self.kept] = values
        return rows

    def subset(self, chosen: NDArray) -> "Data":
        """The rows that an (n,) mask chooses."""
        rows = {name: getattr(self, name)[chosen] for name in ("X", "y", "covariates")}
        offset = None if self.offset is None else self.offset[chosen]
        return self._replace(**rows, offset=offset, kept=self.spread(chosen, False))

    def with_inputs(self, columns: list[int]) -> "Data":
        """The same rows, with only these inputs."""

        def chosen(entries: tuple | None) -> Any:
            return entries and tuple(entries[k] for k in columns)

        schema = self.input_schema and Schema._make(map(chosen, self.input_schema))
        names = chosen(self.input_names)
        return self._replace(X=self.X[:, columns], input_names=names, input_schema=schema)

    def new_rows(
        self, X_new: ArrayLike | Coded, covariates: ArrayLike | Coded | None, needed: bool
    ) -> tuple[AnyArray, AnyArray]:
        """New points and their covariates, as the fit holds its own."""
        if schema := _needed(self.input_schema, X_new):
            X_new = Coded(schema.codes(schema.read(X_new, "X_new")))
        points = as_points(_plain(X_new), "X_new", self.X.shape[1], self.input_names)
        width = self.covariates.shape[1]
        if covariates is None and not (needed and width):
            return points, np.zeros((len(points), width))
        if covariates is None or not (width or self.covariate_schema):
            given = "none" if covariates is None else "some"
            raise ValueError(f"The fit has {width} covariates, but {given} were given here.")
        if schema := _needed(self.covariate_schema, covariates):
            table: AnyArray = schema.contrasts(schema.read(covariates, "covariates"), "covariates")
        else:
            table = as_points(_plain(covariates), "covariates", width, self.covariate_names)
        _check_rows(len(points), len(table))
        return points, table

    @property
    def covariate_labels(self) -> list[str]:
        """How summaries and errors refer to each covariate."""
        names = self.covariate_names or range(self.covariates.shape[1])
        return [f"covariates[{name!r}]" for name in names]


def observed_rows(y: ArrayLike, weights: ArrayLike | None, rows: int) -> tuple[NDArray, NDArray]:
    """The response in float64, and which rows have one that counts."""
    response = np.asarray(as_response(y, rows, allow_missing=True), np.float64)
    kept = ~np.isnan(response)
    if weights is None:
        return response, kept
    values = as_known(weights, kept, "weights")
    if len(negative := np.flatnonzero(values < 0)):
        raise ValueError(f"weights is {values[negative[0]]} in row {negative[0]}, below zero.")
    return response, kept & (values > 0)


def _rows_in(columns: dict[Hashable, Column], name: str) -> int:
    if not columns:
        raise ValueError(f"{name} must have shape (n, d) or (n,), but has no columns.")
    return len(next(iter(columns.values())).values)


def _rows_of(columns: dict[Hashable, Column], kept: NDArray) -> dict[Hashable, Column]:
    return {key: column._replace(values=column.values[kept]) for key, column in columns.items()}


def _needed(schema: Schema | None, table: ArrayLike | Coded) -> Schema | None:
    """The schema, unless the table is to be taken as the numbers that it holds."""
    if schema is None or isinstance(table, Coded) or is_traced(table):
        return None
    return None if set(schema.kinds) == {NUMBERS} and holds_plain_numbers(table) else schema


def _plain(table: ArrayLike | Coded) -> ArrayLike:
    return table.values if isinstance(table, Coded) else table


def _check_rows(points: int, rows: int) -> None:
    if rows != points:
        raise ValueError(f"There are {points} points, but covariates has {rows} rows.")
