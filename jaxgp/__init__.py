"""Differentiable Gaussian processes in JAX, from ten points to millions."""

import importlib
from types import ModuleType

from jaxgp import gaussian, kernels, likelihoods, means
from jaxgp.conjugate import ConjugateFit, fit_conjugate
from jaxgp.filtering import multiresolution_filter
from jaxgp.fitting import Fit, Status, fit
from jaxgp.gaussian import Gaussian
from jaxgp.inference import condition, factor, fisher_information, log_likelihood, sample_prior
from jaxgp.model import GP
from jaxgp.parameters import Parameter, between, known, non_negative, positive, real, unconstrain
from jaxgp.posterior import Posterior
from jaxgp.prediction import Prediction
from jaxgp.scoring import fisher_scoring
from jaxgp.solvers import MRA, Exact, Factor, Kalman, Vecchia

__version__ = "0.1.0"

__all__ = [
    "GP",
    "MRA",
    "ConjugateFit",
    "Exact",
    "Factor",
    "Fit",
    "Gaussian",
    "Kalman",
    "Parameter",
    "Posterior",
    "Prediction",
    "Status",
    "Vecchia",
    "between",
    "condition",
    "factor",
    "fisher_information",
    "fisher_scoring",
    "fit",
    "fit_conjugate",
    "gaussian",
    "kernels",
    "known",
    "likelihoods",
    "log_likelihood",
    "means",
    "multiresolution_filter",
    "non_negative",
    "positive",
    "real",
    "sample_prior",
    "unconstrain",
]


def __getattr__(name: str) -> ModuleType:
    if name == "plot":  # matplotlib is optional, and slow to import
        return importlib.import_module("jaxgp.plot")
    raise AttributeError(f"module 'jaxgp' has no attribute {name!r}")
