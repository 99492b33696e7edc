"""Sums over regions in the units of y. Their means are exact, and their spread is from draws."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from jaxgp.data.arrays import as_per_row, check_count
from jaxgp.data.columns import is_missing
from jaxgp.fitting.layout import as_text
from jaxgp.inference.prediction import Prediction

_VALUES_AT_ONCE = 2**25  # of the latent function: 256 MiB


class Totals(NamedTuple):
    """What `Fit.total` returns: one total, or r along a first axis. Classes add a last axis.

    Attributes:
        mean: The expected totals.
        draws: Joint draws of them, along a new first axis.
        regions: The r labels in order, if regions were given.
    """

    mean: Any
    draws: NDArray
    regions: NDArray | None = None

    @property
    def std(self) -> Any:
        """Their standard deviations."""
        return self.draws.std(axis=0, ddof=1)

    def quantile(self, probability: float) -> Any:
        """The totals that are not exceeded with this probability."""
        return np.quantile(self.draws, probability, axis=0)

    def cdf(self, total: ArrayLike) -> Any:
        """The probabilities of at most this much."""
        return np.mean(self.draws <= total, axis=0)

    def interval(self, level: float = 0.95) -> tuple[Any, Any]:
        """The (low, high) ends of the central intervals with this probability."""
        return Prediction.interval(self, level)  # type: ignore[arg-type]

    def __str__(self) -> str:
        columns = np.stack([self.mean, self.std, *self.interval()], axis=-1)
        rows: list[tuple[str, ...]] = [("Region", "Mean", "Std. dev.", "2.5%", "97.5%")]
        for index in np.ndindex(np.shape(self.mean)):
            labels = index if self.regions is None else (self.regions[index[0]], *index[1:])
            rows.append((" ".join(map(str, labels)), *(f"{x:.5g}" for x in columns[index])))
        return "\n".join(as_text(rows))


class Regions(NamedTuple):
    """The weight of each point in each total."""

    matrix: Any  # (r, k), sparse
    labels: NDArray | None
    alone: bool  # whether there is one total, with no axis

    @classmethod
    def of(cls, weights: Any, labels: Any, points: int, average: bool) -> "Regions":
        """From the arguments of `Fit.total`."""
        from scipy import sparse

        if sparse.issparse(weights) or (np.ndim(weights) == 2 and np.shape(weights) != (points, 1)):
            regions = cls(sparse.csr_array(weights, dtype=float), None, False)
            if labels is not None:
                raise ValueError("Give regions either as labels, or as the rows of `weights`.")
            if regions.matrix.shape[1] != points or not np.isfinite(regions.matrix.data).all():
                raise ValueError(
                    f"weights must be finite, with a column for each of the {points} points, "
                    f"but has shape {regions.matrix.shape}."
                )
        else:
            values = np.broadcast_to(as_per_row(weights, points, "weights"), points).astype(float)
            names, region = (
                (None, np.zeros(points, int)) if labels is None else _coded(labels, points)
            )
            inside, shape = (
                np.flatnonzero(region >= 0),
                (1 if names is None else len(names), points),
            )
            matrix = sparse.csr_array((values[inside], (region[inside], inside)), shape)
            regions = cls(matrix, names, names is None)
        if not average:
            return regions
        if not np.all(sums := regions.matrix.sum(axis=1)):
            raise ValueError("An average needs weights that do not sum to zero.")
        return regions._replace(matrix=sparse.diags_array(1 / sums) @ regions.matrix)

    def of_values(self, values: ArrayLike) -> NDArray:
        """The totals of (k, ...) values."""
        totals = self.matrix @ np.asarray(values)
        return totals[0] if self.alone else totals


def _coded(labels: Any, points: int) -> tuple[NDArray, NDArray]:
    """The distinct labels in order, and each point's place among them, or -1."""
    if np.shape(labels) != (points,):
        raise ValueError(f"There are {points} points, but regions has shape {np.shape(labels)}.")
    entries = np.asarray(labels, object).tolist()
    names = sorted({label for label in entries if not is_missing(label)})
    places = {name: k for k, name in enumerate(names)}
    return np.array(names), np.array([places.get(label, -1) for label in entries], int)


def totals(
    prediction: Prediction,
    sample: Callable[[int, int], NDArray],
    regions: Regions,
    count: int,
    rng: np.random.Generator | None,
) -> Totals:
    """`sample(batch, size)` draws the latent function. With a generator, y is drawn as well."""
    check_count("draws", count, 2)
    mean = regions.of_values(prediction.expected())
    batches = min(count, -(-count * max(prediction.mean.size, 1) // _VALUES_AT_ONCE))
    draws = [
        regions.of_values(prediction.given(f, rng))
        for batch in range(batches)
        for f in sample(batch, -(-count // batches))
    ]
    return Totals(mean, np.array(draws[:count]), regions.labels)
