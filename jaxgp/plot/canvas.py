"""What all the plots share."""

from typing import Any

try:
    from matplotlib import pyplot
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("jaxgp.plot needs matplotlib: pip install matplotlib") from error

_MOST_DOTS = 5000


def new_axes(*shape: int, **options: Any) -> Any:
    """Those of a new figure."""
    options.setdefault("figsize", (8, 3.5))
    return pyplot.subplots(*shape, layout="constrained", **options)[1]


def thinning(count: int) -> slice:
    """Few enough of so many dots to draw."""
    return slice(None, None, 1 + count // _MOST_DOTS)
