"""Real data and emulators, from raw table to held-out scores.

The folder holds `<name>.csv.gz` for each of `TABLES`, with the columns used below. Parts whose file
is absent are skipped.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

import jaxgp as jg
from bench import harness
from bench.harness import compare, row
from jaxgp import diagnostics, kernels, means


def rotated(nu: float, length: float) -> kernels.Kernel:
    """A Matérn kernel with full geometric anisotropy."""
    return kernels.Anisotropic(kernels.Matern(1.0, [length, length], nu))


SATELLITE_MODELS = {
    "one Matérn 3/2": jg.GP(kernels.Matern(1.0, [1.0, 1.0]), means.Constant()),
    "one exponential, linear trend": jg.GP(rotated(0.5, 1.0), means.Linear()),
    "3/2 + exponential": jg.GP(rotated(1.5, 0.1) + rotated(0.5, 1.0), means.Constant()),
    "3/2 + exponential, linear trend": jg.GP(rotated(1.5, 0.1) + rotated(0.5, 1.0), means.Linear()),
}


def heaton_satellite(table: Any, alone: bool) -> None:
    """The model is chosen by BIC on the training cells, before any test cell is looked at."""
    X, train = table[["Lon", "Lat"]].to_numpy(), table.MaskTemp.notna().to_numpy()
    test, y = ~train & table.TrueTemp.notna().to_numpy(), table.TrueTemp.to_numpy()
    criteria = {}
    for name, model in SATELLITE_MODELS.items():
        criteria[name] = jg.fit(X[train], y[train], model=model).bic
        print(f"  BIC {criteria[name]:>10.1f}  {name}", flush=True)
    choice = min(criteria, key=criteria.__getitem__)
    arrays = {"X": X[train], "y": y[train], "X_new": X[test], "truth": y[test], "choice": choice}
    results = harness.whole_jobs("satellite", ["chosen", "jaxgp"], **arrays)
    print(f"{'':<46}{'chosen':>9}{'bare jg.fit':>23}")
    for key in ("total", "mae", "rmse", "crps", "interval_score", "coverage"):
        compare(f"  {key}", key, results)


def beside_gpboost(job: str, target: float, alone: bool, **arrays: NDArray) -> None:
    """Time the fit and the prediction together, and compare their scores."""
    harness.fill_cache(job, **arrays)
    results = harness.whole_jobs(job, ["jaxgp", "gpboost"][: 2 - alone], **arrays)
    harness.header("GPBoost")
    row("  fit and predict in a fresh process", results[0]["total"], results[-1]["total"], target)
    for key in ("rmse", "crps", "coverage"):
        compare(f"  {key}", key, results)
    print(*(result["summary"] for result in results), sep="\n\n")


def split(X: NDArray, y: NDArray, test: NDArray) -> dict[str, NDArray]:
    """The arrays of a job."""
    return {"X": X[~test], "y": y[~test], "X_new": X[test], "truth": y[test]}


def jason3(table: Any, alone: bool) -> None:
    """A random fifth is held out."""
    test = np.random.default_rng(0).random(len(table)) < 0.2
    arrays = split(table[["lon", "lat", "time"]].to_numpy(), table.windspeed.to_numpy(), test)
    beside_gpboost("sphere", 10, alone, **arrays)


def bcef(table: Any, alone: bool) -> None:
    """Canopy height from tree cover, on the data's own holdout, with GPBoost's model and ours."""
    test, cover = table.holdout.to_numpy() == 1, table.PTC.to_numpy()
    arrays = split(table[["x", "y"]].to_numpy(), table.FCH.to_numpy(), test)
    arrays |= {"Z": cover[~test], "Z_new": cover[test]}
    beside_gpboost("forest", 10, alone, **arrays)
    (bare,) = harness.whole_jobs("forest", ["bare"], **arrays)
    print("A bare jg.fit:", *(f"{key} {bare[key]:.4g}" for key in ("total", "rmse", "crps")))


def counts(table: Any, alone: bool, **extra: NDArray) -> None:
    """Both libraries' estimates, from all the rows."""
    X, y = table[["x", "y"]].to_numpy(), table["count"].to_numpy(float)
    libraries = ["jaxgp", "laplace", "gpboost"][: 3 - alone]
    for result in harness.whole_jobs("poisson", libraries, X=X, y=y, X_new=X, truth=y, **extra):
        print(f"{result['summary']}\n{result['fit']:.1f} s\n")

    # At one set of parameters, only the approximations differ.
    Z, exposure = extra.get("Z", X[:, :0]), extra.get("exposure", np.ones(len(y)))
    model = jg.GP(kernels.Matern(), means.Constant(), jg.likelihoods.Poisson(exposure))
    for inference in ("ep", "laplace"):
        fit = jg.fit(X, y, model=model, covariates=extra.get("Z"), inference=inference)
        total = fit.total(X, exposure, covariates=extra.get("Z"))
        interval = np.round(total.interval())
        print(f"Total by {inference}: {total.mean:,.0f} {interval}, of {y.sum():,.0f} counted")
    gp, offset = fit.model, Z @ fit.coefficients
    with jax.enable_x64(True):
        for solver in (jg.Exact(), jg.Vecchia(20, conditioning="latent")):
            value = jg.laplace(gp, plan := solver.plan(X), X, y, offset=offset).log_likelihood
            print(f"At jaxgp's estimates: {value:.3f} by {solver}")
    parameters, order = np.array([gp.kernel.variance, gp.kernel.lengthscale]), plan.order
    fixed = (offset + gp.mean.value + np.log(exposure))[order]
    for ordering, method in [("none", "cholesky"), ("random", "cholesky"), ("random", "iterative")]:
        options = {"vecchia_ordering": ordering, "matrix_inversion_method": method}
        if not alone:
            peer = harness.gpboost_model(
                X[order], likelihood="poisson", num_neighbors=20, **options
            )
            value = -peer.neg_log_likelihood(parameters, y[order], fixed_effects=fixed)
            print(f"{'':<22}{value:.3f} by GPBoost, {ordering.replace('none', 'maxmin')}, {method}")


def rongelap(table: Any, alone: bool) -> None:
    """Radiation counts over unequal times."""
    counts(table, alone, exposure=table.time.to_numpy(float))


def bei_counts_10m(table: Any, alone: bool) -> None:
    """Trees per cell, from elevation and slope."""
    covariates = table[["elev", "grad"]].to_numpy()
    counts(table, alone, Z=covariates, Z_new=covariates)


def meuse(table: Any, alone: bool) -> None:
    """Zinc in a flood plain, as the table comes."""
    fit = jg.fit(table[["x", "y"]], np.log(table.zinc), covariates=table[["dist", "elev"]])
    print(fit, f"Leaving one out: {diagnostics.leave_one_out(fit).scores()}", sep="\n")


def co2(table: Any, alone: bool) -> None:
    """A trend, a slowly changing season and short-term variation."""
    seasons = kernels.Periodic() * kernels.SquaredExponential()
    kernel = kernels.SquaredExponential(lengthscale=50.0) + seasons + kernels.Matern()
    fit = jg.fit(table.time, table.co2, model=jg.GP(kernel, means.Constant()))
    print(fit, f"Leaving one out: {diagnostics.leave_one_out(fit).scores()}", sep="\n")


def borehole(unit: NDArray) -> NDArray:
    """The flow of water through a borehole, from eight inputs scaled to the unit cube."""
    low = np.array([0.05, 100, 63070, 990, 63.1, 700, 1120, 9855])
    high = np.array([0.15, 50000, 115600, 1110, 116, 820, 1680, 12045])
    well, reach, t_upper, h_upper, t_lower, h_lower, length, k = (low + unit * (high - low)).T
    log = np.log(reach / well)
    resistance = log * (1 + t_upper / t_lower) + 2 * length * t_upper / (well**2 * k)
    return 2 * np.pi * t_upper * (h_upper - h_lower) / resistance


def friedman(unit: NDArray) -> NDArray:
    """Friedman's function, which uses only the first five of its inputs."""
    a, b, c, d, e = unit.T[:5]
    return 10 * np.sin(np.pi * a * b) + 20 * (c - 0.5) ** 2 + 10 * d + 5 * e


def observers(table: Any, alone: bool) -> None:
    """The trees again, as twelve simulated observers would each see a share of them."""
    rng = np.random.default_rng(0)
    who, effects = rng.integers(0, 12, len(table)), rng.normal(0, 0.5, 12)
    y = 1.0 * rng.binomial(table["count"], np.exp(effects - effects.max())[who])
    X, Z = np.c_[table[["x", "y"]], who], table[["elev", "grad"]].to_numpy()
    print(f"  the observers' effects have variance {effects.var():.3f}")
    arrays = {"X": X, "y": y, "Z": Z, "X_new": X[:10], "Z_new": Z[:10], "truth": y[:10]}
    harness.fill_cache("observers", **arrays)
    results = harness.whole_jobs(
        "observers", ["jaxgp", "laplace", "gpboost"][: 3 - alone], **arrays
    )
    harness.header("GPBoost")
    row("  fit in a fresh process", results[0]["fit"], results[-1]["fit"], 5)
    row("  by Laplace, as the peer's is", results[1]["fit"], results[-1]["fit"], 5)
    print(*(result["summary"] for result in results), sep="\n\n")


def regression(table: Any, alone: bool) -> None:
    """A bare fit beside GPBoost's VIF and GPyTorch's SVGP, with every column standardised."""
    test, columns = table.test.to_numpy() == 1, table.drop(columns="test")
    values = ((columns - columns[~test].mean()) / columns[~test].std()).dropna(axis=1)
    arrays = split(values.drop(columns="y").to_numpy(), values.y.to_numpy(), test)
    libraries = ["jaxgp"] if alone else ["jaxgp", "gpboost", "gpytorch"]
    results = harness.whole_jobs("table", libraries, **arrays)
    print(f"{'':<46}{libraries[0]:>9}" + "".join(f"{name:>23}" for name in libraries[1:]))
    for key in ("total", "rmse", "crps", "coverage"):
        compare(f"  {key}", key, results)
    print(results[0]["summary"])


TABLES = {
    **{own.__name__: own for own in (heaton_satellite, jason3, bcef, rongelap, bei_counts_10m)},
    **{own.__name__: own for own in (observers, meuse, co2)},
    **dict.fromkeys(("kin40k", "elevators", "keggdirected"), regression),
}
FILES = {"observers": "bei_counts_10m"}  # where a part is not named for its file
SIMULATORS = {"borehole": (borehole, 8), "friedman": (friedman, 20)}


def main(
    parts: Sequence[str] = (), data: str = ".", points: int = 50_000, alone: bool = False
) -> None:
    """The parts are the tables' names, `borehole` and `friedman`; `points` is for those two."""
    import pandas

    for part in parts or [*TABLES, *SIMULATORS]:
        print(f"\n{part}", flush=True)
        if part in SIMULATORS:
            function, inputs = SIMULATORS[part]
            X = np.random.default_rng(0).random((points + 5000, inputs))
            beside_gpboost(
                "emulator", 5, alone, **split(X, function(X), np.arange(len(X)) >= points)
            )
        elif (path := Path(data) / f"{FILES.get(part, part)}.csv.gz").exists():
            TABLES[part](pandas.read_csv(path), alone)
        else:
            print(f"  skipped: there is no {path}")
