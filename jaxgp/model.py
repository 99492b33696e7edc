"""The model: a kernel, a mean and a likelihood."""

import equinox as eqx

from jaxgp.kernels import Kernel
from jaxgp.likelihoods import Gaussian
from jaxgp.means import Mean, Zero
from jaxgp.parameters import Component


class GP(Component):
    """f ~ GP(mean, kernel), observed through a likelihood.

    It is a pytree whose leaves are the parameters, in natural units, and holds no data.

    Example:
        >>> import jaxgp as jg
        >>> gp = jg.GP(jg.kernels.Matern(lengthscale=0.3), likelihood=jg.likelihoods.Gaussian(0.01))
        >>> float(gp.kernel.lengthscale)
        0.3
    """

    kernel: Kernel
    mean: Mean = eqx.field(default_factory=Zero)
    likelihood: Gaussian = eqx.field(default_factory=Gaussian)

    def __check_init__(self) -> None:
        for name, kind in (("kernel", Kernel), ("mean", Mean), ("likelihood", Gaussian)):
            if not isinstance(value := getattr(self, name), kind):
                raise TypeError(f"GP.{name} must be a {kind.__name__} instance, but is {value!r}.")
