"""Saved fits: a NumPy archive of arrays, one of which is a JSON description."""

import dataclasses
import json
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from jaxgp.data.names import portable
from jaxgp.fitting.record import Record
from jaxgp.fitting.storage.consistency import check_consistent
from jaxgp.fitting.storage.encoding import Decoder, Encoder
from jaxgp.fitting.storage.files import check_writable, replacing
from jaxgp.fitting.storage.npz import read_arrays
from jaxgp.fitting.storage.records import Missing, from_plain, to_plain

__all__ = ["FORMAT", "check_writable", "load", "load_record", "save", "save_record"]

FORMAT = 1

# The planned kernel is a copy of the model's, so the same functions serve both.
_PATHS = {"planned": "model.kernel"}
_READERS = {"fit": "jg.load", "gplvm": "jg.GPLVM.load"}


def save(fit: Record, path: str | os.PathLike) -> None:
    """Write beside the target and rename, so that a crash leaves any earlier file whole."""
    save_record(_without_objects(fit), "fit", path, Record, check_consistent)


def load(
    path: str | os.PathLike,
    classes: type | Iterable[type] = (),
    functions: Mapping[str, object] | None = None,
) -> Record:
    """The record in a file, whose model may need the caller's own classes and functions."""
    classes = [classes] if isinstance(classes, type) else list(classes)
    if not all(isinstance(kind, type) for kind in classes):
        raise TypeError(f"classes must be classes, such as [MyKernel], not {classes}.")
    return load_record(Record, "fit", path, check_consistent, classes, functions or {})


def save_record(
    record: object, name: str, path: str | os.PathLike, kind: type, check: Callable[[Any], None]
) -> None:
    """Write a dataclass under a name, having rebuilt and checked it as `load_record` will."""
    encode, fields = Encoder(), to_plain(record)
    plain = {field: encode(value, _PATHS.get(field, field)) for field, value in fields.items()}
    description = json.dumps({"format": FORMAT, name: plain})
    try:  # better an error now, while the fit is still in memory, than a file that will not open
        check(
            _rebuild(
                kind, name, description, Decoder(encode.arrays, encode.classes, encode.functions)
            )
        )
    except ValueError as error:
        raise ValueError(f"This fit could not be loaded again, so is not saved: {error}") from error
    with replacing(path) as file:
        np.savez(file, allow_pickle=False, **encode.arrays, jaxgp=np.array(description))


def load_record[Kind](
    kind: type[Kind],
    name: str,
    path: str | os.PathLike,
    check: Callable[[Kind], None],
    classes: Iterable[type] = (),
    functions: Mapping[str, object] | None = None,
) -> Kind:
    """The dataclass that was written under this name."""
    with open(Path(path).expanduser(), "rb") as file:
        try:
            arrays = read_arrays(file)
            description = arrays.pop("jaxgp").item()
            check(
                record := _rebuild(
                    kind, name, description, Decoder(arrays, classes, functions or {})
                )
            )
            return record
        except Missing as missing:
            raise ValueError(f"{path} needs {missing}.") from None
        except MemoryError:  # sizes have been checked, so the fit is just too large
            raise
        except Exception as error:  # zipfile, zlib, NumPy and json each fail in many ways
            cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
            raise ValueError(f"{path} is damaged, or is not a saved fit: {cause}.") from error


def _rebuild[Kind](kind: type[Kind], name: str, description: str, decode: Decoder) -> Kind:
    header = json.loads(description)
    if header["format"] > FORMAT:
        raise Missing(f"a later jaxgp: it has format {header['format']}, not {FORMAT}")
    if name not in header and (others := header.keys() & _READERS.keys()):
        raise Missing(_READERS[others.pop()])
    return from_plain(kind, {field: decode(node) for field, node in header[name].items()})


def _without_objects(fit: Record) -> Record:
    """The fit with plain values for the caller's column names and bounds, and no priors."""
    names: dict[str, Any] = {
        field: portable(getattr(fit.data, field)) for field in ("input_names", "covariate_names")
    }
    for field in ("input_schema", "covariate_schema"):
        schema = getattr(fit.data, field)
        names[field] = schema and schema._replace(names=portable(schema.names))
    bounds = {path: (_plain(low), _plain(high)) for path, (low, high) in fit.goal.bounds.items()}
    goal = fit.goal._replace(bounds=bounds, priors=dict.fromkeys(fit.goal.priors))
    return dataclasses.replace(fit, data=fit.data._replace(**names), goal=goal)


def _plain(limit: ArrayLike | None) -> ArrayLike | None:
    return limit if isinstance(limit, int | float | None) else np.asarray(limit, np.float64)
