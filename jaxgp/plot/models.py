"""Pictures of fits, posteriors and kernels."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike, NDArray

from jaxgp.data.arrays import as_points
from jaxgp.data.columns import DATES, read_columns
from jaxgp.data.schema import Coded
from jaxgp.fitting import Fit
from jaxgp.fitting.effects import input_numbers
from jaxgp.fitting.slopes import Slope
from jaxgp.geometry import build_tree, nearest
from jaxgp.inference.posterior import Posterior
from jaxgp.inference.prediction import Prediction
from jaxgp.kernels import Kernel
from jaxgp.kernels.algebra import terms_of
from jaxgp.model import GP
from jaxgp.plot.canvas import Axes, Panels, new_axes, one_per_point, thinning
from jaxgp.runtime.host import host_float64

_CURVE_POINTS, _COMPONENT_POINTS, _KERNEL_POINTS = 300, 500, 400  # enough for lines to look smooth
_KERNEL_REACH = 4  # lengthscales, by when most kernels have died away


def band(
    t: ArrayLike,
    prediction: Prediction,
    *,
    level: float = 0.95,
    ax: Axes | None = None,
    **style: Any,
) -> Axes:
    """A prediction's median at the (k,) inputs `t`, in its interval. `style` goes to the line."""
    ax, (t, order) = ax or new_axes(), _ascending(t)
    (line,) = ax.plot(t, one_per_point(prediction.median)[order], **style)
    low, high = (np.asarray(end)[order] for end in prediction.interval(level))
    ax.fill_between(t, low, high, color=line.get_color(), alpha=0.2, linewidth=0)
    return ax


def curve(
    fit: Fit | Posterior,
    t: ArrayLike | None = None,
    *,
    level: float = 0.95,
    draws: int = 3,
    seed: int = 0,
    ax: Axes | None = None,
    **by_row: Any,
) -> Axes:
    """A function of one input in the units of y: median, interval, draws, and a fit's data.

    Args:
        fit: A fit or a posterior.
        t: Where to predict. The default spans the data.
        level: The interval's probability.
        draws: How many joint draws to add.
        seed: For the draws.
        ax: The axes.
        **by_row: `covariates=` and `offset=` at `t`. The default is the nearest training row's.
    """
    points, t = _along(fit, t, _CURVE_POINTS)
    if isinstance(fit, Fit):
        coded = np.asarray(fit.data.new_rows(points, None, False)[0])
        by_row = _from_nearest_rows(fit, coded, [0])[1] | by_row
    response = fit.predict(points, **by_row).response
    ax = band(t, response, level=level, ax=ax, color="C0", label="median")
    paths = fit.sample(jax.random.key(seed), points, draws, **by_row)
    paths = response.likelihood.inverse(paths) if response.likelihood else paths
    t, order = _ascending(t)
    ax.plot(t, np.asarray(paths).T[order], color="C0", linewidth=0.6, alpha=0.6)
    if isinstance(fit, Fit):
        some = thinning(len(fit.data.y))
        ax.plot(
            _on_axis(fit, fit.data.X[some, 0]), fit.data.y[some], "k.", markersize=3, label="data"
        )
    ax.set(xlabel=_names(fit)[0], ylabel="y")
    return ax


def maps(
    fit: Fit | Posterior,
    *,
    inputs: Sequence[int | str] | None = None,
    coefficient: int | str | None = None,
    resolution: int = 150,
    extent: ArrayLike | None = None,
    axes: Panels | None = None,
) -> Panels:
    """Maps of the mean and standard deviation over two inputs, in the units of y.

    Each cell takes its covariates, offset and any other inputs from the nearest training row. If
    you have those as a raster, predict on it instead, and plot the result.

    Args:
        fit: A fit or a posterior.
        inputs: Which two, if a fit has more.
        coefficient: Map the slope in this input instead, if it has a `VaryingCoefficient`.
        resolution: The cells along each side.
        extent: (left, right, bottom, top). The default spans the data.
        axes: Two of them.
    """
    columns = list(range(_sites(fit).shape[1]))
    if isinstance(fit, Fit) and inputs is not None:
        columns = input_numbers(inputs, fit.data)
    elif isinstance(fit, Fit) and coefficient is not None:
        columns = Slope.of(fit.model.kernel, fit.data, coefficient).along
    elif inputs is not None or coefficient is not None:
        raise TypeError("`inputs` and `coefficient` need a jg.Fit.")
    east, north = _grid(_sites(fit)[:, columns], 2, resolution)
    if extent is not None:
        east, north = (
            np.linspace(low, high, resolution) for low, high in np.reshape(extent, (2, 2))
        )
    points, title = np.stack(np.meshgrid(east, north), axis=-1).reshape(-1, 2), "Mean"
    if not isinstance(fit, Fit):
        prediction = fit.predict(points).response
    elif coefficient is None:
        points, by_row = _from_nearest_rows(fit, points, columns)
        prediction = fit.predict(Coded(points), **by_row).response
    else:
        points, title = _from_nearest_rows(fit, points, columns)[0], f"Slope in {coefficient}"
        prediction = fit.varying_coefficient(coefficient, Coded(points))
    axes = new_axes(1, 2, figsize=(10, 4)) if axes is None else axes
    panels = (
        (title, one_per_point(prediction.mean), "viridis"),
        ("Standard deviation", prediction.std, "magma_r"),
    )
    for ax, (title, values, colours) in zip(axes, panels, strict=True):
        mesh = ax.pcolormesh(
            _on_axis(fit, east, columns[0]),
            _on_axis(fit, north, columns[1]),
            np.reshape(values, (resolution, resolution)),
            cmap=colours,
        )
        ax.figure.colorbar(mesh, ax=ax)
        ax.set(title=title, xlabel=_names(fit)[columns[0]], ylabel=_names(fit)[columns[1]])
    return axes


def _from_nearest_rows(fit: Fit, points: NDArray, columns: list[int]) -> tuple[NDArray, dict]:
    """Whole points from these of their columns, and what else a prediction there needs."""
    data = fit.data
    spread = np.where(np.ptp(own := data.X[:, columns], axis=0) > 0, own.std(axis=0), 1)[None]
    rows = nearest(build_tree(own / spread), points / spread, 1)[:, 0]
    whole, by_row = data.X[rows], dict[str, Any]()
    whole[:, columns] = points
    if data.covariates.size:
        by_row["covariates"] = Coded(data.covariates[rows])
    if data.offset is not None:
        by_row["offset"] = data.offset[rows]
    return whole, by_row


def components(
    fit: Fit | Posterior,
    t: ArrayLike | None = None,
    *,
    level: float = 0.95,
    axes: Panels | None = None,
) -> Panels:
    """One panel for each term of a sum kernel in one input, on the latent scale."""
    terms, (points, t) = terms_of(_model(fit).kernel), _along(fit, t, _COMPONENT_POINTS)
    if axes is None:
        axes = new_axes(
            len(terms), 1, sharex=True, squeeze=False, figsize=(8, 1 + 1.6 * len(terms))
        )[:, 0]
    for place, (term, ax) in enumerate(zip(terms, axes, strict=True)):
        band(t, fit.predict(points, component=place), level=level, ax=ax, color=f"C{place}").set(
            title=str(term)
        )
    axes[-1].set(xlabel=_names(fit)[0])
    return axes


def kernel(
    kernel: Kernel,
    t: ArrayLike | None = None,
    *,
    anchor: ArrayLike = 0.0,
    direction: ArrayLike | None = None,
    ax: Axes | None = None,
    **style: Any,
) -> Axes:
    """k(anchor, anchor + t · direction), by default along the first input.

    `t` defaults to four lengthscales. With several inputs, give `anchor` as a whole point.
    """
    anchor = np.atleast_1d(np.asarray(anchor, float))
    direction = np.eye(len(anchor))[0] if direction is None else np.atleast_1d(direction)
    if t is None:
        length = np.max(getattr(kernel, "period", getattr(kernel, "lengthscale", 1.0)))
        t = np.linspace(0, _KERNEL_REACH * length, _KERNEL_POINTS)
    t = np.asarray(t, float)
    with host_float64():
        values = np.asarray(kernel.matrix(anchor[None], anchor + t[:, None] * direction))[0]
    ax = ax or new_axes()
    style.setdefault("label", str(kernel))
    ax.plot(t, values, **style)
    ax.set(xlabel="distance", ylabel="covariance")
    return ax


def _ascending(t: ArrayLike) -> tuple[NDArray, NDArray]:
    values = np.asarray(as_points(t, "t", 1))[:, 0]
    (column,) = read_columns(t, "t").values()
    return np.sort(_as_dates(values) if column.kind == DATES else values), np.argsort(values)


def _along(fit: Fit | Posterior, t: ArrayLike | None, count: int) -> tuple[Any, Any]:
    """Points of one input to predict at, by default across the data, and the same for an axis."""
    if t is not None:
        return t, t
    (grid,) = _grid(_sites(fit), 1, count)
    return _coded(fit, grid), _on_axis(fit, grid)


def _coded(fit: Fit | Posterior, points: NDArray) -> Any:
    return Coded(points) if isinstance(fit, Fit) else points


def _on_axis(fit: Fit | Posterior, values: NDArray, column: int = 0) -> NDArray:
    schema = fit.data.input_schema if isinstance(fit, Fit) else None
    return _as_dates(values) if schema and schema.kinds[column] == DATES else values


def _as_dates(seconds: NDArray) -> NDArray:
    return np.round(seconds * 1e6).astype("datetime64[us]")


def _model(fit: Fit | Posterior) -> GP:
    return fit.model if isinstance(fit, Fit) else fit.gp


def _names(fit: Fit | Posterior) -> list[str]:
    names = fit.data.input_names if isinstance(fit, Fit) else None
    width = _sites(fit).shape[1]
    return list(
        map(str, names or (["x"] if width == 1 else [f"$x_{{{k}}}$" for k in range(width)]))
    )


def _sites(fit: Fit | Posterior) -> NDArray:
    return np.asarray(fit.data.X if isinstance(fit, Fit) else fit.X)


def _grid(X: NDArray, inputs: int, count: int) -> list[NDArray]:
    if X.shape[1] != inputs:
        raise ValueError(f"This plot is for {inputs} inputs, but the model has {X.shape[1]}.")
    return [np.linspace(column.min(), column.max(), count) for column in X.T]
