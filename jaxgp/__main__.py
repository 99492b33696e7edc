"""`python -m jaxgp`: hide part of a real elevation grid, fit the rest, and fill it back in."""

import argparse
import time
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import jaxgp as jg

try:
    from matplotlib import cbook
    from matplotlib.colors import PowerNorm
    from matplotlib.figure import Figure
except ModuleNotFoundError:
    raise SystemExit(
        "The demo needs matplotlib, for its data and its picture: pip install matplotlib"
    ) from None

_EARTH_KM_PER_DEGREE = 111.2
_SCATTERED_SHARE, _GAPS, _GAP_RADIUS_KM = 0.25, 12, 0.6


def _elevation_grid(stride: int) -> tuple[NDArray, NDArray]:
    """Kilometres east and north, of shape (rows, columns, 2), and elevations in metres."""
    with np.load(str(cbook.get_sample_data("jacksboro_fault_dem.npz", asfileobj=False))) as grid:
        metres = grid["elevation"][::-1].astype(float)
        shrink = np.cos(np.radians((grid["ymin"] + grid["ymax"]) / 2))
        cell = _EARTH_KM_PER_DEGREE * np.array([grid["dx"] * shrink, grid["dy"]])
    sites = np.moveaxis(np.indices(metres.shape)[::-1], 0, -1) * cell
    return sites[::stride, ::stride], metres[::stride, ::stride]


def _hide(sites: NDArray) -> tuple[NDArray, NDArray]:
    """Masks of scattered cells, and of round gaps."""
    rng = np.random.default_rng(0)
    centres = rng.uniform(0.05, 0.95, (_GAPS, 2)) * sites[-1, -1]
    gaps = np.linalg.norm(sites[:, :, None] - centres, axis=-1).min(axis=-1) < _GAP_RADIUS_KM
    return (rng.random(gaps.shape) < _SCATTERED_SHARE) & ~gaps, gaps


def _draw(
    sites: NDArray, truth: NDArray, hidden: NDArray, prediction: jg.Prediction, path: Path
) -> None:
    def filled(values: NDArray, elsewhere: NDArray | float) -> NDArray:
        grid = np.full(truth.shape, elsewhere)
        grid[hidden] = values
        return grid

    heights = {"cmap": "terrain", "vmin": truth.min(), "vmax": truth.max()}
    error = prediction.mean - truth[hidden]
    reach = np.quantile(np.abs(error), 0.99)
    panels = {
        "Training data (m)": (np.where(hidden, np.nan, truth), heights),
        "With hidden cells predicted (m)": (filled(prediction.mean, truth), heights),
        "Predictive standard deviation (m)": (
            filled(prediction.std, np.nan),
            {"cmap": "magma_r", "norm": PowerNorm(0.5)},
        ),
        "Prediction minus truth (m)": (
            filled(error, 0.0),
            {"cmap": "RdBu_r", "vmin": -reach, "vmax": reach},
        ),
    }
    figure = Figure(figsize=(13, 11), layout="constrained")
    extent = 0, sites[-1, -1, 0], 0, sites[-1, -1, 1]
    for axes, (title, (grid, style)) in zip(
        figure.subplots(2, 2).flat, panels.items(), strict=True
    ):
        image = axes.imshow(grid, origin="lower", extent=extent, interpolation="nearest", **style)
        axes.set(title=title, xlabel="km east", ylabel="km north")
        figure.colorbar(image, ax=axes, shrink=0.85)
    figure.savefig(path, dpi=110)


def main() -> None:
    """Run the demo."""
    parser = argparse.ArgumentParser(prog="python -m jaxgp", description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("jaxgp-demo.png"), help="the picture")
    parser.add_argument("--stride", type=int, default=1, help="use every so many rows and columns")
    options = parser.parse_args()
    if options.stride < 1:
        parser.error("--stride must be at least 1")

    sites, truth = _elevation_grid(options.stride)
    scattered, gaps = _hide(sites)
    hidden = scattered | gaps
    print(
        f"Jacksboro fault elevations: {truth.size:,} cells, {hidden.sum():,} hidden\n", flush=True
    )

    began = time.perf_counter()
    fit = jg.fit(sites[~hidden], truth[~hidden])
    fitted = time.perf_counter()
    prediction = fit.predict(sites[hidden]).observed
    predicted = time.perf_counter()

    print(fit.summary())
    print(f"\n{'Held out':<16}{'Cells':>8}{'RMSE (m)':>10}{'MAE (m)':>10}{'95% coverage':>14}")
    error, (low, high) = prediction.mean - truth[hidden], prediction.interval(0.95)
    covered = (low <= truth[hidden]) & (truth[hidden] <= high)
    for name, mask in {"scattered": scattered, "in gaps": gaps, "all": hidden}.items():
        own = mask[hidden]
        rmse, mae = np.sqrt(np.mean(error[own] ** 2)), np.mean(np.abs(error[own]))
        print(f"{name:<16}{own.sum():>8,}{rmse:>10.2f}{mae:>10.2f}{covered[own].mean():>14.3f}")
    print(f"\nFit {fitted - began:.1f} s, prediction {predicted - fitted:.1f} s, with compilation")
    _draw(sites, truth, hidden, prediction, options.output)
    print(f"Wrote {options.output}")


if __name__ == "__main__":
    main()
