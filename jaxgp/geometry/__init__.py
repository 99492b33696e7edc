"""Orderings and nearest neighbours of points, computed on the host."""

from jaxgp.geometry.kdtree import KDTree, build_tree
from jaxgp.geometry.maxmin import maxmin_order
from jaxgp.geometry.neighbors import nearest

__all__ = ["KDTree", "build_tree", "maxmin_order", "nearest"]
