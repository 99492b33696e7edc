"""Rows that were added to a response plan. New points find their own sets, so these need none."""

import dataclasses
from typing import NoReturn, Self

import equinox as eqx
import jax
import numpy as np
from jax import Array

from jaxgp.runtime.buckets import bucket
from jaxgp.solvers.capabilities import AbsentRows, Appending
from jaxgp.solvers.contract import Plan, Prior, Unsupported
from jaxgp.solvers.sites import Sites
from jaxgp.solvers.vecchia.plan import Layout
from jaxgp.solvers.vecchia.prediction import SparseConditioned
from jaxgp.solvers.vecchia.prediction_sets import Reach

PADDING = 2**13  # rows; absent sets are skipped, so the steps can be coarse

_QUICKLY_PLANNED = 2**14  # rows, in a few hundredths of a second
_MOST_ADDED = 0.05  # of the planned rows; gaps are filled from the coarse levels, which lack them


def given_responses(
    prior: Prior, columns: Array, layout: Layout, reach: Reach, size: int
) -> SparseConditioned:
    """The posterior in which new points condition on the observations themselves."""
    rows = layout.rows
    prior = Prior(prior.kernel, prior.X[rows], prior.noise[rows]).floored(size)
    return SparseConditioned(prior, columns[rows], layout.order, reach)


class AppendedPlan(Appending, AbsentRows):
    """The added rows come last, both as nodes and in the order."""

    layout: Layout
    reach: Reach = eqx.field(static=True)
    size: int = eqx.field(static=True)
    planned_rows: int = eqx.field(static=True)

    @property
    def factor_size(self) -> int:
        return self.size

    def appended(self, count: int) -> Plan | None:
        rows, inputs = self.sites.shape
        if rows <= _QUICKLY_PLANNED or rows + count > (1 + _MOST_ADDED) * self.planned_rows:
            return None
        added = np.arange(rows, rows + count, dtype=np.int32)
        layout = Layout(*(np.append(part, added) for part in self.layout))
        sites = Sites((rows + count, inputs), self.sites.float32_problem)
        return dataclasses.replace(self, sites=sites, layout=layout)

    def condition(self, prior: Prior, columns: Array) -> SparseConditioned:
        return given_responses(prior, columns, self.layout, self.reach, self.size)

    def round_size(self, lasting: bool = False) -> int:
        return bucket(self.sites.shape[0], PADDING)

    def extended(self, size: int) -> Self:
        layout = jax.device_put(self.layout.padded(size))
        return dataclasses.replace(self, sites=Sites((size, self.sites.shape[1])), layout=layout)

    def log_density(self, prior: Prior, residual: Array) -> NoReturn:
        raise Unsupported("The added rows have no conditioning sets. Plan again for a density.")

    gram = log_density  # type: ignore[assignment]
