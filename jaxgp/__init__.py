"""Differentiable Gaussian processes in JAX, from ten points to millions."""

from jaxgp import kernels, likelihoods, means
from jaxgp.fitting import Fit, Status, fit
from jaxgp.inference import Posterior, condition, log_likelihood
from jaxgp.model import GP
from jaxgp.parameters import Parameter, non_negative, positive, real, unconstrain
from jaxgp.prediction import Prediction
from jaxgp.solvers import Exact, Vecchia

__version__ = "0.1.0"

__all__ = [
    "GP",
    "Exact",
    "Fit",
    "Parameter",
    "Posterior",
    "Prediction",
    "Status",
    "Vecchia",
    "condition",
    "fit",
    "kernels",
    "likelihoods",
    "log_likelihood",
    "means",
    "non_negative",
    "positive",
    "real",
    "unconstrain",
]
