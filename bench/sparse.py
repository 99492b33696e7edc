"""Inducing points beside GPyTorch's and GPJax's, and ten million rows streamed through them."""

import functools
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bench import harness

POINTS, BATCH = 512, 1024
Predictor = Callable[[NDArray], tuple[Any, Any]]  # the means and variances of new observations


def with_jaxgp(X: NDArray, y: NDArray, steps: int, points: int = POINTS) -> Predictor:
    """Natural gradients and Adam, with the points learned."""
    import jaxgp as jg

    solver = jg.Inducing(points, learned=True)
    fit = jg.fit(X, y, solver=solver, batch_size=BATCH, max_steps=steps)
    return lambda new: ((own := fit.predict(new).observed).mean, own.variance)


def with_gpytorch(X: NDArray, y: NDArray, steps: int) -> Predictor:
    """The same model by Adam, in float32."""
    return svgp(X, y, lambda step: 1 - step / steps)


def svgp(X: NDArray, y: NDArray, left: Callable[[int], float]) -> Predictor:
    """GPyTorch's, trained while some share of the run is `left`, which also scales its rate."""
    import gpytorch
    import torch

    class Sparse(gpytorch.models.ApproximateGP):
        def __init__(self, points: torch.Tensor) -> None:
            variational = gpytorch.variational
            weights = variational.CholeskyVariationalDistribution(len(points))
            super().__init__(variational.VariationalStrategy(self, points, weights))
            shape = gpytorch.kernels.MaternKernel(1.5, ard_num_dims=points.shape[1])
            shape.lengthscale = points.shape[1] ** 0.5
            self.level = gpytorch.means.ConstantMean()
            self.kernel = gpytorch.kernels.ScaleKernel(shape)

        def forward(self, points: torch.Tensor) -> Any:
            moments = self.level(points), self.kernel(points)
            return gpytorch.distributions.MultivariateNormal(*moments)

    torch.manual_seed(0)
    sites, values = (torch.tensor(array, dtype=torch.float32) for array in (X, y))
    model = Sparse(sites[torch.randperm(len(y))[:POINTS]])
    noise = gpytorch.likelihoods.GaussianLikelihood()
    bound = gpytorch.mlls.VariationalELBO(noise, model, len(y))
    optimizer, step = torch.optim.Adam(bound.parameters()), 0
    while (share := left(step)) > 0:
        optimizer.param_groups[0]["lr"], rows = 0.03 * share, torch.randint(len(y), (BATCH,))
        optimizer.zero_grad()
        (-bound(model(sites[rows]), values[rows])).backward()
        optimizer.step()
        step += 1

    def predict(new: NDArray) -> tuple[Any, Any]:
        with torch.no_grad():
            result = noise(model.eval()(torch.tensor(new, dtype=torch.float32)))
            return result.mean.numpy(), result.variance.numpy()

    return predict


def with_gpjax(X: NDArray, y: NDArray, steps: int) -> Predictor:
    """The same model by Adam, in float64."""
    import jax

    jax.config.update("jax_enable_x64", True)
    import gpjax
    import optax

    lengths = jax.numpy.full(X.shape[1], X.shape[1] ** 0.5)
    kernel, mean = gpjax.kernels.Matern32(lengthscale=lengths), gpjax.mean_functions.Constant()
    model = gpjax.gps.Prior(kernel=kernel, mean_function=mean) * gpjax.likelihoods.Gaussian()
    points = jax.numpy.asarray(np.random.default_rng(0).permutation(X)[:POINTS])
    trained, _ = gpjax.fit(
        model=gpjax.variational_families.WhitenedVariationalGaussian(model, points),
        objective=lambda family, data: -gpjax.objectives.elbo(family, data),
        train_data=gpjax.Dataset(*map(jax.numpy.asarray, (X, y[:, None]))),
        optim=optax.adam(optax.linear_schedule(0.03, 0.0, steps)),
        num_iters=steps,
        batch_size=BATCH,
        verbose=False,
    )

    def predict(new: NDArray) -> tuple[Any, Any]:
        result = trained.model.likelihood(trained(jax.numpy.asarray(new)))
        return np.asarray(result.mean), np.asarray(result.variance)

    return predict


LIBRARIES = {"jaxgp": with_jaxgp, "gpytorch": with_gpytorch, "gpjax": with_gpjax}
LIBRARIES["streaming"] = functools.partial(with_jaxgp, points=128)


def whole_job(library: str, steps: str, path: str) -> None:
    """Fit and predict in this fresh process."""
    X, y, X_new, y_new = np.load(path).values()
    mean, variance = LIBRARIES[library](X, y, int(steps))(X_new)
    squares = (y_new - mean) ** 2
    scores = {"rmse": squares.mean() ** 0.5}
    scores["log_score"] = np.mean(np.log(2 * np.pi * variance) + squares / variance) / 2
    harness.report(seconds=harness.since_launch(), memory=harness.peak_gibibytes(), **scores)


def show(library: str, steps: int, **arrays: NDArray) -> None:
    """Print one run's line."""
    (own,) = harness.whole_jobs(str(steps), [library], "bench.sparse", **arrays)
    figures = "{seconds:>8.1f} s{memory:>6.1f} GiB  RMSE {rmse:.4f}  log score {log_score:.3f}"
    print(f"{library:<10}{steps:>6} steps", figures.format(**own), flush=True)


def kin40k(data: str, alone: bool, points: int) -> None:
    """Natural gradients need fewer minibatches than Adam for the same scores."""
    import pandas

    table = pandas.read_csv(Path(data) / "kin40k.csv.gz")
    test, columns = table.test.to_numpy() == 1, table.drop(columns="test")
    values = (columns - columns[~test].mean()) / columns[~test].std()
    X, y = values.drop(columns="y").to_numpy(), values.y.to_numpy()
    runs = [("jaxgp", 300), ("gpytorch", 1000), ("gpjax", 1000)]
    for library, steps in runs[: 1 if alone else None]:
        show(library, steps, X=X[~test], y=y[~test], X_new=X[test], y_new=y[test])


def stream(data: str, alone: bool, points: int) -> None:
    """A smooth function of four inputs, under noise of deviation 0.3, on 128 points."""
    X = (rng := np.random.default_rng(0)).random((points + 5000, 4))
    y = np.sin(6 * X[:, 0] * X[:, 1]) + np.cos(5 * X[:, 2]) * X[:, 3] + rng.normal(0, 0.3, len(X))
    show("streaming", 1000, X=X[:points], y=y[:points], X_new=X[points:], y_new=y[points:])


def main(
    parts: Sequence[str] = (), data: str = ".", points: int = 10_000_000, alone: bool = False
) -> None:
    """The parts are `kin40k` and `stream`; `points` is for the second."""
    for part in parts or ("kin40k", "stream"):
        {"kin40k": kin40k, "stream": stream}[part](data, alone, points)


if __name__ == "__main__":
    whole_job(*sys.argv[1:])
