"""Settings shared by the tests and the docstring examples."""

import os

# Test processes share the cores, where OpenBLAS's spinning threads only get in the way.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import jax
from hypothesis import settings

jax.config.update("jax_enable_x64", True)
# Compiling is most of the suite's time. The docs, notebooks and demo run fully optimised.
jax.config.update("jax_disable_most_optimizations", True)
jax.config.update("jax_numpy_rank_promotion", "raise")

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")
