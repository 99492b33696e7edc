"""A prediction in the form of the places that it was asked for."""

import dataclasses
from typing import Any

from jaxgp.data.places import Cells
from jaxgp.inference.prediction import Prediction


@dataclasses.dataclass(frozen=True)
class Mapped:
    """What `Fit.predict` returns for a `Grid`, an xarray object or GeoPandas points.

    Its members are those of `Prediction`. Each is an xarray array with the coordinates and CRS
    that were given, or else a NumPy array shaped as the places are. Masked cells hold NaN.

    Attributes:
        rows: The `Prediction` at the cells that are not masked.

    Example:
        >>> import jaxgp as jg
        >>> fit = jg.fit([[0, 0], [1, 0], [0, 1], [1, 1]], [0.1, 0.4, 0.2, 0.9])
        >>> fit.predict(jg.Grid([0.0, 0.5, 1.0], [0.0, 1.0])).observed.cdf(0.5).shape
        (3, 2)
    """

    rows: Prediction
    cells: Cells

    @property
    def mean(self) -> Any:
        """That of each cell."""
        return self._spread(self.rows.mean, "mean")

    @property
    def variance(self) -> Any:
        """That of each cell."""
        return self._spread(self.rows.variance, "variance")

    @property
    def std(self) -> Any:
        """That of each cell."""
        return self._spread(self.rows.std, "std")

    @property
    def median(self) -> Any:
        """That of each cell."""
        return self._spread(self.rows.median, "median")

    @property
    def response(self) -> "Mapped":
        """The same in the units of y, without noise."""
        return Mapped(self.rows.response, self.cells)

    @property
    def observed(self) -> "Mapped":
        """The same for a new noisy observation."""
        return Mapped(self.rows.observed, self.cells)

    def quantile(self, probability: float) -> Any:
        """The values that are not exceeded with this probability."""
        return self._spread(self.rows.quantile(probability), "quantile")

    def interval(self, level: float = 0.95) -> tuple[Any, Any]:
        """The (low, high) ends of the central interval with this probability."""
        low, high = self.rows.interval(level)
        return self._spread(low, "low"), self._spread(high, "high")

    def cdf(self, y: Any) -> Any:
        """The probabilities of at most one value, or of at most a value for each cell."""
        return self._spread(self.rows.cdf(self.cells.rows(y, "y")), "cdf")

    def log_density(self, y: Any) -> Any:
        """That of a value for each cell."""
        return self._spread(self.rows.log_density(self.cells.rows(y, "y")), "log_density")

    def crps(self, y: Any) -> Any:
        """That of a value for each cell."""
        return self._spread(self.rows.crps(self.cells.rows(y, "y")), "crps")

    def layers(self, level: float = 0.95) -> Any:
        """`mean`, `std`, `low` and `high` together: a data set, a GeoDataFrame or a dict."""
        low, high = self.interval(level)
        layers = {"mean": self.mean, "std": self.std, "low": low, "high": high}
        return self.cells.places.collected(layers)

    def _spread(self, values: Any, name: str) -> Any:
        return self.cells.spread(values, name, class_axis(self.rows.likelihood, values.ndim > 1))


def class_axis(likelihood: Any, present: bool) -> dict[str, list]:
    """The labels of the last axis of values that have one for each class."""
    return {"class": list(likelihood.classes)} if present else {}
