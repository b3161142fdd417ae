"""The ops, materialised in float64. It shares no code with the package, not even the mask's."""

import numpy as np
import torch


def philox(counter, key):
    c = [np.asarray(word, dtype=np.uint64) for word in counter]
    low = np.uint64(0xFFFFFFFF)
    for r in range(10):
        k0 = np.uint64((key[0] + r * 0x9E3779B9) % 2**32)
        k1 = np.uint64((key[1] + r * 0xBB67AE85) % 2**32)
        a, b = c[0] * np.uint64(0xD2511F53), c[2] * np.uint64(0xCD9E8D57)
        c = [(b >> np.uint64(32)) ^ c[1] ^ k0, b & low, (a >> np.uint64(32)) ^ c[3] ^ k1, a & low]
    return c


def draws(ids, columns, seed, step):
    ids = ids.long().numpy().view(np.uint64)[:, None]
    column = np.asarray(columns, dtype=np.uint64)[None, :]
    seed %= 2**64
    counter = (ids % 2**32, ids // 2**32, column // 8, step)
    words = philox(counter, (seed % 2**32, seed // 2**32))
    word = np.choose((column % 8 // 2).astype(np.int64), words)
    return torch.from_numpy(np.where(column % 2, word // 2**16, word % 2**16).astype(np.int64))


def factors(source, width, p, seed, step=0, mode="message", edge_id=None, source_id=None):
    """keep * scale, [E, width]."""
    if mode in ("message", "edge"):
        ids = torch.arange(len(source)) if edge_id is None else edge_id
    else:
        ids = source if source_id is None else source_id[source]
    columns = range(width) if mode in ("message", "feature") else [0] * width
    rate = p[source].double() if torch.is_tensor(p) else torch.full(source.shape, p, dtype=float)
    threshold = (rate * 65536 + 0.5).floor()[:, None]
    return torch.where(draws(ids, columns, seed, step) >= threshold, 65536 / (65536 - threshold), 0)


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
