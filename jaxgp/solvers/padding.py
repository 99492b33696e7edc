"""Padding data to a round number of rows, so that problems of similar sizes share compiled code."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from jaxgp.model import GP
from jaxgp.runtime.buckets import pad_rows
from jaxgp.solvers.capabilities import AbsentRows
from jaxgp.solvers.contract import Plan


class Padded(NamedTuple):
    """A plan that ignores all but its first `real_rows`, and the way to pad data for it."""

    plan: Plan
    real_rows: int

    @classmethod
    def of(cls, plan: Plan, lasting: bool = False) -> "Padded":
        """Pad the plan, if it can ignore rows and that costs little."""
        rows = plan.sites.shape[0]
        if (paddable := plan.offers(AbsentRows)) and (size := paddable.round_size(lasting)):
            return cls(paddable.extended(size), rows)
        return cls(plan, rows)

    @property
    def present(self) -> NDArray:
        """Which rows are real."""
        return np.arange(self.plan.sites.shape[0]) < self.real_rows

    def rows(self, values: ArrayLike, filler: float | None = None) -> NDArray:
        """Values by row, followed by `filler` or else by repeats of the last."""
        return pad_rows(values, self.plan.sites.shape[0], filler)

    def model(self, gp: GP) -> GP:
        """The model, with any values that it holds by row padded."""
        return gp.replace(likelihood=gp.likelihood.map_rows(self.rows))
