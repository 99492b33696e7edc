"""The likelihood contract."""

import abc
import dataclasses
from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike, NDArray

from jaxgp.aliases import AnyArray, FrozenDistribution, PyTree, SameArray
from jaxgp.linalg.chunks import entries_per_chunk, map_rows
from jaxgp.parameters import Component, Parameter, is_traced, namespace
from jaxgp.parameters.fields import weights_by_row

if TYPE_CHECKING:
    from jaxgp.likelihoods.gaussian import Gaussian
    from jaxgp.likelihoods.several import SeveralLatents


_ABSURD = 20  # times the average response, as the typical row's prediction
_ROUNDED_OVER = 0.1  # of the slope, which is of the size of the concavity nearby
_NODES_PER_ROW = 32  # about what quadrature needs
_HERMITE = np.polynomial.hermite_e.hermegauss(32)  # exact for polynomials up to degree 63
_FROM_THE_DENSITY = (
    "log_concave",
    "canonical",
    "unnormalised",
    "log_cdf",
    "log_survival",
    "log_zero",
    "slope",
    "concavity",
    "information",
    "as_gaussian",
    "distribution",
    "at_edge",
    "averaged",
)


class Support(NamedTuple):
    """The values that y may take."""

    low: float = -np.inf
    high: Parameter = np.inf
    whole: bool = False
    includes_low: bool = False


class Likelihood(Component):
    """p(y | f), independently by row. Subclass it with fields and one log density.

    The other methods have defaults. Overriding them helps a fit to start, or lets
    predictions speak in the units of y.

    Every likelihood takes `row_weights=`, of shape (n,). A row of weight w is as precise as the
    mean of w rows if the likelihood has a dispersion, and otherwise counts as w copies of itself.

    Example:
        >>> import jax.numpy as jnp
        >>> import jaxgp as jg
        >>> class Exponential(jg.likelihoods.Likelihood):
        ...     def log_density(self, y, f):
        ...         return -f - y * jnp.exp(-f)
        >>> X, gp = [0.0, 1.0], jg.GP(jg.kernels.Matern(), likelihood=Exponential())
        >>> jg.laplace(gp, jg.Exact().plan(X), X, [1.0, 1.0]).mode.round(6).tolist()
        [0.0, 0.0]
    """

    shortcuts: ClassVar[Mapping[str, tuple[str, ...]]] = {
        **dict.fromkeys(_FROM_THE_DENSITY, ("log_density",)),
        "moments": ("inverse",),
    }
    #: Whether the log density is concave in f. EP is then the default, and gradients are quicker.
    log_concave: ClassVar[bool] = False
    #: Whether f is an exponential family's natural parameter, so that truncating keeps concavity.
    canonical: ClassVar[bool] = False

    _: dataclasses.KW_ONLY
    row_weights: Parameter = weights_by_row()

    @abc.abstractmethod
    def log_density(self, y: Array, f: Array) -> Array:
        """Log p(y | f) for one observation and its latent value, both scalars."""

    def unnormalised(self, y: Array, f: Array) -> Array:
        """The same, less any dear term that does not depend on f."""
        return self.log_density(y, f)

    def log_cdf(self, y: Array, f: Array) -> Array:
        """Log P(Y ≤ y | f), for censoring from the left."""
        raise TypeError(f"To be censored from the left, {self} needs a `log_cdf` method.")

    def log_survival(self, y: Array, f: Array) -> Array:
        """Log P(Y ≥ y | f), for censoring from the right."""
        raise TypeError(f"To be censored from the right, {self} needs a `log_survival` method.")

    def log_zero(self, f: SameArray) -> SameArray:
        """Log P(Y = 0 | f) at latent values of shape (..., k), for counts behind a hurdle."""
        raise TypeError(f"To be put behind a hurdle, {self} needs a `log_zero` method.")

    def slope(self, y: Array, f: Array) -> Array:
        """The derivative of the log density in f."""
        return jax.grad(self.unnormalised, 1)(y, f)

    def concavity(self, y: Array, f: Array) -> Array:
        """Minus its second derivative."""
        return -jax.grad(self.slope, 1)(y, f)

    def positive_concavity(self, y: Array, f: Array) -> Array:
        """A smooth max(concavity, 0). Kinks in the evidence would blur its curvature."""
        concavity, width = self.concavity(y, f), _ROUNDED_OVER * self.slope(y, f)
        return (concavity + jnp.hypot(concavity, width)) / 2

    def information(self, y: Array, f: Array) -> Array:
        """The precision that the Laplace approximation credits to one observation."""
        return self.concavity(y, f)

    def averaged(self, count: Parameter) -> Self | None:
        """That of a row with 1 / count of the dispersion; None if it has no such parameter."""
        return None

    def with_weight(self, weight: Parameter) -> "Likelihood":
        """That of a row with this weight."""
        from jaxgp.likelihoods.repeated import Repeated

        # Copies of a measurement agree exactly, and would drive a dispersion to zero.
        return self.averaged(weight) or Repeated(self, weight)

    def weighted(self) -> "Likelihood":
        """The same with its `row_weights` put into its formulas."""
        if self.row_weights is None:
            return self
        return self.replace(row_weights=None).with_weight(self.row_weights)

    def typical_weight(self) -> float:
        """The geometric mean of the rows' weights."""
        return 1.0 if self.row_weights is None else float(np.exp(np.log(self.row_weights).mean()))

    def as_gaussian(self) -> "Gaussian | None":
        """Itself, if it adds Gaussian noise to f, so that inference is exact."""
        return None

    def as_several(self) -> "SeveralLatents | None":
        """Itself, if each row depends on several latent functions."""
        return None

    def methods(self) -> tuple[str, ...]:
        """The names of the inference methods that serve it, with the default first."""
        default = "ep" if self.log_concave else "laplace"
        return tuple(dict.fromkeys([default, "ep", "variational", "laplace"]))

    def support(self) -> Support:
        """The values that y may take."""
        return Support()

    def read(self, y: ArrayLike) -> tuple[Self, ArrayLike]:
        """The likelihood that knows any labels in the caller's y, and y in numbers."""
        return self, y

    def outcomes(self, y: SameArray) -> SameArray:
        """Observations as the values that `distribution` describes."""
        return y

    def at_sites(self, X: AnyArray) -> Self:
        """The likelihood of the rows at these (n, d) sites, if it depends on them."""
        return self

    def for_new_rows(self, rows: int, known: Collection[str]) -> "Likelihood":
        """That of so many new observations, for which the named fields will be given."""
        return self

    def inverse(self, f: SameArray) -> SameArray:
        """The response, such as a rate or a probability, at a latent value; it is increasing."""
        return f

    def moments(self, mean: AnyArray, variance: AnyArray) -> tuple[AnyArray, AnyArray]:
        """The (k,) means and variances of `inverse(f)` for f ~ N(mean, variance)."""
        xp = namespace((self, mean, variance))
        nodes, weights = (xp.asarray(part, mean.dtype)[:, None] for part in _HERMITE)
        values = self.inverse(mean[None] + xp.sqrt(variance)[None] * nodes)
        average = xp.sum(weights * values, axis=0) / weights.sum()
        centre = xp.where(xp.isfinite(average), average, 0.0)[None]
        return average, xp.sum(weights * (values - centre) ** 2, axis=0) / weights.sum()

    def distribution(self, f: NDArray) -> FrozenDistribution:
        """The distribution of y at latent values of shape (..., k), from `scipy.stats`."""
        raise ValueError(
            f"To describe new observations, {type(self).__name__} needs a `distribution` method."
        )

    def for_response(self, y: NDArray, learned: Collection[str]) -> Self:
        """The likelihood from which a fit to these observations should learn the named fields."""
        return self

    def check_sites(self, X: AnyArray, name: str = "X") -> None:
        """Raise if the likelihood is not defined at a row of the (n, d) array."""

    def check_response(self, y: AnyArray) -> None:
        """Raise if some observation is impossible. NaN marks a missing one."""

    def at_edge(self, y: NDArray) -> bool:
        """Whether all observations are at one extreme, which only an infinite f explains."""
        return False

    def overshoots(self, y: NDArray, mean: NDArray, variance: NDArray) -> bool:
        """Whether normal beliefs about each row's f expect a response beyond all reason."""
        return False

    def rough_latent(self, y: AnyArray) -> AnyArray | None:
        """Latent values that roughly explain the observations, to start from; or None."""
        return None

    def at_scale(self, variance: NDArray | float) -> Self:
        """A starting point for a fit, where noise adds about this variance to the latent one."""
        return self

    def largest_variance(self) -> float | None:
        """A latent variance beyond which y cannot tell the difference, if there is one."""
        return None

    def row_fields(self) -> tuple[str, ...]:
        """The fields that may hold a known value for each row, such as an exposure."""
        return tuple(f.name for f in dataclasses.fields(self) if f.metadata.get("per_row"))

    def by_row(self) -> dict[str, Parameter]:
        """Those of them that do, and any weights."""
        values = {name: getattr(self, name) for name in (*self.row_fields(), "row_weights")}
        return {name: value for name, value in values.items() if np.ndim(value)}

    def known_fields(self) -> tuple[str, ...]:
        return *super().known_fields(), *self.by_row()

    def check_rows(self, rows: int) -> None:
        """Raise unless the values given by row suit data with so many rows."""
        for name, value in self.by_row().items():
            if np.shape(value) not in ((rows,), (rows, 1)):
                raise ValueError(
                    f"The likelihood's {name} has shape {np.shape(value)}, "
                    f"but the data have {rows} rows."
                )

    def map_rows(self, change: Callable[[AnyArray], AnyArray]) -> Self:
        """The likelihood with a function applied to each (n,) array of values given by row."""
        return self.replace(**{k: change(v.reshape(-1)) for k, v in self.by_row().items()})

    @eqx.filter_jit
    def each_row(self, method: str, y: Array, f: Array) -> Array:
        """A method of one observation, applied to (n,) observations and latent values."""

        def one(likelihood: Self, y: Array, f: Array) -> Array:
            return jnp.reshape(getattr(likelihood, method)(y, f), ()).astype(f.dtype)

        # Without the barrier, XLA compiles the formula again into every use of its result.
        return jax.lax.optimization_barrier(self.over_rows(one, y, f, chunk=len(y)))

    def over_rows[Result](
        self, function: Callable[..., Result], *rows: PyTree, chunk: int = 0
    ) -> Result:
        """Map `function(likelihood, *row)` over the rows, each with its own known values."""
        columns, count = (self.map_rows(jnp.asarray).by_row(), *rows), len(rows[0])
        chunks = -(-count // (chunk or entries_per_chunk() // _NODES_PER_ROW)) or 1
        if spare := -count % chunks:  # a shorter last chunk would be compiled all over again
            padding = [(0, spare), (0, 0)]
            columns = jax.tree.map(lambda a: jnp.pad(a, padding[: a.ndim], "edge"), columns)

        def one(row: tuple) -> Result:
            return function(self.replace(**row[0]).weighted(), *row[1:])

        results = map_rows(one, columns, -(-count // chunks))
        return jax.tree.map(lambda rows: rows[:count], results)

    def require(self, needs: str, y: AnyArray, is_wrong: Callable[[NDArray], NDArray]) -> None:
        """Raise at the first concrete observation that is wrong, saying what is needed."""
        if is_traced((y, self.by_row())):
            return
        y = np.asarray(y, float)
        if len(rows := np.flatnonzero(is_wrong(y) & ~np.isnan(y))):
            name = type(self).__name__
            raise ValueError(f"{name} needs {needs}, but y is {y[rows[0]]} in row {rows[0]}.")

    def __str__(self) -> str:
        return type(self).__name__


class LogLink(Likelihood):
    """A likelihood whose response is exp(f)."""

    log_concave: ClassVar[bool] = True

    def support(self) -> Support:
        return Support(0.0)

    def inverse(self, f: SameArray) -> SameArray:
        return namespace(f).exp(f)

    def overshoots(self, y: NDArray, mean: NDArray, variance: NDArray) -> bool:
        # A huge variance can explain many zeros, and then the mean of exp(f) is absurd.
        if (rough := self.rough_latent(y)) is None:
            return False
        observed = np.logaddexp.reduce(np.asarray(rough)) - np.log(len(y))
        return bool(np.median(mean + variance / 2) > observed + np.log(_ABSURD))

    def moments(self, mean: AnyArray, variance: AnyArray) -> tuple[AnyArray, AnyArray]:
        average = self.inverse(mean + variance / 2)
        return average, average**2 * namespace(variance).expm1(variance)
