"""Checks of a fit that scale as the fit does. `jaxgp.plot` draws them."""

from jaxgp.diagnostics.comparison import Comparison, compare
from jaxgp.diagnostics.neighbors import NeighborCheck, check_neighbors
from jaxgp.diagnostics.scores import Scores, scores
from jaxgp.diagnostics.validation import Validation, cross_validate, leave_one_out, residuals
from jaxgp.diagnostics.variograms import Variogram, variogram

__all__ = [
    "Comparison",
    "NeighborCheck",
    "Scores",
    "Validation",
    "Variogram",
    "check_neighbors",
    "compare",
    "cross_validate",
    "leave_one_out",
    "residuals",
    "scores",
    "variogram",
]
