"""Pictures of fits, kernels and diagnostics. It needs matplotlib, from the `plot` extra.

Each function draws on the axes given, or on a new figure, and returns the axes.
"""

from jaxgp.plot.checks import neighbor_check, residuals, trace, validation, variogram
from jaxgp.plot.models import band, components, curve, kernel, maps

__all__ = [
    "band",
    "components",
    "curve",
    "kernel",
    "maps",
    "neighbor_check",
    "residuals",
    "trace",
    "validation",
    "variogram",
]
