"""Which inference method serves a model."""

from jaxgp.data.arrays import check_choice
from jaxgp.inference.contract import Inference
from jaxgp.inference.ep import ExpectationPropagation
from jaxgp.inference.exact import ExactInference
from jaxgp.inference.laplace import LaplaceInference
from jaxgp.inference.several import SeveralEP, SeveralInference, SeveralVariational
from jaxgp.inference.sparse import InducingInference
from jaxgp.inference.variational import VariationalInference
from jaxgp.model import GP

METHODS: dict[str, Inference] = {
    "ep": ExpectationPropagation(),
    "variational": VariationalInference(),
    "laplace": LaplaceInference(),
}
FOR_SEVERAL: dict[str, SeveralInference] = {"ep": SeveralEP(), "variational": SeveralVariational()}
# These belong to one solver each, and serve every likelihood.
OF_SOLVERS: dict[str, Inference] = {"inducing": InducingInference()}


def method_name(gp: GP, name: str | None = None, of_solver: str | None = None) -> str:
    """The given one, checked; or else the solver's own, or the likelihood's default."""
    if of_solver is not None:
        check_choice("With this solver, inference", name or of_solver, ("variational", of_solver))
        return of_solver
    if name is None:
        return gp.likelihood.methods()[0]
    if not (isinstance(name, str) and name in OF_SOLVERS):
        check_choice("inference", name, gp.likelihood.methods())
    return name


def inference_for(gp: GP, name: str | None = None, of_solver: str | None = None) -> Inference:
    """The method of this name, or the default. With Gaussian noise all of them are exact."""
    if gp.likelihood.as_gaussian():
        method_name(gp, name)
        return ExactInference()
    methods = {**(FOR_SEVERAL if gp.likelihood.as_several() else METHODS), **OF_SOLVERS}
    return methods[method_name(gp, name, of_solver)]
