"""From a caller's edges to the arrays that the kernels read."""

from .graph import Graph

__all__ = ["Graph"]
