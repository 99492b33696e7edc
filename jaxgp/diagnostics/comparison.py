"""Several fits of the same rows, side by side."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxgp.diagnostics.scores import Scores
from jaxgp.diagnostics.validation import cross_validate, fold_labels
from jaxgp.fitting import Fit, layout


class Comparison(NamedTuple):
    """What `compare` returns. It prints as a table, with the lowest CRPS first.

    Attributes:
        fits: By name.
        scores: Those of each on held-out rows, by the same names.
        regression: Those of plain regression on the first fit's trend and covariates.
    """

    fits: dict[Any, Fit]
    scores: dict[Any, Scores]
    regression: Scores

    @property
    def best(self) -> Any:
        """The name with the lowest CRPS."""
        return min(self.scores, key=lambda name: self.scores[name].crps)

    def __str__(self) -> str:
        return "\n".join(layout.as_text(self._table()))

    def _repr_html_(self) -> str:
        return layout.as_html(self._table())

    def _table(self) -> layout.Table:
        rows: list[tuple[str, ...]] = [("Fit", "parameters", "log L", "BIC", *Scores._fields)]
        for name in sorted(self.scores, key=lambda name: self.scores[name].crps):
            fit = self.fits[name]
            # A restricted likelihood is of other data, and would mislead beside the rest.
            criteria = ("", "") if fit.reml else (f"{fit.log_likelihood:.1f}", f"{fit.bic:.1f}")
            rows.append(
                (str(name), str(fit.parameter_count), *criteria, *self.scores[name].cells())
            )
        return [*rows, ("Plain regression", "", "", "", *self.regression.cells())]


def compare(
    fits: Mapping[Any, Fit] | Iterable[Fit],
    folds: Any = 5,
    *,
    blocks: int | None = 100,
    refit: bool = False,
    seed: int = 0,
) -> Comparison:
    """Cross-validate fits of the same y on the same folds, which are cut for the first.

    The other arguments are those of `cross_validate`. Scores are in the units of y, so fits with
    different likelihoods compare.

    Example:
        >>> import numpy as np
        >>> import jaxgp as jg
        >>> X = np.linspace(0, 6, 60)
        >>> y = np.sin(X) + 0.05 * np.random.default_rng(0).standard_normal(60)
        >>> kernels = {"smooth": jg.kernels.Matern(), "none": jg.kernels.White()}
        >>> fits = {name: jg.fit(X, y, model=jg.GP(own)) for name, own in kernels.items()}
        >>> jg.diagnostics.compare(fits).best
        'smooth'
    """
    named = dict(fits if isinstance(fits, Mapping) else enumerate(fits))
    if not named:
        raise ValueError("There are no fits to compare.")
    first = next(iter(named.values()))
    for name, fit in named.items():
        if not np.array_equal(fit.data.y, first.data.y):
            raise ValueError(
                f"Fit {name!r} has another y than the first, so their scores would not compare. "
                "Use the same rows, and for a transform of y a likelihood such as LogNormal."
            )
    labels = fold_labels(first, folds, blocks, seed)
    results = [
        cross_validate(fit, fit.data.spread(labels, 0), refit=refit) for fit in named.values()
    ]
    plain = results[0].regression
    assert plain is not None
    scores = {name: result.scores() for name, result in zip(named, results, strict=True)}
    return Comparison(named, scores, plain.scores())
