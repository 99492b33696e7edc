"""What each new point conditions on. This runs on the host, in shapes known beforehand."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import NDArray

from jaxgp.geometry import build_tree
from jaxgp.geometry.graphs import colour, schedule
from jaxgp.geometry.metrics import Metric, nearest_earlier
from jaxgp.parameters import is_traced

_EXACT_VARIANCES_UP_TO = 1024  # latent values; each then has a colour of its own
_COLOURS = 64
_RING_GROWTH = 8


class Reach(NamedTuple):
    """How many points a new point conditions on."""

    observed: int  # training points
    earlier: int  # other new points
    joint: bool  # whether means and variances use those others, as draws always do
    by_correlation: bool = False


class Known(NamedTuple):
    """The training side of a search, by node."""

    order: Any  # (n,), ending in -1 if the plan is padded
    parents: Any = None  # (n, w) of the latent values, if new points condition on those
    regions: Any = None  # as in `LatentPlan`


class Links(NamedTuple):
    """The conditioning sets of k new points."""

    observed: Any  # (k, a): node i's observation as i, and its latent value as n + i
    earlier: Any  # (k, p) new points
    steps: Any  # an order in which to sweep over the new points
    colours: Any  # of any latent training values, then of the new points; see `colour_count`


def colour_count(latent_values: int, width: int) -> int:
    """The width of the sketch from which variances are read.

    Each latent value's own shock goes in the column of its colour. Shocks that share a
    column add a small cross term to a variance, so related values get different colours.
    """
    return (
        latent_values if latent_values <= _EXACT_VARIANCES_UP_TO else max(_COLOURS, 2 * width + 1)
    )


def ring_sizes(rows: int, count: int) -> list[tuple[slice, int]]:
    """Ever coarser stretches of the ordering, and how many neighbours to take from each."""
    rings, share = [], count
    while rows > 2 * share:
        rings.append((slice(rows // _RING_GROWTH, rows), share))
        rows, share = rows // _RING_GROWTH, max(1, count // 2)
    return [*rings, (slice(0, rows), rows)]


def find_links(
    metric_of: Callable[..., Metric],
    places: Any,
    known: Known,
    observed: int,
    earlier: int,
    at_all_scales: bool,
) -> Links:
    """Link the new points, which follow the training nodes in `metric_of(*places)`."""
    rows, latent, traced = len(known.order), known.parents is not None, is_traced((places, known))
    new = len(places[0]) - rows
    real = rows if traced else int(np.count_nonzero(np.asarray(known.order) >= 0))
    rings = ring_sizes(real, observed) if at_all_scales else [(slice(real), observed)]
    width = (
        sum(count for _, count in rings) if known.regions is None else known.parents.shape[1] + 1
    )
    latent_values = new + rows * latent
    colours = colour_count(latent_values, earlier + width * latent)
    # One point per step is the only schedule whose shape never changes, and suits a CPU.
    in_levels = not traced and jax.default_backend() != "cpu"

    def search(places: Any, known: Known) -> Links:
        metric = metric_of(*jax.tree.map(lambda place: np.asarray(place, np.float64), places))
        known, points = jax.tree.map(np.asarray, known), metric.points
        # Searches are much quicker when each is near the last, in space and in memory.
        visits = build_tree(points[rows:]).rows

        def nearest_among(candidates: NDArray, count: int) -> NDArray:
            ranks, found = np.argsort(candidates).astype(np.int32), np.empty((new, count), np.int32)
            limits = np.full(new, len(candidates), np.int32)
            places = metric.among(candidates[ranks])(ranks, rows + visits, limits, count)
            found[visits] = np.append(candidates[ranks], -1)[places]
            return found

        if known.regions is None:
            sets = np.hstack([nearest_among(known.order[ring], count) for ring, count in rings])
        else:
            tails = known.regions[nearest_among(np.flatnonzero(known.regions >= 0), 1)]
            sets = np.hstack([tails, known.parents[tails[:, 0]]])
        gaps = np.sum((points[rows:] - points[sets[:, 0]]) ** 2, axis=1)
        order, others = _among_themselves(metric, rows, visits, gaps, earlier)
        if known.regions is not None:
            others[sets[others, 0] != sets[:, :1]] = -1
        own = np.arange(new, dtype=np.int32)[:, None]
        steps = schedule(np.hstack([others, own]), 1, order) if in_levels else order[:, None]

        palette = np.arange(latent_values, dtype=np.int32)
        if latent_values > colours and latent:
            colour(known.parents, known.order, palette, colours, 0)
            colour(
                np.hstack([sets, np.where(others < 0, -1, others + rows)]),
                order,
                palette,
                colours,
                rows,
            )
        elif latent_values > colours:
            colour(others, order, palette, colours, 0)
        return Links(
            np.where(sets < 0, -1, sets + rows) if latent else sets, others, steps, palette
        )

    if not traced:
        return search(places, known)
    shapes = (new, width), (new, earlier), (new, 1), (latent_values,)
    results = Links(*(jax.ShapeDtypeStruct(shape, np.int32) for shape in shapes))
    return jax.pure_callback(search, results, places, known, vmap_method="sequential")


def _among_themselves(
    metric: Metric, first: int, visits: NDArray, gaps: NDArray, count: int
) -> tuple[NDArray, NDArray]:
    """An order that continues the training one, and each point's nearest predecessors in it."""
    found = np.empty((len(visits), count), np.int32)
    if not count:
        return np.arange(len(visits), dtype=np.int32), found
    order = metric.order(first + np.arange(len(visits)), gaps)
    places = nearest_earlier(metric, first + visits, np.argsort(visits)[order], count)
    found[visits] = np.append(visits, -1)[places]
    return order, found
