"""The posterior of a model with several latent functions."""

from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from numpy.typing import ArrayLike

from jaxgp.inference.posterior import Offset, Planned, Posterior
from jaxgp.inference.prediction import Prediction, known_by_row, refuse_fields
from jaxgp.inference.several_prediction import prediction_from
from jaxgp.model import GP


class Posteriors(eqx.Module):
    """What `condition` returns for `Categorical` and `Heteroscedastic`, with `Posterior`'s methods.

    Under `Heteroscedastic` they describe f, as usual. For classes, predictions and draws have a
    last axis with one entry for each.

    Attributes:
        gp: The model.
        functions: An ordinary `Posterior` for each latent function.
    """

    gp: GP
    functions: tuple[Posterior, ...]

    @property
    def X(self) -> Array:
        """The training sites."""
        return self.functions[0].X

    def predict(
        self,
        X_new: ArrayLike | Planned,
        *,
        component: int | Sequence[int] | None = None,
        derivative: int | None = None,
        offset: ArrayLike | Offset = 0.0,
        **known: ArrayLike,
    ) -> Prediction:
        """As in `Posterior`."""
        known = known_by_row(known, len(X_new.X if isinstance(X_new, Planned) else X_new))  # type: ignore[arg-type]
        likelihood = self.gp.likelihood.replace(row_weights=known.pop("row_weights", None))
        refuse_fields(known, "")
        if component is not None or derivative is not None:
            own = self._own_function("A component or a derivative")
            return own.predict(X_new, component=component, derivative=derivative, offset=offset)
        offsets = [0.0 if k or self._scores_classes else offset for k in range(len(self.functions))]
        pairs = zip(self.functions, offsets, strict=True)
        return prediction_from(likelihood, [f.predict(X_new, offset=o) for f, o in pairs])

    def at_sites(self) -> Prediction:
        """As in `Posterior`."""
        return prediction_from(self.gp.likelihood, [own.at_sites() for own in self.functions])

    def plan(self, X_new: ArrayLike | Planned) -> Planned:
        """As in `Posterior`."""
        return self.functions[0].plan(X_new)

    def sample(
        self,
        key: Array,
        X_new: ArrayLike | Planned,
        count: int = 1,
        *,
        offset: ArrayLike | Offset = 0.0,
    ) -> Array:
        """As in `Posterior`; for L classes, of shape (count, k, L)."""
        if not self._scores_classes:
            return self.functions[0].sample(key, X_new, count, offset=offset)
        keys, planned = jax.random.split(key, len(self.functions)), self.plan(X_new)
        pairs = zip(self.functions, keys, strict=True)
        return jnp.stack([own.sample(own_key, planned, count) for own, own_key in pairs], axis=-1)

    def combination(self, *arguments: Any, **options: Any) -> Any:
        """As in `Posterior`."""
        return self._own_function("A combination").combination(*arguments, **options)

    def joint(self, *arguments: Any, **options: Any) -> Any:
        """As in `Posterior`."""
        return self._own_function("A joint distribution").joint(*arguments, **options)

    def as_gp(self) -> GP:
        """As in `Posterior`, with the noise at its average."""
        return self._own_function("A prior of its own").as_gp()

    @property
    def _scores_classes(self) -> bool:
        return bool((several := self.gp.likelihood.as_several()) and several.scores_classes)

    def _own_function(self, purpose: str) -> Posterior:
        if self._scores_classes:
            raise TypeError(
                f"{purpose} is of one function, but each class has its own. "
                "Choose one from `jg.condition(...).functions`."
            )
        return self.functions[0]
