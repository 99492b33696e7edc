"""One solver at one size. `family` runs this in fresh processes."""

import sys

import jax
import numpy as np

import jaxgp as jg
from bench.core import value_and_gradient
from bench.family import GP, SOLVERS
from bench.harness import peak_gibibytes, report, timed

jax.config.update("jax_enable_x64", True)
solver, points, rng = SOLVERS[sys.argv[1]], int(sys.argv[2]), np.random.default_rng(0)
# The domain grows with the data, so that both sizes are equally well conditioned.
X, y = rng.random((points, 2)) * np.sqrt(points / 100_000), rng.standard_normal(points)

solver.plan(X[:1000])
plan = timed(lambda: solver.plan(X), 0)
gradient = value_and_gradient(GP.kernel, plan.result, X, y, 3 if points < 500_000 else 1)
memory = peak_gibibytes()
draw = timed(lambda: jg.sample_prior(jax.random.key(0), GP, plan.result, X).block_until_ready(), 1)
report(plan=plan.later, gradient=gradient.later, draw=draw.later, memory=memory)
