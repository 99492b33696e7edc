"""Ways to compute with a Gaussian process, behind one contract."""

from jaxgp.solvers.base import Conditioned, Plan, Prior, Solver
from jaxgp.solvers.exact import Exact
from jaxgp.solvers.vecchia import Vecchia

__all__ = ["Conditioned", "Exact", "Plan", "Prior", "Solver", "Vecchia"]
