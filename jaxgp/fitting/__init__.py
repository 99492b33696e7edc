"""Maximum-likelihood fitting: host-side loops around the pure functions."""

from jaxgp.fitting.driver import fit
from jaxgp.fitting.optimize import Status
from jaxgp.fitting.result import Fit

__all__ = ["Fit", "Status", "fit"]
