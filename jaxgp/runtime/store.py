"""Things that take seconds to make, kept in the user's own cache folder.

A damaged, stale or unwritable folder only costs time. `JAXGP_CACHE=0` leaves it alone.
"""

import contextlib
import functools
import gzip
import hashlib
import importlib.util
import os
import sys
import tempfile
import zlib
from pathlib import Path

_MOST_BYTES, _MOST_FILES = 2**28, 2000  # the least recently used go first
_LIBRARIES = "equinox", "jax", "jaxlib", "numba", "numba_cuda", "numpy", "optax", "scipy"


def is_enabled() -> bool:
    """Whether anything is to be read or written."""
    return os.environ.get("JAXGP_CACHE") != "0"


def read(key: bytes) -> bytes | None:
    """What was written under this key, by this user and with the same code installed."""
    if not is_enabled():
        return None
    with contextlib.suppress(OSError, EOFError, zlib.error), open(path := _path(key), "rb") as file:
        if _is_private(os.fstat(file.fileno())):
            value = gzip.decompress(file.read())  # whose checksum shows damage
            with contextlib.suppress(OSError):
                path.touch()
            return value or None
    return None


def write(key: bytes, value: bytes) -> None:
    """Keep a value. Readers see either all of it or none."""
    if not is_enabled():
        return
    with contextlib.suppress(OSError):
        folder = (path := _path(key)).parent
        folder.mkdir(0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=folder, suffix=".gz", delete=False) as file:
            file.write(gzip.compress(value, 1))
        os.replace(file.name, path)
        entries, total = {entry: entry.stat() for entry in folder.glob("*.gz")}, 0
        for rank, entry in enumerate(sorted(entries, key=lambda own: -entries[own].st_mtime_ns)):
            if (total := total + entries[entry].st_size) > _MOST_BYTES or rank >= _MOST_FILES:
                entry.unlink()


def _is_private(file: os.stat_result) -> bool:
    """Entries are code, so none is read that another user could have written."""
    return sys.platform == "win32" or (file.st_uid == os.getuid() and not file.st_mode & 0o022)


def _path(key: bytes) -> Path:
    folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    return folder / "jaxgp" / f"{hashlib.sha256(_release() + key).hexdigest()}.gz"


@functools.cache
def _release() -> bytes:
    """The package's own source, and a mark of each library's installation."""
    digest = hashlib.sha256(sys.version.encode())
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    for spec in map(importlib.util.find_spec, _LIBRARIES):
        if spec and spec.origin:  # asking for its version would take longer than a fit's start
            digest.update(f"{spec.origin} {os.stat(spec.origin).st_ctime_ns}".encode())
    return digest.digest()
