"""Vecchia's approximation: each point conditions on a few earlier neighbours."""

from jaxgp.solvers.vecchia.solver import Vecchia

__all__ = ["Vecchia"]
