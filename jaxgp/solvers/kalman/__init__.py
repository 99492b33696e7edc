"""Exact inference in one input, in linear time, by Kalman filtering and smoothing."""

from jaxgp.solvers.kalman.solver import Kalman

__all__ = ["Kalman"]
