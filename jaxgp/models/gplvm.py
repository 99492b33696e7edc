"""The Gaussian-process latent variable model: a few hidden inputs that explain many outputs."""

import dataclasses
import os
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike, NDArray

from jaxgp.data.arrays import check_count
from jaxgp.data.columns import CATEGORIES, read_columns
from jaxgp.data.names import Names, column_names, portable
from jaxgp.fitting.storage import archive
from jaxgp.inference.prediction import Prediction
from jaxgp.kernels import SquaredExponential
from jaxgp.linalg.stored import stored_jit
from jaxgp.models.embeddings import principal_components, unrolled
from jaxgp.models.latent_inputs import Inputs, Learned, Mapping, Outputs, learned, predicted
from jaxgp.optimize.maximization import maximize
from jaxgp.parameters import cast
from jaxgp.runtime.host import host_float64

_STARTING_NOISE, _STARTING_VARIANCE = 0.03, 0.1  # with more of either, all is soon taken for noise
_LEAST_NOISE = 1e-6  # of an output's variance
_TOLERANCE = 1e-3  # in the bound
_FLATTEST = 1e-3  # of the longest axis of a start
_STARTS = 3  # for a new row, since a manifold may pass near it more than once
_MOST_ENTRIES = 2**27  # rows times inducing points squared: 1 GiB


class _Estimates(NamedTuple):
    mapping: Mapping
    inputs: Inputs


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class GPLVM:
    """What `fit_gplvm` returns. Its dimensions are sorted, with the most relevant first.

    Attributes:
        means: The (n, q) latent inputs.
        variances: Their posterior variances, which are zero for point estimates.
        kernel: That of every standardised output.
        noise: The noise variance of each.
        points: The (m, q) inducing points.
        log_likelihood: The bound on log p(Y), in the units of Y; for point estimates, given them.
        converged: Whether another step promised less than 0.001.
        Y: The (n, p) data, with NaN where an entry is missing.
        names: Those of its columns, if it had any.
    """

    means: NDArray
    variances: NDArray
    kernel: SquaredExponential
    noise: float
    points: NDArray
    log_likelihood: float
    converged: bool
    Y: NDArray
    names: Names | None

    @property
    def relevance(self) -> NDArray:
        """Each dimension's variance in squared lengthscales. Near zero, it is switched off."""
        return (self.means.var(axis=0) + self.variances.mean(axis=0)) / self.kernel.lengthscale**2

    def predict(self, means: ArrayLike, variances: ArrayLike = 0.0) -> Prediction:
        """The outputs at (k, q) latent inputs, with `mean` and `variance` of shape (k, p)."""
        means = np.asarray(means, float)
        if means.ndim != 2 or means.shape[1] != self.means.shape[1]:
            raise ValueError(
                f"Latent inputs have shape (k, {self.means.shape[1]}), not {means.shape}."
            )
        centre, scale = _units(self.Y)
        with host_float64(), np.errstate(divide="ignore"):
            inputs = Inputs(means, np.log(np.broadcast_to(variances, means.shape)))
            mean, variance = jax.device_get(
                stored_jit(predicted)(*self._parts(), cast(inputs, float))
            )
        return Prediction(centre + scale * mean, scale**2 * variance, self.noise * scale**2)

    def imputed(self) -> NDArray:
        """Y, with each missing entry replaced by its expected value."""
        return np.where(np.isnan(self.Y), self.predict(self.means, self.variances).mean, self.Y)

    def place(self, Y_new: ArrayLike) -> tuple[NDArray, NDArray]:
        """The (k, q) means and variances of new rows' inputs, from whichever entries they have."""
        rows, (centre, scale) = _read(Y_new, "Y_new", self.names), _units(self.Y)
        if rows.shape[1] != self.Y.shape[1]:
            raise ValueError(f"Y_new has {rows.shape[1]} columns, but Y had {self.Y.shape[1]}.")
        with host_float64():
            placed = _place(*self._parts(), self._inputs(), cast((rows - centre) / scale, float))
            return np.asarray(placed.mean), np.asarray(placed.variance)

    def save(self, path: str | os.PathLike) -> None:
        """Write it, data included, for `GPLVM.load`."""
        names: Any = portable(self.names)
        archive.save_record(
            dataclasses.replace(self, names=names), "gplvm", path, GPLVM, _check_consistent
        )

    @classmethod
    def load(cls, path: str | os.PathLike) -> "GPLVM":
        """Read what `save` wrote."""
        return archive.load_record(cls, "gplvm", path, _check_consistent)

    def _inputs(self) -> Inputs:
        return cast(
            Inputs(self.means, np.log(self.variances) if self.variances.any() else None), float
        )

    def _parts(self) -> tuple[Mapping, Learned, Array]:
        mapping = cast(Mapping(self.kernel, np.log(self.noise), self.points), float)
        outputs = _outputs(self.Y)
        return mapping, stored_jit(learned)(mapping, self._inputs(), outputs), outputs.pattern

    def __repr__(self) -> str:
        status = "converged" if self.converged else "not converged: raise max_steps"
        return (
            f"GPLVM of {self.Y.shape[1]} outputs on {len(self.Y):,} rows, {status}\n"
            f"Bound {self.log_likelihood:.3f}, noise {self.noise:.3g}, "
            f"relevance {np.array2string(self.relevance, precision=3, suppress_small=True)}"
        )


def fit_gplvm(
    Y: ArrayLike,
    dimensions: int,
    *,
    bayesian: bool = True,
    inducing: int = 40,
    max_steps: int = 5000,
) -> GPLVM:
    """Find latent inputs x such that each standardised column of Y is f(x) + noise, f ~ GP.

    The bound has many optima. This is the better of two: from the principal components, and from
    the manifold unrolled by Isomap.

    Args:
        Y: Shape (n, p), or a frame. NaN marks a missing entry.
        dimensions: The number q of latent inputs.
        bayesian: Integrate the inputs out, under a standard normal prior. Dimensions that are not
            needed are then switched off. Otherwise they are point estimates.
        inducing: The number m of inducing points. A step takes O(n m² (p + q)) time.
        max_steps: Of L-BFGS.

    Example:
        >>> import numpy as np
        >>> import jaxgp as jg
        >>> rng, t = np.random.default_rng(0), np.linspace(-1.5, 1.5, 30)[:, None]
        >>> Y = np.sin(t + np.arange(6)[None]) + rng.normal(0, 0.05, (30, 6))
        >>> model = jg.fit_gplvm(Y, 2, inducing=8)
        >>> (model.relevance > 0.01).tolist()
        [True, False]
    """
    data = _read(Y, "Y", None)
    for name, count in ("dimensions", dimensions), ("inducing", inducing), ("max_steps", max_steps):
        check_count(name, count, 1)
    _check_size(data, dimensions, inducing := min(inducing, len(data)))
    with host_float64():
        outputs = _outputs(data)
        start = _start(
            principal_components(np.asarray(outputs.values), dimensions), inducing, bayesian
        )
        best = _optimum(start, outputs, max_steps)
        # Those fold a curved manifold. The first fit fills in and smooths the rows to unroll.
        smoothed = np.asarray(_expected(best.model, outputs))
        other = _optimum(
            _start(unrolled(smoothed, dimensions), inducing, bayesian), outputs, max_steps
        )
        best = other if other.value > best.value else best
        (mapping, inputs), variances = jax.device_get((best.model, best.model.inputs.variance))
    log_scales = np.sum(~np.isnan(data) * np.log(_units(data)[1]))
    model = GPLVM(
        inputs.mean,
        variances,
        mapping.kernel,
        float(np.exp(mapping.log_noise)),
        mapping.points,
        float(best.value) - float(log_scales),
        bool(best.converged),
        data,
        column_names(Y),
    )
    order = np.argsort(-model.relevance)
    columns = {name: getattr(model, name)[:, order] for name in ("means", "variances", "points")}
    kernel = model.kernel.replace(lengthscale=model.kernel.lengthscale[order])
    return dataclasses.replace(model, kernel=kernel, **columns)


def _start(coordinates: NDArray, inducing: int, bayesian: bool) -> _Estimates:
    sizes = coordinates.std(axis=0)
    sizes = np.maximum(sizes, _FLATTEST * sizes.max())
    means = (coordinates - coordinates.mean(axis=0, keepdims=True)) / sizes[None]
    kernel = SquaredExponential(1.0, 2 * np.sqrt(sizes.max() / sizes))
    points = np.random.default_rng(0).permutation(means)[:inducing]
    spread = np.full(means.shape, np.log(_STARTING_VARIANCE)) if bayesian else None
    mapping = Mapping(kernel, np.log(_STARTING_NOISE), points)
    return cast(_Estimates(mapping, Inputs(means, spread)), float)


def _optimum(start: _Estimates, outputs: Outputs, max_steps: int) -> Any:
    # With no prior, the inputs' own scale does the lengthscales' work.
    fixed = ["mapping.kernel.lengthscale"] if start.inputs.log_variance is None else []
    bounds: Any = {"mapping.log_noise": (np.log(_LEAST_NOISE), np.log(2.0))}
    options: dict[str, Any] = {"max_steps": max_steps, "tolerance": _TOLERANCE}
    return maximize(_bound, start, outputs, fixed=fixed, bounds=bounds, **options)


@stored_jit
def _expected(estimates: _Estimates, outputs: Outputs) -> Array:
    belief = learned(*estimates, outputs)
    return predicted(estimates.mapping, belief, outputs.pattern, estimates.inputs)[0]


def _bound(estimates: _Estimates, outputs: Outputs) -> Array:
    return learned(*estimates, outputs).bound


@stored_jit
def _place(mapping: Mapping, belief: Learned, pattern: Array, known: Inputs, rows: Array) -> Inputs:
    """Each row's best belief with the functions held, from the training rows most like it."""
    expected = predicted(mapping, belief, pattern, known)[0]

    def bound(inputs: Inputs, row: Array) -> Array:
        (mean,), (variance,) = predicted(mapping, belief, pattern, inputs)
        squares = jnp.where(jnp.isnan(row), 0.0, (jnp.nan_to_num(row) - mean) ** 2 + variance)
        return -squares.sum() * jnp.exp(-mapping.log_noise) / 2 - inputs.divergence()

    def of_row(row: Array) -> Inputs:
        nearest = jnp.argsort(jnp.nansum((expected - row[None]) ** 2, axis=1))[:_STARTS]
        starts = jax.tree.map(lambda own: own[nearest, None], known)
        ends = jax.lax.map(lambda start: maximize(bound, start, row, tolerance=1e-6), starts)
        return jax.tree.map(lambda own: own[jnp.argmax(ends.value), 0], ends.model)

    return jax.lax.map(of_row, rows)


def _read(table: Any, name: str, names: Names | None) -> NDArray:
    columns = read_columns(table, name, names)
    for key, column in columns.items():
        if column.kind == CATEGORIES or np.isinf(column.values).any():
            raise ValueError(f"Column {key!r} of {name} must hold finite numbers, or NaN.")
    return np.column_stack([column.values for column in columns.values()]).astype(float)


def _check_size(Y: NDArray, dimensions: int, inducing: int) -> None:
    if len(empty := np.flatnonzero(np.isnan(Y).all(axis=0))):
        raise ValueError(f"Column {empty[0]} of Y has no values.")
    if not (np.nanstd(Y, axis=0) > 0).any() or dimensions > min(len(Y) - 1, Y.shape[1]):
        raise ValueError(
            f"Y has shape {Y.shape}, and too little variation for {dimensions} inputs."
        )
    if len(Y) * inducing**2 > _MOST_ENTRIES:
        raise ValueError(
            f"{len(Y):,} rows allow at most {int((_MOST_ENTRIES / len(Y)) ** 0.5)} inducing points."
        )


def _units(Y: NDArray) -> tuple[NDArray, NDArray]:
    scale = np.nanstd(Y, axis=0, keepdims=True)
    return np.nanmean(Y, axis=0, keepdims=True), np.where(scale > 0, scale, 1.0)


def _outputs(Y: NDArray) -> Outputs:
    (centre, scale), seen = _units(Y), ~np.isnan(Y)
    patterns, pattern = np.unique(seen.T, axis=0, return_inverse=True)
    return Outputs(
        *jax.device_put((np.where(seen, (Y - centre) / scale, 0), 1.0 * patterns, pattern.ravel()))
    )


def _check_consistent(model: GPLVM) -> None:
    shape = len(model.Y), len(model.kernel.lengthscale)
    if (model.means.shape, model.variances.shape, model.points.shape[1:]) != (
        shape,
        shape,
        shape[1:],
    ):
        raise ValueError("the inputs do not suit the data")
