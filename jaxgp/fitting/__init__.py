"""Maximum-likelihood fitting: host-side loops around the pure functions."""

from jaxgp.fitting.convergence import Status
from jaxgp.fitting.driver import fit
from jaxgp.fitting.mapped import Mapped
from jaxgp.fitting.result import Fit, Interrupted, load
from jaxgp.fitting.totals import Totals

__all__ = ["Fit", "Interrupted", "Mapped", "Status", "Totals", "fit", "load"]
