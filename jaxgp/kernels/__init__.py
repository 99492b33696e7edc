"""Covariance functions. They combine with `+` and `*`."""

from jaxgp.kernels.algebra import Power, Product, Scaled, Select, Sum
from jaxgp.kernels.base import Kernel
from jaxgp.kernels.columns import for_columns
from jaxgp.kernels.compact import Spherical, Wendland
from jaxgp.kernels.empirical import Empirical
from jaxgp.kernels.matern import GeneralMatern, Matern, OrnsteinUhlenbeck
from jaxgp.kernels.nonstationary import (
    Blend,
    ChangePoint,
    VaryingCoefficient,
    VaryingLengthscale,
    VaryingVariance,
)
from jaxgp.kernels.outputs import Coregionalized, MultiFidelity, WithDerivatives
from jaxgp.kernels.periodic import Cosine, Periodic, RoughPeriodic
from jaxgp.kernels.processes import BrownianBridge, Ito, Wiener
from jaxgp.kernels.simple import Constant, Grouped, Linear, Polynomial, White
from jaxgp.kernels.spacetime import Gneiting, SpaceTime, Sphere
from jaxgp.kernels.spectral import SpectralMixture
from jaxgp.kernels.stationary import (
    GammaExponential,
    RationalQuadratic,
    SquaredExponential,
    Stationary,
)
from jaxgp.kernels.warping import Anisotropic, Warped

__all__ = [
    "Anisotropic",
    "Blend",
    "BrownianBridge",
    "ChangePoint",
    "Constant",
    "Coregionalized",
    "Cosine",
    "Empirical",
    "GammaExponential",
    "GeneralMatern",
    "Gneiting",
    "Grouped",
    "Ito",
    "Kernel",
    "Linear",
    "Matern",
    "MultiFidelity",
    "OrnsteinUhlenbeck",
    "Periodic",
    "Polynomial",
    "Power",
    "Product",
    "RationalQuadratic",
    "RoughPeriodic",
    "Scaled",
    "Select",
    "SpaceTime",
    "SpectralMixture",
    "Sphere",
    "Spherical",
    "SquaredExponential",
    "Stationary",
    "Sum",
    "VaryingCoefficient",
    "VaryingLengthscale",
    "VaryingVariance",
    "Warped",
    "Wendland",
    "White",
    "Wiener",
    "WithDerivatives",
    "for_columns",
]
