"""Every feature through every interface, to find the slow corners.

Each part varies one thing. Rows give the first call and a later one, and beside a likelihood or a
fit, GPBoost's where it has the feature and takes under about a minute.
"""

import functools
import tempfile
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

import jaxgp as jg
from bench import harness
from bench.core import UsersMatern
from jaxgp import diagnostics, kernels, likelihoods
from jaxgp.kernels import Matern, Select
from jaxgp.solvers.capabilities import PriorDraws

KEY, NOISE = jax.random.key(0), likelihoods.Gaussian(0.1)
LARGEST_PEER = 20_000


def sites(shape: str, points: int, inputs: int) -> NDArray:
    """In or near the unit cube."""
    rng = np.random.default_rng(7)
    if shape == "grid":
        side = int(np.ceil(points ** (1 / inputs)))
        return np.column_stack(np.unravel_index(np.arange(points), (side,) * inputs)) / side
    if shape == "clusters":
        centres, widths = rng.random((40, inputs)), np.geomspace(1e-4, 0.05, 40)[:, None]
        which = rng.integers(0, 40, points)
        return centres[which] + widths[which] * rng.standard_normal((points, inputs))
    if shape == "tracks":
        return (1 + np.sin(np.linspace(0, 200, points)[:, None] * rng.uniform(0.5, 2, inputs))) / 2
    return rng.random((points, inputs))


def response(X: NDArray) -> NDArray:
    """A wavy function of the first two inputs, with noise."""
    smooth = np.sin(23 * X[:, 0]) * np.cos(17 * X[:, 1 % X.shape[1]] ** 2)
    return smooth + 0.3 * np.random.default_rng(8).standard_normal(len(X))


def line(name: str, work: Callable[[], Any], peer: Callable[[], Any] | None = None) -> Any:
    """Print a row, and return the work's result."""
    ours = harness.timed(lambda: jax.block_until_ready(work()), 1)
    theirs = harness.timed(peer, 0).first if peer else None
    beside = f"{theirs:>11.3f}{theirs / ours.later:>8.1f}x" if theirs else ""
    print(f"  {name:<46}{ours.first:>9.3f}{ours.later:>9.3f}{beside}", flush=True)
    return ours.result


def gradient(
    name: str, gp: jg.GP, plan: Any, X: Any, y: Any, peer: Any = None, **options: Any
) -> None:
    """A row for the value and gradient, beside GPBoost's value at the parameters `peer`."""
    both, theirs = jax.jit(jax.value_and_grad(jg.log_likelihood)), None
    if peer is not None and len(X) <= LARGEST_PEER:
        model = harness.gpboost_model(X, **options)
        theirs = functools.partial(model.neg_log_likelihood, np.array(peer), y)
    line(name, lambda: both(gp, plan, X, y), theirs)


def by_sites(points: int) -> None:
    """Shapes, inputs and neighbours."""
    cases = [(shape, 2, 30) for shape in ("uniform", "grid", "clusters", "tracks")]
    cases += [("uniform", 1, 30), ("tracks", 3, 30), ("uniform", 2, 10), ("uniform", 2, 100)]
    for shape, inputs, count in cases + [("uniform", 10, 30)] * (points <= 200_000):
        X, name = sites(shape, points, inputs), f"{shape}, {inputs}-D, m={count}"
        peer = functools.partial(harness.gpboost_model, X, num_neighbors=count)
        ours = functools.partial(jg.Vecchia(count).plan, X)
        plan = line(f"{name}: plan", ours, peer if points <= LARGEST_PEER else None)
        gp = jg.GP(Matern(1.0, 0.1), likelihood=NOISE)
        gradient(f"{name}: gradient", gp, plan, X, response(X), [0.1, 1, 0.1], num_neighbors=count)


def by_kernel(points: int) -> None:
    """One of each family."""
    X, short = sites("uniform", points, 3), Matern(1.0, 0.1)
    outputs = np.c_[X[:, :2], np.arange(points) % 2]
    families = {
        "Matérn": short,
        "learned ν": kernels.GeneralMatern(1.0, [0.1] * 3, 0.8),
        "sum": short + kernels.SquaredExponential(1.0, [0.5] * 3),
        "space * time": Select(short, [0, 1]) * Select(Matern(nu=0.5), 2),
        "periodic * Matérn": kernels.Periodic(period=0.3) * short,
        "anisotropic": kernels.Anisotropic(Matern(1.0, [0.1, 0.2, 0.3]), [0.1, 0.2, 0.3]),
        "sphere and time": kernels.Sphere(kernels.SpaceTime(Matern(1.0, 0.002), 0.1)),
        "Gneiting": kernels.Gneiting(1.0, 0.1, 0.1),
        "warped": kernels.Warped(short, jnp.tanh),
        "varying variance": kernels.VaryingVariance(short, lambda x: 1 + x[0]),
        "varying lengthscale": kernels.VaryingLengthscale(short, lambda x: 1 + x[0]),
        "a user's": UsersMatern(1.0, 0.1),
        "a user's, by correlation": UsersMatern(1.0, [0.02, 0.1, 0.5]),
        "Wendland": kernels.Wendland(1.0, 0.3),
        "spectral mixture": kernels.SpectralMixture([[0.3, 0.4, 0.5], [1.0, 2.0, 3.0]]),
        "change point": kernels.ChangePoint(short, Matern(1.0, 0.3), 0.5, 0.05),
        "power": short**2,
        "varying coefficient": kernels.VaryingCoefficient(short, 2),
        "coregionalised": kernels.Coregionalized(short, 2),
        "multi-fidelity": kernels.MultiFidelity([short, short]),
    }
    for name, kernel in families.items():
        at = outputs if name in ("coregionalised", "multi-fidelity") else X
        plan = line(f"{name}: plan", functools.partial(jg.Vecchia().plan, at, kernel))
        gradient(
            f"{name}: gradient",
            jg.GP(kernel, likelihood=NOISE),
            plan,
            at,
            response(X),
            [0.1, 1, 0.1],
        )


def by_solver(points: int) -> None:
    """The pure functions on each solver."""
    solvers = [jg.Exact()] * (points <= 5000) + [jg.Kalman(), jg.Vecchia(58, block_size=14)]
    solvers += [jg.Vecchia(conditioning=kind) for kind in ("response", "sgv", "latent")]
    gp = jg.GP(Matern(1.0, 0.1), likelihood=NOISE)
    for solver in [*solvers, jg.MRA(), jg.Vecchia(inducing=128), jg.Inducing(128)]:
        X = sites("tracks", points, 1 if isinstance(solver, jg.Kalman) else 2)
        y, new = response(X), X[::10] + 1e-3
        print(f" {solver}")
        plan = line("plan", functools.partial(solver.plan, X))
        gradient("gradient", gp, plan, X, y, [0.1, 1, 0.1] if X.shape[1] == 2 else None)
        posterior = line("condition", functools.partial(jg.condition, gp, plan, X, y))
        line("predict a tenth as many", functools.partial(posterior.predict, new))
        if solver.scales or len(new) <= 5000:
            line("10 draws there", functools.partial(posterior.sample, KEY, new, 10))
        if plan.offers(PriorDraws):
            line("prior draw", functools.partial(jg.sample_prior, KEY, gp, plan, X))


def by_likelihood(points: int) -> None:
    """The default approximation, from a cold start."""
    X, rng = sites("clusters", points, 2), np.random.default_rng(0)
    f, plan = response(X), jg.Vecchia(20, conditioning="latent").plan(X)
    counts = 1.0 * rng.poisson(np.exp(f))
    for likelihood, y, peer in [
        (likelihoods.Bernoulli(), 1.0 * (f > 0), "bernoulli_logit"),
        (likelihoods.Bernoulli(link="probit"), 1.0 * (f > 0), "bernoulli_probit"),
        (likelihoods.Binomial(30), counts.clip(max=30), None),
        (likelihoods.Poisson(), counts, "poisson"),
        (likelihoods.NegativeBinomial(), counts, "negative_binomial"),
        (likelihoods.Gamma(), np.exp(f), "gamma"),
        (likelihoods.StudentT(), f, "t"),
        (likelihoods.Beta(), 1 / (1 + np.exp(-f)), "beta"),
        (likelihoods.Weibull(), np.exp(f), None),
        (likelihoods.Tweedie(), counts * np.exp(f / 3), "tweedie"),
        (likelihoods.Hurdle(likelihoods.Gamma()), (counts > 0) * np.exp(f), "hurdle_gamma"),
        (likelihoods.ZeroInflated(likelihoods.Poisson()), counts, None),
        (likelihoods.Categorical([0, 1, 2]), counts.clip(max=2), None),
        (likelihoods.Heteroscedastic(Matern(0.5, 0.3)), f, None),
    ]:
        gp, options = jg.GP(Matern(1.0, 0.1), likelihood=likelihood), {"num_neighbors": 20}
        gradient(str(likelihood), gp, plan, X, y, peer and [1.0, 0.1], likelihood=peer, **options)


def by_interface(points: int) -> None:
    """A fit and all that follows from it, then the other ways to get one."""
    from jaxgp.interop.numpyro import Marginal
    from jaxgp.interop.sklearn import GPClassifier, GPRegressor

    X = sites("clusters", points, 2)
    y, new, small = response(X), sites("uniform", points // 10, 2), points <= LARGEST_PEER
    peer = (lambda: harness.gpboost_model(X).fit(y, X=np.ones((points, 1)))) if small else None
    fit = line("jg.fit", lambda: jg.fit(X, y), peer)
    line("predict a tenth as many", lambda: fit.predict(new))
    line("10 draws there", lambda: fit.sample(KEY, new, 10))
    line("summary", fit.summary)
    line("a total there", lambda: fit.total(new))
    line("a 100 by 100 map", lambda: fit.predict(jg.Grid(*[np.linspace(0, 1, 100)] * 2)).mean)
    line("update and predict", lambda: fit.update(new[:9], y[:9]).predict(new))
    checks = ["leave_one_out", "residuals", "variogram", "cross_validate"]
    for check in checks + ["check_neighbors"] * isinstance(fit.solver, jg.Vecchia):
        line(check, functools.partial(getattr(diagnostics, check), fit))
    with tempfile.TemporaryDirectory() as folder:
        line("save", lambda: fit.save(f"{folder}/fit.npz"))
        line("load and predict", lambda: jg.load(f"{folder}/fit.npz").predict(new))
    score = jax.jit(jax.grad(lambda gp, plan, X, y: Marginal(gp, plan, X).log_prob(y)))
    line("NumPyro gradient", lambda: score(fit.model, fit.plan, X, y))
    line("scikit-learn regressor", lambda: GPRegressor().fit(X, y).predict(new))
    if small:
        line("scikit-learn classifier", lambda: GPClassifier().fit(X, y > 0).predict_proba(new))
        line(
            "jg.maximize",
            lambda: jg.maximize(jg.log_likelihood, jg.GP(Matern(1.0, 0.1)), fit.plan, X, y),
        )
        line("jg.averaged", lambda: jg.averaged(fit).predict(new).mean)
        line("jg.fit_blind", lambda: jg.fit_blind(X, y, degree=1))
        line("Leaving one out as the objective", lambda: jg.fit(X, y, objective="leave-one-out"))
        line("Fisher scoring", lambda: jg.fit(X, y, optimizer=jg.fisher_scoring()))
    line("jg.fit_conjugate", lambda: jg.fit_conjugate(X, y, Matern(1.0, 0.1), 0.1).predict(new))


PARTS = {
    "sites": by_sites,
    "kernels": by_kernel,
    "solvers": by_solver,
    "likelihoods": by_likelihood,
    "interfaces": by_interface,
}


def main(parts: Sequence[str] = (), points: int | None = None) -> None:
    """The parts are `sites`, `kernels`, `solvers`, `likelihoods` and `interfaces`."""
    jax.config.update("jax_enable_x64", True)
    for size in [points] if points else (300, 10_000, 1_000_000):
        for part in parts or PARTS:
            title = f"{part}, {size:,} points"
            print(f"\n{title:<48}{'first s':>9}{'later s':>9}{'GPBoost s':>11}{'ratio':>9}")
            PARTS[part](size)
