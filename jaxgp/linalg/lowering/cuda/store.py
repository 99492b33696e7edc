"""Kernels and verdicts on them, kept on disk because each takes seconds to make."""

from collections.abc import Callable

from jaxgp.runtime import store


def remembered(key: object, make: Callable[[], str]) -> str:
    """`make()`, or what it gave before."""
    if (kept := store.read(name := repr(key).encode())) is not None:
        return kept.decode()
    store.write(name, (value := make()).encode())
    return value
