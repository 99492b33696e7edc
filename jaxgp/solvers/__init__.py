"""Ways to compute with a Gaussian process, behind one contract."""

from jaxgp.solvers.contract import Conditioned, Density, Plan, Prior, Solver
from jaxgp.solvers.exact import Exact
from jaxgp.solvers.factor import Factor
from jaxgp.solvers.inducing import Inducing
from jaxgp.solvers.kalman import Kalman
from jaxgp.solvers.target import Target
from jaxgp.solvers.vecchia import MRA, Vecchia

__all__ = [
    "MRA",
    "Conditioned",
    "Density",
    "Exact",
    "Factor",
    "Inducing",
    "Kalman",
    "Plan",
    "Prior",
    "Solver",
    "Target",
    "Vecchia",
]
