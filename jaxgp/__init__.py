"""Differentiable Gaussian processes in JAX, from ten points to millions."""

import importlib
from types import ModuleType

from jaxgp import diagnostics, gaussian, kernels, likelihoods, means
from jaxgp.data.outputs import stack_outputs, with_output
from jaxgp.data.places import Grid
from jaxgp.fitting import Fit, Interrupted, Mapped, Status, Totals, fit, load
from jaxgp.gaussian import Gaussian
from jaxgp.inference.functions import (
    colour,
    condition,
    factor,
    fisher_information,
    laplace,
    log_likelihood,
    log_likelihoods,
    sample_prior,
)
from jaxgp.inference.laplace import Laplace
from jaxgp.inference.posterior import Posterior
from jaxgp.inference.prediction import Prediction
from jaxgp.linalg.dispatch import use_lowerings
from jaxgp.model import GP
from jaxgp.models.averaging import Averaged, averaged
from jaxgp.models.blind import fit_blind
from jaxgp.models.conjugate import ConjugateFit, fit_conjugate
from jaxgp.models.filtering import multiresolution_filter
from jaxgp.models.gplvm import GPLVM, fit_gplvm
from jaxgp.optimize.maximization import Maximum, maximize
from jaxgp.optimize.scoring import fisher_scoring
from jaxgp.parameters import (
    Parameter,
    between,
    known,
    non_negative,
    per_row,
    positive,
    real,
    unconstrain,
)
from jaxgp.solvers import MRA, Exact, Factor, Inducing, Kalman, Vecchia

__version__ = "0.1.0"

__all__ = [
    "GP",
    "GPLVM",
    "MRA",
    "Averaged",
    "ConjugateFit",
    "Exact",
    "Factor",
    "Fit",
    "Gaussian",
    "Grid",
    "Inducing",
    "Interrupted",
    "Kalman",
    "Laplace",
    "Mapped",
    "Maximum",
    "Parameter",
    "Posterior",
    "Prediction",
    "Status",
    "Totals",
    "Vecchia",
    "averaged",
    "between",
    "colour",
    "condition",
    "diagnostics",
    "factor",
    "fisher_information",
    "fisher_scoring",
    "fit",
    "fit_blind",
    "fit_conjugate",
    "fit_gplvm",
    "gaussian",
    "kernels",
    "known",
    "laplace",
    "likelihoods",
    "load",
    "log_likelihood",
    "log_likelihoods",
    "maximize",
    "means",
    "multiresolution_filter",
    "non_negative",
    "per_row",
    "positive",
    "real",
    "sample_prior",
    "stack_outputs",
    "unconstrain",
    "use_lowerings",
    "with_output",
]


def __getattr__(name: str) -> ModuleType:
    if name == "plot":  # matplotlib is optional, and slow to import
        return importlib.import_module("jaxgp.plot")
    raise AttributeError(f"module 'jaxgp' has no attribute {name!r}")
