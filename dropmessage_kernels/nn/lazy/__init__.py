"""Runs a layer's own `message` and `edge_update` on `x_j` and `x_i` that are never gathered."""
