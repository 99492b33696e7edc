"""The model and the solver that a fit uses unless it is given others."""

import numpy as np

from jaxgp import means
from jaxgp.inference.choice import inference_for
from jaxgp.kernels import Matern
from jaxgp.kernels.outputs import has_outputs
from jaxgp.model import GP
from jaxgp.solvers import Exact, Kalman, Solver, Vecchia

LARGEST_EXACT = 1000  # rows; above, Vecchia is several times quicker
_FEW_STATES = 8  # Kalman's cost grows with their cube, and a season has dozens
FEW_INPUTS = 3  # with more, nearby points are seldom near each other, and blocks lose their edge
_RICHEST_KERNEL = Matern(nu=4.5) + Matern(nu=0.5)  # of those that a default fit tries


def default_model(inputs: int) -> GP:
    """Matérn 3/2 with a lengthscale per input, a constant mean and learned noise."""
    return GP(Matern(lengthscale=np.ones(inputs) if inputs > 1 else 1.0), means.Constant())


def default_solver(model: GP, shape: tuple[int, ...], sharded: bool = False) -> Solver:
    """Exact while that is quick, and above that an approximation."""
    rows, inputs = shape
    if rows <= LARGEST_EXACT and not sharded:
        return Exact()
    return approximate_solver(model, inputs)


def approximate_solver(model: GP, inputs: int) -> Vecchia:
    """The most accurate Vecchia for its time."""
    if not inference_for(model).closed_form:
        return Vecchia(neighbors=20, conditioning="latent")
    if inputs > FEW_INPUTS or has_outputs(model.kernel):
        return Vecchia()
    return Vecchia(neighbors=58, block_size=14)


def is_a_simple_series(given: GP | None, shape: tuple[int, ...]) -> bool:
    """Whether `Kalman` is the quickest for a whole search, and not only for its last steps."""
    (rows, inputs), model = shape, given or GP(_RICHEST_KERNEL)
    if inputs > 1 or rows <= LARGEST_EXACT or model.likelihood.as_several():
        return False
    return Kalman().affords(model.kernel, rows) and Kalman().states(model.kernel) <= _FEW_STATES
