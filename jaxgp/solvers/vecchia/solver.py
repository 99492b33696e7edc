"""The Vecchia solver's options, and the choice of ordering and conditioning sets."""

from typing import Any

import equinox as eqx
import jax
import numpy as np
from numpy.typing import NDArray

from jaxgp.geometry import build_tree, maxmin_order, nearest_earlier
from jaxgp.kernels import Kernel
from jaxgp.parameters import is_traced
from jaxgp.solvers.base import Plan, Sites, Solver
from jaxgp.solvers.vecchia.response import ResponsePlan

_LEAST_PREDICTION_NEIGHBORS = 64


def _count_or_array(value: Any) -> Any:
    if isinstance(value, str) or value is None:
        return value
    array = np.array(value)
    if array.dtype.kind not in "iu":
        raise TypeError(f"Vecchia takes whole numbers for orderings and neighbours, not {value}.")
    return array if array.ndim else int(array)


class Vecchia(Solver):
    """p(y) ≈ Πᵢ p(yᵢ | y at the m nearest earlier points), in O(n m³) time and O(n m) memory.

    Args:
        neighbors: The number m, or an (n, m) array whose row k lists the earlier positions
            that position k conditions on, padded with -1.
        ordering: `"maxmin"`, or an (n,) array of the row placed at each position.
        conditioning: `"response"`: points condition on their neighbours' noisy values.
        prediction_neighbors: How many observations each new point conditions on.
            The default is 2m, and at least 64.

    Example:
        >>> import jaxgp as jg
        >>> plan = jg.Vecchia(neighbors=2).plan([0.0, 1.0, 2.5, 4.0])
        >>> plan.order.tolist(), plan.neighbors.tolist()
        ([2, 0, 3, 1], [[-1, -1], [0, -1], [0, 1], [1, 0]])
    """

    neighbors: Any = eqx.field(default=30, converter=_count_or_array)
    ordering: Any = eqx.field(default="maxmin", converter=_count_or_array)
    conditioning: str = eqx.field(default="response", static=True)
    prediction_neighbors: int | None = eqx.field(
        default=None, static=True, kw_only=True, converter=_count_or_array
    )

    def __check_init__(self) -> None:
        if not (
            self.neighbors >= 0 if isinstance(self.neighbors, int) else np.ndim(self.neighbors) == 2
        ):
            raise ValueError(
                f"neighbors must be a count or an (n, m) array, but is {self.neighbors!r}."
            )
        if not (self.ordering == "maxmin" if self._orders() else np.ndim(self.ordering) == 1):
            raise ValueError(f"ordering must be 'maxmin' or an (n,) array, not {self.ordering!r}.")
        if self.conditioning != "response":
            raise ValueError(f"conditioning must be 'response', not {self.conditioning!r}.")
        if self.prediction_neighbors is not None and self.prediction_neighbors < 1:
            raise ValueError(f"prediction_neighbors must be positive: {self.prediction_neighbors}.")

    def _orders(self) -> bool:
        return isinstance(self.ordering, str)

    @property
    def _count(self) -> int:
        return self.neighbors if isinstance(self.neighbors, int) else self.neighbors.shape[1]

    def uses_geometry(self) -> bool:
        return isinstance(self.neighbors, int)

    def _plan(self, sites: Sites, X: Any, kernel: Kernel | None) -> Plan:
        if is_traced((X, kernel)):
            raise TypeError("Vecchia plans on the host: call plan(X) outside jit, grad and vmap.")
        points = np.asarray(X, np.float64)
        with jax.enable_x64(True), jax.ensure_compile_time_eval():
            tree = build_tree(points if kernel is None else kernel.geometry(points))
        order = maxmin_order(tree) if self._orders() else _checked_order(self.ordering, len(X))
        if isinstance(self.neighbors, int):
            # Sets stay in the tree's order, where consecutive ones share most of their rows.
            others, targets = nearest_earlier(tree, order, min(self._count, len(X) - 1)), tree.rows
        else:
            positions = _checked_neighbors(self.neighbors, len(X))
            others, targets = np.where(positions < 0, -1, order[positions]), order
        wanted = self.prediction_neighbors or max(2 * self._count, _LEAST_PREDICTION_NEIGHBORS)
        sets = np.column_stack([others, targets]).astype(np.int32, copy=False)
        return ResponsePlan(sites, jax.device_put(order), jax.device_put(sets), min(wanted, len(X)))

    def __str__(self) -> str:
        ordering = self.ordering if self._orders() else "given"
        return f"Vecchia ({self._count} neighbours, {ordering} ordering, {self.conditioning})"


def _checked_order(order: NDArray, rows: int) -> NDArray:
    if len(order) != rows:
        raise ValueError(f"The ordering has {len(order)} entries, but X has {rows} rows.")
    if len(absent := np.setdiff1d(np.arange(rows), order)):
        raise ValueError(f"The ordering must hold each row once, but lacks row {absent[0]}.")
    return order.astype(np.int32)


def _checked_neighbors(positions: NDArray, rows: int) -> NDArray:
    if len(positions) != rows:
        raise ValueError(f"neighbors has {len(positions)} rows, but X has {rows}.")
    ascending = np.sort(positions, axis=1)
    illegal = (positions < -1) | (positions >= np.arange(rows)[:, None])
    repeated = (ascending[:, 1:] == ascending[:, :-1]) & (ascending[:, 1:] >= 0)
    if len(bad := np.flatnonzero(illegal.any(axis=1) | repeated.any(axis=1))):
        raise ValueError(
            f"Row {bad[0]} of neighbors must list distinct earlier positions or -1, "
            f"but is {positions[bad[0]].tolist()}."
        )
    return positions
