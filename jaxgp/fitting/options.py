"""The options of a fit, and the checks on them."""

import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

from jax.sharding import Mesh

from jaxgp.data.arrays import check_choice, check_count
from jaxgp.fitting.priors import ParameterPrior
from jaxgp.inference.choice import inference_for
from jaxgp.model import GP
from jaxgp.parameters import Bounds, free_leaves
from jaxgp.parameters.durations import in_seconds
from jaxgp.parameters.paths import Limit

if TYPE_CHECKING:
    import optax


class Goal(NamedTuple):
    """What is maximised, and over what. A fit remembers it."""

    fixed: tuple[str, ...]
    bounds: dict[str, tuple[Limit, Limit]]
    priors: dict[str, ParameterPrior]  # from a file, each is None
    reml: bool
    inference: Annotated[str | None, {"absent_means": "laplace"}] = None
    objective: str = "likelihood"

    @classmethod
    def of(
        cls,
        fixed: Any,
        bounds: Bounds | None,
        priors: Mapping[str, ParameterPrior] | None,
        reml: bool,
        inference: str | None,
    ) -> "Goal":
        """From the arguments of `fit`."""
        # Anything else is left for `check` to refuse.
        if isinstance(fixed, Iterable) and not isinstance(fixed, Mapping):
            fixed = (fixed,) if isinstance(fixed, str) else tuple(fixed)
        limits = {path: in_seconds(ends) for path, ends in dict(bounds or {}).items()}
        limits = {path: tuple(x) if isinstance(x, list) else x for path, x in limits.items()}
        return cls(fixed, limits, dict(priors or {}), bool(reml), inference)

    def check(self, model: GP) -> None:
        """Raise unless the paths and priors suit the model."""
        learned = [leaf.path for leaf in free_leaves(model, self.fixed, self.bounds)]
        for path, prior in self.priors.items():
            if path not in learned:
                raise ValueError(
                    f"`priors` names {path!r}, but the model learns: {', '.join(learned)}."
                )
            if prior is None:
                raise ValueError(f"The prior on {path} was not saved. Pass `priors=` again.")
            if not (hasattr(prior, "log_prob") or callable(prior)) or hasattr(prior, "rvs"):
                raise TypeError(
                    f"The prior on {path} must be a NumPyro distribution, or a JAX function that "
                    f"returns a log density, not {prior!r}."
                )
        check_choice("objective", self.objective, ("likelihood", "leave-one-out"))
        if self.objective != "likelihood":
            model.gaussian_likelihood("The leave-one-out objective")
            if self.reml:
                raise ValueError(
                    "reml is a kind of likelihood, so it goes with no other objective."
                )
        if self.reml:
            model.gaussian_likelihood("REML")


class Effort(NamedTuple):
    """How the search is run."""

    optimizer: "optax.GradientTransformation | None" = None
    batch_size: int | None = None
    max_steps: int = 1000
    progress: bool | None = None
    checkpoint: str | os.PathLike | None = None
    mesh: Mesh | None = None

    def check(self, model: GP, goal: Goal, streamed: bool = False) -> None:
        """Raise unless the options go together."""
        if self.optimizer is not None and not hasattr(self.optimizer, "update"):
            raise TypeError(
                f"optimizer must be from optax, such as optax.adam(0.1), not {self.optimizer!r}."
            )
        check_count("max_steps", self.max_steps, 0)
        if self.batch_size is None:
            return
        check_count("batch_size", self.batch_size, 1)
        if streamed:
            return
        plain = inference_for(model).closed_form and not goal.reml and self.mesh is None
        plain &= goal.objective == "likelihood"
        if self.optimizer is None or not plain:
            raise ValueError(
                "Minibatches need an optimiser such as optax.adam(0.01), a response jg.Vecchia() "
                "solver, a Gaussian likelihood, no mesh, and the plain likelihood."
            )
