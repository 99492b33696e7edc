"""scikit-learn estimators around `jg.fit`. They need the `sklearn` extra."""

import dataclasses
import warnings
from collections.abc import Iterator
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from jaxgp import fitting, likelihoods, means
from jaxgp.aliases import AnyArray
from jaxgp.data.alignment import check_aligned
from jaxgp.data.arrays import as_known, as_points
from jaxgp.data.columns import NUMBERS, read_columns
from jaxgp.data.names import column_names
from jaxgp.data.places.grid import rows_of
from jaxgp.fitting.defaults import FEW_INPUTS, default_model
from jaxgp.inference.prediction import Prediction
from jaxgp.kernels import Kernel, Matern
from jaxgp.model import GP
from jaxgp.parameters import Bounds, Component, Fixed
from jaxgp.solvers import Solver

try:
    from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.utils import check_random_state
    from sklearn.utils.multiclass import check_classification_targets
    from sklearn.utils.validation import check_is_fitted, validate_data
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "jaxgp.interop.sklearn needs scikit-learn: pip install scikit-learn"
    ) from error

_SEEDS = 2**31  # as many as a 32-bit key takes
_ROWS_PER_LENGTHSCALE = 10  # of the rarest class: the usual rule for logistic regression's terms


class _Estimator(BaseEstimator):
    kernel: Kernel | None
    mean: means.Mean | None
    solver: Solver | None
    fixed: Fixed
    bounds: Bounds | None
    max_steps: int

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """As in scikit-learn. A part's fields are nested, as in `kernel__terms__0__nu`."""
        own = super().get_params(deep=False)
        return own | {k: v for name in own if deep for k, v in _nested(own[name], name)}

    def set_params(self, **params: Any) -> Self:
        """As in scikit-learn. Parts are immutable, so a nested parameter replaces its part."""
        super().set_params(**{name: value for name, value in params.items() if "__" not in name})
        for name, value in params.items():
            part, *path = name.split("__")
            if path and name not in self.get_params():
                nested = [key for key in self.get_params() if "__" in key]
                raise ValueError(
                    f"Invalid parameter {name!r} for estimator {self}. It has {nested}. "
                    f"Give it a {part} that has this field."
                )
            if path:
                setattr(self, part, _replaced(getattr(self, part), path, value))
        return self

    def _fit(
        self,
        X: Any,
        y: NDArray,
        weights: NDArray | None,
        likelihood: likelihoods.Likelihood | None,
        default: Kernel | None = None,
    ) -> fitting.Fit:
        model = None
        if any(part is not None for part in (self.kernel, self.mean, likelihood)):
            kernel = self.kernel or default or default_model(X.shape[1]).kernel
            model = GP(kernel, self.mean or means.Constant(), likelihood or likelihoods.Gaussian())
        fit = fitting.fit(
            X,
            y,
            weights=weights,
            model=model,
            solver=self.solver,
            fixed=self.fixed,
            bounds=self.bounds,
            max_steps=self.max_steps,
            progress=False,
        )
        if fit.status in (fitting.Status.MAX_STEPS, fitting.Status.NO_MODE, fitting.Status.MISFIT):
            warnings.warn(fit.status.value, ConvergenceWarning, stacklevel=3)
        return fit

    def _points(self, X: ArrayLike) -> Any:
        check_is_fitted(self)
        points = validate_data(self, _in_numbers(X), reset=False, dtype=np.float64)
        return X if _is_read_here(X) else points

    def _training_rows(
        self, X: ArrayLike, y: ArrayLike, weights: ArrayLike | None, **options: bool
    ) -> tuple[Any, NDArray, NDArray | None]:
        check_aligned({"X": X, "y": y, "sample_weight": weights})
        points, targets = validate_data(self, _in_numbers(X), y, dtype=np.float64, **options)
        if weights is not None:
            weights = as_known(np.asarray(weights), np.ones(len(targets), bool), "sample_weight")
            if not weights.any():
                raise ValueError("Every sample weight is zero, so there is nothing to fit.")
        return X if _is_read_here(X) else points, targets, weights


def _fields(part: Any) -> dict[str, Any]:
    if isinstance(part, Component | Solver):
        return {field.name: getattr(part, field.name) for field in dataclasses.fields(part)}
    is_parts = isinstance(part, tuple) and all(isinstance(own, Component) for own in part)
    return {str(k): own for k, own in enumerate(part)} if is_parts else {}


def _nested(part: Any, name: str) -> Iterator[tuple[str, Any]]:
    for field, value in _fields(part).items():
        yield f"{name}__{field}", value
        yield from _nested(value, f"{name}__{field}")


def _replaced(part: Any, path: list[str], value: Any) -> Any:
    """A part with a new value somewhere below it, checked as its constructor checks."""
    if not path:
        return value
    fields = _fields(part) | {path[0]: _replaced(_fields(part)[path[0]], path[1:], value)}
    return tuple(fields.values()) if isinstance(part, tuple) else type(part)(**fields)


def _is_read_here(X: Any) -> bool:
    """Whether it may have names, times or categories, which scikit-learn would lose or misread."""
    return column_names(X) is not None or (isinstance(X, np.ndarray) and X.dtype.kind in "Mm")


def _in_numbers(X: Any) -> Any:
    """A table of the same shape and names, for scikit-learn's own checks."""
    if not _is_read_here(X):
        return X
    columns = read_columns(X, "X")
    if all(column.kind == NUMBERS for column in columns.values()):
        return X
    if column_names(X) is None:
        return as_points(X).reshape(X.shape)
    return type(X)({name: column.values for name, column in columns.items()})


class GPRegressor(RegressorMixin, _Estimator):
    """Gaussian-process regression. The parameters are those of `jg.GP` and `jg.fit`.

    Attributes:
        fit_: The `jg.Fit`, with the model, the summary and the status.

    Example:
        >>> import numpy as np
        >>> from jaxgp.interop.sklearn import GPRegressor
        >>> X = np.linspace(0, 6, 60)[:, None]
        >>> GPRegressor().fit(X, np.sin(X[:, 0])).predict([[1.57]]).round(2)
        array([1.])
    """

    def __init__(
        self,
        kernel: Kernel | None = None,
        *,
        mean: means.Mean | None = None,
        likelihood: likelihoods.Likelihood | None = None,
        solver: Solver | None = None,
        fixed: Fixed = (),
        bounds: Bounds | None = None,
        max_steps: int = 1000,
    ) -> None:
        self.kernel, self.mean, self.likelihood, self.solver = kernel, mean, likelihood, solver
        self.fixed, self.bounds, self.max_steps = fixed, bounds, max_steps

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Fit to (n, d) inputs and (n,) targets. A row's weight divides its noise's variance."""
        rows = self._training_rows(X, y, sample_weight, y_numeric=True)
        self.fit_ = self._fit(*rows, self.likelihood)
        return self

    def predict(
        self, X: ArrayLike, return_std: bool = False, return_cov: bool = False
    ) -> AnyArray | tuple[AnyArray, AnyArray]:
        """The (k,) expected targets, and if asked the deviations or the covariance of new ones."""
        if return_std and return_cov:
            raise RuntimeError("At most one of return_std or return_cov can be requested.")
        points = self._points(X)
        prediction = self.fit_.predict(points)
        if return_cov:
            return self._with_covariance(points, prediction)
        if return_std:
            return (observed := prediction.observed).mean, observed.std
        # Only the mean of a transformed response depends on the noise.
        parts = self.fit_.model.likelihood.components()
        noisy = any(isinstance(part, likelihoods.Gaussian) for part in parts)
        noisy &= prediction.noise is not None
        return (prediction.observed if noisy else prediction.response).mean

    def _with_covariance(self, points: Any, prediction: Prediction) -> tuple[AnyArray, AnyArray]:
        """Exact with Gaussian noise. Otherwise the correlations of the means are from draws."""
        observed, rows = prediction.observed, np.eye(len(prediction.mean))
        if prediction.likelihood is None:
            covariance = np.array(self.fit_.combination(points, rows).covariance)
        else:
            covariance = np.atleast_2d(np.cov(self.fit_.total(points, rows).draws.T))
        # The noise is what the diagonal lacks. It is never negative, so the result stays definite.
        lacking = np.maximum(observed.variance - np.diag(covariance), 0)
        return observed.mean, covariance + np.diag(lacking)

    def sample_y(
        self, X: ArrayLike, n_samples: int = 1, random_state: int | np.random.RandomState | None = 0
    ) -> NDArray:
        """(k, n_samples) joint draws of the function, in the units of y and without noise."""
        points, seed = self._points(X), check_random_state(random_state).randint(_SEEDS)
        draws = self.fit_.sample(seed, points, n_samples)
        sites = self.fit_.data.new_rows(points, None, False)[0]
        return self.fit_.model.likelihood.at_sites(sites).inverse(draws).T


class GPClassifier(ClassifierMixin, _Estimator):
    """Gaussian-process classification by expectation propagation.

    Many classes are fitted together, by `Categorical`. Since that has no probit and no trend, a
    `link` of `"probit"` or a `mean` fits each against the rest. The other parameters are those of
    `jg.GP` and `jg.fit`.

    The default kernel has a lengthscale per input. But labels say little, so with over three inputs
    and under ten rows of the rarest class for each, they are standardised and share one.

    Attributes:
        classes_: The labels, sorted.
        scales_: What each input was divided by, for the fits.
        fits_: A `jg.Fit` for the second of two classes, for all by number, or for each.

    Example:
        >>> import numpy as np
        >>> from jaxgp.interop.sklearn import GPClassifier
        >>> X = np.linspace(0, 6, 60)[:, None]
        >>> GPClassifier().fit(X, np.where(X[:, 0] < 3, "low", "high")).predict([[1.0]]).tolist()
        ['low']
    """

    def __init__(
        self,
        kernel: Kernel | None = None,
        *,
        mean: means.Mean | None = None,
        link: str = "logit",
        solver: Solver | None = None,
        fixed: Fixed = (),
        bounds: Bounds | None = None,
        max_steps: int = 1000,
    ) -> None:
        self.kernel, self.mean, self.link, self.solver = kernel, mean, link, solver
        self.fixed, self.bounds, self.max_steps = fixed, bounds, max_steps

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Fit to (n, d) inputs and (n,) labels of any kind. A row of weight w stands for w."""
        points, targets, weights = self._training_rows(X, y, sample_weight)
        check_classification_targets(targets)
        if weights is not None and not weights.all():  # a class may then be absent
            rows = np.flatnonzero(weights)
            points, targets, weights = rows_of(points, rows), targets[rows], weights[rows]
        classes, codes = np.unique(targets, return_inverse=True)
        if len(classes) < 2:
            raise ValueError(
                f"Classification needs two classes, but y has one class: {classes[0]}."
            )
        kernel, self.scales_ = None, np.ones(points.shape[1])
        plain = all(column.kind == NUMBERS for column in read_columns(points, "X").values())
        if plain and self._shares_a_lengthscale(points.shape[1], int(np.bincount(codes).min())):
            points = np.asarray(as_points(points), np.float64)
            spreads = np.where(np.ptp(points, axis=0) > 0, points.std(axis=0), 1.0)
            kernel, self.scales_, points = Matern(), spreads, points / spreads[None]
        likelihood = likelihoods.Bernoulli(link=self.link)
        if len(classes) > 2 and self.link == "logit" and self.mean is None:
            self.fits_ = [self._fit(points, codes, weights, likelihoods.Categorical(), kernel)]
        else:
            labels = classes[1:] if len(classes) == 2 else classes
            self.fits_ = [
                self._fit(points, targets == k, weights, likelihood, kernel) for k in labels
            ]
        self.classes_ = classes
        return self

    def predict_proba(self, X: ArrayLike) -> NDArray:
        """The (k, classes) probabilities, averaged over the latent function's uncertainty."""
        points = self._points(X)
        if np.any(self.scales_ != 1):
            points = as_points(points) / self.scales_[None]
        each = np.column_stack([fit.predict(points).response.mean for fit in self.fits_])
        if each.shape[1] == 1:
            return np.hstack([1 - each, each]).clip(0, 1)
        each = each.clip(min=np.finfo(float).tiny)
        return each / each.sum(axis=1, keepdims=True)

    def predict(self, X: ArrayLike) -> NDArray:
        """The (k,) most probable labels."""
        likeliest = self.predict_proba(X).argmax(axis=1)
        return self.classes_[likeliest]

    def _shares_a_lengthscale(self, inputs: int, rarest: int) -> bool:
        bare = self.kernel is None and self.mean is None and not self.fixed and not self.bounds
        return bare and inputs > FEW_INPUTS and rarest < _ROWS_PER_LENGTHSCALE * inputs
