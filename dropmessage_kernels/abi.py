"""The structs of csrc/dropmessage.h, field by field. A test holds them to the header.

A field is a pointer (P), an integer (q), a double (d), or another struct.
"""

import struct

import torch

DTYPES = {torch.float32: 0, torch.float64: 1, torch.float16: 2, torch.bfloat16: 3}
REDUCTIONS = {"sum": 0, "mean": 1, "max": 2, "min": 3, "softmax": 4}
DESTINATIONS = {"rows": 0, "dots": 2, "values": 3}

_DECLARED = {
    "DmCsr": "P ptr index position id_low id_high weight; q rows nodes slots transposed; P order",
    "DmMask": "q drops seed; P seed_at thresholds; q threshold_stride threshold step per_column; "
    "P winner",
    "DmMessages": "DmCsr csr; DmMask mask; P edge_weight; q weight_heads; P x; "
    "q dtype heads head_width",
    "DmSoftmax": "P score_src score_dst peak total; d negative_slope",
    "DmGatherReduce": "DmMessages messages; DmSoftmax softmax; q reduce; P out winner residual; "
    "d gain residual_gain",
    "DmEdgeDot": "DmMessages messages; DmSoftmax softmax; P y out delta alpha",
    "DmCpu": "P parallel; q threads isa",
    "DmAttentionGradient": "DmMessages messages; DmCsr forward; P y score_src of_target; "
    "d negative_slope; P grad_score grad_y grad_src grad_dst",
    "DmNonzeros": "P ptr column value",
    "DmSparse": "DmMessages messages; DmNonzeros x y out; P room; q to; d gain y_gain",
    "DmNarrow": "P values; q value_bytes ends count; P narrow; q compare; P result",
    "DmSort": "P row node; q rows edges loops ordered; P ptr index position id",
    "DmWeigh": "P ptr index position; q rows slots; P weight of_row of_node; q real_bytes; P out",
    "DmOrder": "P ptr index; q rows nodes cached; P order misses",
    "DmPlan": "P edge_index; q value_bytes ends edges sources targets flipped transposed loops "
    "gcn mean; P csr",
    "DmCuda": "P stream; q device; P segments; q segment_count; P hubs; q hub_count; "
    "P piece_value piece_winner piece_peak piece_total; q warps lanes most_warps",
}
STRUCTS = tuple(_DECLARED)

FUNCTIONS = {
    "gather_reduce": "DmGatherReduce",
    "edge_dot": "DmEdgeDot",
    "narrow": "DmNarrow",
    "sort": "DmSort",
    "weigh": "DmWeigh",
    "attention_gradient": "DmAttentionGradient",
    "sparse": "DmSparse",
    "order": "DmOrder",
    "plan": "DmPlan",
}
"""Each takes its struct, then DmCpu or DmCuda. The CUDA library has only the first two."""


def fields(name: str) -> dict[str, str]:
    """The code of each field of a struct, by its path, with inner structs spelled out."""
    found: dict[str, str] = {}
    for code, *members in map(str.split, _DECLARED[name].split(";")):
        for member in members:
            if code in _DECLARED:
                found |= {f"{member}.{path}": c for path, c in fields(code).items()}
            else:
                found[member] = code
    return found


def _layout(name: str, without: tuple[str, ...] = ()) -> struct.Struct:
    """`without` names the first members, if they are packed apart."""
    codes = [code for path, code in fields(name).items() if path.partition(".")[0] not in without]
    return struct.Struct("".join(codes))


# A call joins three parts: the graph's, which is packed once, the messages' and the function's.
CSR = _layout("DmCsr")
MESSAGES = _layout("DmMessages", without=("csr",))
GATHER_REDUCE = _layout("DmGatherReduce", without=("messages",))
EDGE_DOT = _layout("DmEdgeDot", without=("messages",))
ATTENTION_GRADIENT = _layout("DmAttentionGradient", without=("messages", "forward"))
SPARSE = _layout("DmSparse", without=("messages",))
CPU, CUDA = _layout("DmCpu"), _layout("DmCuda")
NARROW, SORT, WEIGH = _layout("DmNarrow"), _layout("DmSort"), _layout("DmWeigh")
ORDER, PLAN = _layout("DmOrder"), _layout("DmPlan")
