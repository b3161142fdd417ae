"""The ops, materialised in float64. It shares no code with the package, not even the mask's."""

import numpy as np
import torch


def splitmix(seed, n):
    """Of arrays of uint64, in which NumPy wraps around without a warning."""
    z = seed + (n + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> np.uint64(31))


def words(ids, columns, seed, step):
    """The mask's a and b [len(ids), 1], and r [len(columns)], in uint32."""
    seed, zero, step = np.array([[seed % 2**64], [0], [step]], dtype=np.uint64)
    key = splitmix(splitmix(seed, zero), step)
    low, high = splitmix(key, ids.long().numpy().view(np.uint64)).view("<u4").reshape(-1, 2).T
    columns = np.asarray(columns, dtype=np.int64)
    halves = splitmix(~key, (columns // 2).astype(np.uint64)).view("<u4").reshape(-1, 2)
    return low[:, None] | 1, high[:, None], halves[np.arange(len(columns)), columns % 2]


def draws(ids, columns, seed, step, per_column=True):
    a, b, r = words(ids, columns, seed, step)
    return torch.from_numpy(((a * r * per_column + b) // 2**16).astype(np.int64))


def factors(source, width, p, seed, step=0, mode="message", edge_id=None, source_id=None):
    """keep * scale, [E, width]."""
    if mode in ("message", "edge"):
        ids = torch.arange(len(source)) if edge_id is None else edge_id
    else:
        ids = source if source_id is None else source_id[source]
    drawn = draws(ids, range(width), seed, step, per_column=mode in ("message", "feature"))
    rate = p[source].double() if torch.is_tensor(p) else torch.full(source.shape, p, dtype=float)
    threshold = (rate * 65536 + 0.5).floor()[:, None]
    return torch.where(drawn >= threshold, 65536 / (65536 - threshold), 0)


def reduce_rows(messages, target, targets, reduce):
    """Reduces [E, ...] messages. Of equal extremes, the earliest gets the gradient."""
    index = target.view(-1, *[1] * (messages.dim() - 1)).expand_as(messages)
    zeros = messages.new_zeros(targets, *messages.shape[1:])
    if reduce in ("max", "min"):
        best = zeros.scatter_reduce(0, index, messages.detach(), "a" + reduce, include_self=False)
        edge = torch.arange(len(messages)).view(-1, *[1] * (messages.dim() - 1)).expand_as(index)
        candidate = torch.where(messages == best[target], edge, len(messages))
        first = torch.full_like(zeros, len(messages), dtype=int)
        first = first.scatter_reduce(0, index, candidate, "amin")
        return torch.cat([messages, messages.new_zeros(1, *messages.shape[1:])]).gather(0, first)
    total = zeros.scatter_add(0, index, messages)
    if reduce == "mean":
        return total / zeros.scatter_add(0, index, torch.ones_like(messages)).clamp(min=1)
    return total


def aggregate(x, edge_index, targets, factor, weight=None, reduce="sum"):
    source, target = edge_index.long()
    messages = x[source]
    if weight is not None:
        messages = messages * weight.view(*weight.shape, *[1] * (x.dim() - weight.dim()))
    factor = factor.view(messages.shape)
    return reduce_rows(torch.where(factor != 0, messages * factor, 0), target, targets, reduce)


def attention_weights(edge_index, score_src, score_dst, slope):
    source, target = edge_index.long()
    score = torch.nn.functional.leaky_relu(score_src[source] + score_dst[target], slope)
    share = (score - reduce_rows(score.detach(), target, len(score_dst), "max")[target]).exp()
    return share / reduce_rows(share, target, len(score_dst), "sum")[target]
