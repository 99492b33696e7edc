"""One process of `test_devices`. Everything it opens is bound to loopback."""

import functools
import sys

import jax
import numpy as np
from jaxlib import _jax

import jaxgp as jg
from tests.support import field, flat, gp


def results(mesh):
    (X, y), model = field(203), gp(mean=jg.means.Constant(0.1))
    plan = jg.Vecchia(9, block_size=2).plan(X, mesh=mesh)
    fit = jg.fit(X, y, model=model, solver=jg.Vecchia(9), mesh=mesh)
    posterior = jg.condition(model, plan, X, y)
    draws = posterior.sample(jax.random.key(0), X[:11] + 0.01, 2)
    return {
        "gradient": flat(
            jax.jit(jax.value_and_grad(jg.log_likelihood, (0, 2, 3)))(model, plan, X, y)
        ),
        "prediction": flat([posterior.predict(X[:11] + 0.01), draws]),
        "fit": flat([fit.model, fit.predict(X[:5])]),
        "bytes": sum(leaf.addressable_shards[0].data.nbytes for leaf in jax.tree.leaves(plan)),
    }


if __name__ == "__main__":
    devices, processes, rank, port = map(int, sys.argv[2:6])
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_disable_most_optimizations", True)
    jax.config.update("jax_num_cpu_devices", devices)
    jax.config.update("jax_platforms", "cpu")
    if processes > 1:
        # Left alone, the collectives would listen on whatever the host's name resolves to.
        _jax.make_gloo_tcp_collectives = functools.partial(
            _jax.make_gloo_tcp_collectives, hostname="127.0.0.1"
        )
        address = f"127.0.0.1:{port}"
        jax.distributed.initialize(
            address,
            processes,
            rank,
            coordinator_bind_address=address,
            heartbeat_timeout_seconds=8 if "forever" in sys.argv else 100,
        )
    mesh = jax.make_mesh((jax.device_count(),), ("points",))
    if "forever" in sys.argv:
        X, y = field(50)
        plan = jg.Vecchia(5).plan(X, mesh=mesh)
        while np.isfinite(jg.log_likelihood(gp(), plan, X, y)):
            print("working", flush=True) if rank else None
    np.savez(f"{sys.argv[1]}/{rank}.npz", **results(mesh))
