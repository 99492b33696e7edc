"""Parameters: plain arrays in natural units, in fields that declare their domains."""

from jaxgp.parameters.fields import (
    Component,
    Parameter,
    between,
    cast,
    function,
    host_float64,
    is_float,
    is_traced,
    known,
    namespace,
    non_negative,
    positive,
    real,
)
from jaxgp.parameters.paths import (
    Bounds,
    Fixed,
    Leaf,
    free_leaves,
    is_under,
    leaves,
    replace_leaves,
    settings,
)
from jaxgp.parameters.unconstrained import Rebuild, unconstrain

__all__ = [
    "Bounds",
    "Component",
    "Fixed",
    "Leaf",
    "Parameter",
    "Rebuild",
    "between",
    "cast",
    "free_leaves",
    "function",
    "host_float64",
    "is_float",
    "is_traced",
    "is_under",
    "known",
    "leaves",
    "namespace",
    "non_negative",
    "positive",
    "real",
    "replace_leaves",
    "settings",
    "unconstrain",
]
