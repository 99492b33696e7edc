"""Against the stored outputs of GpGp and GPvecchia. Each file states its conventions."""

import jax
import numpy as np
import pytest

import jaxgp as jg
from tests.support import assert_close, gp, reference, stored_solver


def gpgp_model(name, parameters):
    """GpGp's range has no factor of sqrt(2 nu), and its nugget is relative to the variance."""
    variance, scale, nugget = parameters
    nu = {"exponential_isotropic": 0.5, "matern15_isotropic": 1.5}[name]
    return gp(jg.kernels.Matern(variance, scale * np.sqrt(2 * nu), nu), nugget * variance)


@pytest.mark.parametrize("name", ["exponential_isotropic", "matern15_isotropic"])
def test_gpgp(name):
    case = reference(f"gpgp_{name}")
    X, y, design, parameters = (np.array(case[key]) for key in ("locs", "y", "X", "covparms"))
    expected, solver, model = case["outputs"], stored_solver(case), gpgp_model(name, parameters)
    plan = solver.plan(X)
    np.testing.assert_array_equal(plan.neighbors, case["neighbors"])
    assert_close(jg.log_likelihood(model, plan, X, y), expected["meanzero_loglik"])

    fit = jg.fit(
        X, y, model=model, solver=solver, covariates=design, fixed=["kernel", "likelihood"]
    )
    assert_close(fit.log_likelihood, expected["profbeta_loglik"])
    assert_close(fit.coefficients, expected["betahat"])
    assert_close(np.linalg.inv(fit.coefficient_covariance), expected["betainfo"])

    def profiled(parameters):
        residual = y - design @ fit.coefficients
        return jg.log_likelihood(gpgp_model(name, parameters), plan, X, residual)

    np.testing.assert_allclose(jax.grad(profiled)(parameters), expected["grad"], rtol=1e-9)


def test_gpvecchia_response():
    case = reference("gpvecchia_lik_z")
    plan = stored_solver(case).plan(case["locs"])
    for output in case["outputs"][:2]:
        model = gp(jg.kernels.Matern(*output["covparms"]), output["nugget"])
        assert_close(jg.log_likelihood(model, plan, case["locs"], case["z"]), output["loglik"])
