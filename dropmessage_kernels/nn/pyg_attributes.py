"""The private attributes of PyG's layers that the package reads. This file needs no PyG."""

CACHE_PREFIX = "_cached_"
CACHED_EDGES, CACHED_MATRIX = "_cached_edge_index", "_cached_adj_t"
MESSAGE_HOOKS = (
    "_message_forward_pre_hooks", "_message_forward_hooks", "_aggregate_forward_pre_hooks",
    "_aggregate_forward_hooks", "_edge_update_forward_pre_hooks", "_edge_update_forward_hooks",
)  # fmt: skip
HOOKS = (
    *MESSAGE_HOOKS, "_propagate_forward_pre_hooks", "_propagate_forward_hooks",
    "_message_and_aggregate_forward_pre_hooks", "_message_and_aggregate_forward_hooks",
)  # fmt: skip
OF_EVERY_LAYER = (*HOOKS, "_user_args", "_fused_user_args", "_edge_user_args")
