"""How observations arise from the latent function."""

from jaxgp.likelihoods.base import Likelihood
from jaxgp.likelihoods.continuous import Gamma, StudentT
from jaxgp.likelihoods.counts import NegativeBinomial, Poisson
from jaxgp.likelihoods.gaussian import BoxCox, Gaussian, GaussianByOutput, LogNormal
from jaxgp.likelihoods.proportions import Bernoulli, Binomial

__all__ = [
    "Bernoulli",
    "Binomial",
    "BoxCox",
    "Gamma",
    "Gaussian",
    "GaussianByOutput",
    "Likelihood",
    "LogNormal",
    "NegativeBinomial",
    "Poisson",
    "StudentT",
]
