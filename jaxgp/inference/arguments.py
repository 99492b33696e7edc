"""Checks that the arguments of the pure functions suit each other."""

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from jaxgp.aliases import AnyArray
from jaxgp.data.alignment import check_aligned
from jaxgp.data.arrays import as_per_row, as_points, as_response, check_repeats, working_dtype
from jaxgp.inference.contract import Observations
from jaxgp.linalg.constants import kept_out_of_programs
from jaxgp.linalg.sharding import on_ambient_mesh
from jaxgp.linalg.varying import varying_like
from jaxgp.model import GP
from jaxgp.parameters import cast, is_traced
from jaxgp.solvers import Density
from jaxgp.solvers.capabilities import Distributed, Subsample


def checked(
    gp: GP, plan: Density, X: ArrayLike, y: ArrayLike, offset: ArrayLike
) -> tuple[GP, Density, Observations]:
    """The same arguments, checked, as JAX arrays of one dtype."""
    tables = {"X": X, "y": y, "offset": offset}
    X = checked_sites(gp, plan, X)
    check_aligned(tables | gp.likelihood.by_row())
    likelihood, y = gp.likelihood.at_sites(X).read(y)
    gp = gp.replace(likelihood=likelihood)
    y, offset = as_response(y, len(X)), as_per_row(offset, len(X), "offset")
    dtype = checked_dtype(plan, X, y)
    check_response(gp, X, y)
    if plan.offers(Distributed):
        plan = on_ambient_mesh(plan)
    elif not plan.offers(Subsample):  # whose step should not copy all the data
        plan, X, y = kept_out_of_programs((plan, X, y))
    data = Observations(*(jnp.asarray(array, dtype) for array in (X, y, offset)))
    # Under `shard_map`, this keeps sums over devices out of loops whose lengths differ among them.
    gp, data = varying_like((gp := cast(gp, dtype), data), gp, data, plan)
    return gp, plan, data


def check_response(gp: GP, X: AnyArray, y: AnyArray) -> None:
    """Raise if the model could not have given these observations."""
    gp.likelihood.check_rows(len(X))
    gp.likelihood.check_response(y)
    if (gaussian := gp.likelihood.as_gaussian()) and not is_traced((gaussian, X, y)):
        check_repeats(X, y, jax.device_get(gaussian).noise(np.asarray(X)))


def checked_sites(gp: GP, plan: Density, X: ArrayLike) -> AnyArray:
    """The sites as an array, having checked that the model and the plan suit them."""
    if not isinstance(gp, GP):
        raise TypeError(f"Expected a jg.GP, such as jg.GP(kernel), but got {type(gp).__name__}.")
    if not isinstance(plan, Density):
        raise TypeError(f"Expected a plan, from solver.plan(X), but got {type(plan).__name__}.")
    plan.sites.check(X := as_points(X))
    gp.check_sites(X)
    if not is_traced(gp.kernel) and not plan.suits(gp.kernel):
        raise ValueError("This plan is too coarse for this kernel. Call plan(X, kernel) again.")
    return X


def checked_dtype(plan: Density, *arrays: AnyArray) -> np.dtype:
    """The dtype to compute in, having checked that it can tell the sites apart."""
    dtype = working_dtype(*arrays)
    if dtype == np.float32 and plan.sites.float32_problem:
        raise ValueError(plan.sites.float32_problem)
    return dtype
