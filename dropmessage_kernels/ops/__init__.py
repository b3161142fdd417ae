"""The public functions, their registered ops and their derivatives."""

from . import ties as ties  # a primitive, which others run by its name
from .attention import drop_attention
from .dot import edge_dot
from .inspection import diversity_rates, message_mask
from .message import drop_message
from .scatter import drop_rows, drop_scatter

__all__ = [
    "diversity_rates",
    "drop_attention",
    "drop_message",
    "drop_rows",
    "drop_scatter",
    "edge_dot",
    "message_mask",
]
