"""A compiled program as bytes, with the loops that it calls back. JAX's own way drops those."""

import io
import pickle
from typing import Any

import cloudpickle
import jax
from jax.stages import Compiled
from jaxlib.xla_client import DeviceList


def dumps(program: Any, extra: object) -> bytes:
    """The program, and anything that goes with it."""
    unloaded = program._executable._unloaded_executable
    executable, device = unloaded.xla_executable, jax.devices()[0]

    class Writer(cloudpickle.Pickler):
        def persistent_id(self, part: object) -> object:
            if part is executable:
                return device.client.serialize_executable(part), list(unloaded.host_callbacks)
            return "device" if part is device else "client" if part is device.client else None

    uses_lapack = "lapack_" in (program.as_text() or "lapack_")
    parts = program._params.const_args, program.args_info, program.out_tree
    with io.BytesIO() as file:
        Writer(file).dump((uses_lapack, unloaded, parts, extra))
        return file.getvalue()


def loads(data: bytes) -> tuple[Compiled, Any]:
    """The inverse of `dumps`."""
    device = jax.devices()[0]

    class Reader(pickle.Unpickler):
        def persistent_load(self, name: Any) -> object:
            if isinstance(name, str):
                return device if name == "device" else device.client
            return device.client.deserialize_executable(
                name[0], DeviceList((device,)), None, name[1]
            )

    uses_lapack, unloaded, parts, extra = Reader(io.BytesIO(data)).load()
    if uses_lapack:  # JAX finds its routines only when it lowers a call to one
        from jaxlib import lapack

        lapack.prepare_lapack_call("potrf_ffi", "float64")
    return Compiled(unloaded.load(), *parts), extra
