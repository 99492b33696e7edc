"""Pictures of how a fit went, and of `jaxgp.diagnostics`."""

from typing import Any

import numpy as np
from scipy.special import ndtri

from jaxgp import diagnostics
from jaxgp.diagnostics import NeighborCheck, Validation, Variogram
from jaxgp.fitting import Fit
from jaxgp.plot.canvas import Axes, Panels, new_axes, one_per_point, thinning

_LEVELS = 0.1, 0.3, 0.5, 0.7, 0.8, 0.9, 0.95, 0.99  # of the intervals whose coverage is drawn
_TAIL = 3  # standard deviations; thinning would hide the few residuals beyond
_NEGLIGIBLE_GAIN = 1e-3  # a converged fit may leave this much, so the axis is linear below it
_GUIDE: dict[str, Any] = {"color": "grey", "linewidth": 0.8}


def trace(fit: Fit, *, ax: Axes | None = None) -> Axes:
    """How far below the final log-likelihood each step of a fit was."""
    ax = ax or new_axes()
    ax.plot(fit.trace[-1] - fit.trace, ".-")
    ax.set_yscale("symlog", linthresh=_NEGLIGIBLE_GAIN)
    ax.locator_params(axis="x", integer=True)
    ax.set(xlabel="step", ylabel="log-likelihood still to gain")
    return ax


def residuals(fit: Fit, *, axes: Panels | None = None) -> Panels:
    """The residuals against normal quantiles, and over the first input or two."""
    values, X = diagnostics.residuals(fit), fit.data.X
    left, right = axes = new_axes(1, 2, figsize=(10, 4)) if axes is None else axes
    # The tails matter most, so they keep all their points.
    normal, some = ndtri((np.arange(len(values)) + 0.5) / len(values)), thinning(len(values))
    shown = np.union1d(np.arange(len(values))[some], np.flatnonzero(abs(normal) > _TAIL))
    left.plot(normal[shown], np.sort(values)[shown], ".", markersize=3)
    left.axline((0, 0), slope=1, **_GUIDE)
    left.set(xlabel="normal quantile", ylabel="residual")
    height = values if X.shape[1] == 1 else X[:, 1]
    dots = right.scatter(
        X[some, 0], height[some], 6, values[some], cmap="coolwarm", vmin=-_TAIL, vmax=_TAIL
    )
    right.figure.colorbar(dots, ax=right, label="residual")
    return axes


def validation(result: Validation, *, axes: Panels | None = None) -> Panels:
    """Held-out values against their predictions, and the coverage of intervals at each level."""
    observed, some = result.prediction.observed, thinning(len(result.y))
    left, right = axes = new_axes(1, 2, figsize=(10, 4)) if axes is None else axes
    y = observed.outcomes(result.y)
    left.plot(one_per_point(observed.mean)[some], y[some], ".", markersize=3)
    left.axline((y.mean(),) * 2, slope=1, **_GUIDE)
    left.set(xlabel="predicted", ylabel="held out")
    ends = map(observed.interval, _LEVELS)
    right.plot(_LEVELS, [np.mean((low <= y) & (y <= high)) for low, high in ends], "o-")
    right.axline((0, 0), slope=1, **_GUIDE)
    right.set(xlabel="level", ylabel="coverage")
    return axes


def variogram(result: Variogram, *, ax: Axes | None = None) -> Axes:
    """The empirical variogram against the fitted one."""
    ax = ax or new_axes()
    ax.plot(result.distance, result.empirical, "o", label="data")
    ax.plot(result.distance, result.fitted, label="model")
    ax.set(xlabel="distance", ylabel="semivariance", ylim=(0, None))
    ax.legend()
    return ax


def neighbor_check(result: NeighborCheck, *, ax: Axes | None = None) -> Axes:
    """How far each estimate moves with more neighbours."""
    ax, reach = ax or new_axes(), max(1.0, 1.1 * result.largest)
    ax.barh([label.replace("$", r"\$") for label in result.shifts], list(result.shifts.values()))
    ax.axvline(0, **_GUIDE)
    ax.set(xlabel="shift in standard errors", xlim=(-reach, reach))
    return ax
