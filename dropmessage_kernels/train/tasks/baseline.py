"""Boosted trees on a run's split, which tell whether the graph and the model are worth having."""

from typing import Any

import numpy as np
import scipy.sparse
import torch
from sklearn.ensemble import HistGradientBoostingClassifier
from torch import Tensor

from ..data.inputs import Coded, SparseRows
from ..data.record import NodeData, Split
from ..report import note
from .decision import decide
from .node import Classification

MOST_ROWS, MOST_CELLS = 100_000, 2**24  # of each part, before the means are added
MOST_WORK = 2**14
"""Columns x classes. Each round grows a tree for each class, over all columns."""
_MOST_CATEGORIES = 254


def _sample(rows: Tensor, y: Tensor, most: int, by_class: bool) -> tuple[np.ndarray, np.ndarray]:
    """Also how many rows each stands for. By class, rare ones keep all their rows."""
    group = y[rows].numpy() * by_class
    counts = np.bincount(group)
    chance = np.ones(len(rows))
    if len(rows) > most:
        chance = np.minimum(most / np.count_nonzero(counts) / counts[group], 1)
    taken = np.random.default_rng(0).random(len(rows)) < chance
    return rows.numpy()[taken], 1 / chance[taken]


def _columns(data: NodeData, rows: np.ndarray) -> np.ndarray:
    """The rows' own inputs, then their neighbours' means, and their degrees."""
    x: Any = data.x.rows if isinstance(data.x, Coded) else data.x
    x, codes = x.matrix if isinstance(x, SparseRows) else x.numpy(), len(data.vectors)
    place = np.full(data.nodes, -1, np.int32)
    place[rows] = range(len(rows))
    source, target = data.edge_index.numpy()
    edges = np.flatnonzero((place >= 0)[target])
    weight = np.ones(len(edges), "f4") if data.edge_weight is None else data.edge_weight[edges]
    ends = place[target[edges]], source[edges]
    sums = scipy.sparse.csr_array((np.asarray(weight), ends), (len(rows), data.nodes))
    own, total = (p.toarray() if scipy.sparse.issparse(p) else p for p in (x[rows], sums @ x))
    degree = sums.sum(axis=1)[:, None]
    own[:, :codes] = own[:, :codes].clip(max=_MOST_CATEGORIES)  # the most frequent come first
    return np.hstack([own, total[:, codes:] / np.where(degree > 0, degree, 1), degree])


def boosted_trees(task: Classification, seed: int) -> dict[str, Any] | None:
    """Their scores with and without the neighbours. Like the model, they stop on validation."""
    data, metric, codes = task.data, task.config.metric, len(task.data.vectors)
    width = (data.x.rows if isinstance(data.x, Coded) else data.x).shape[1]
    if width * (task.outputs if task.outputs > 2 else 1) > MOST_WORK and not task.config.baseline:
        note(
            f"boosted trees on {width:,} columns and {task.outputs} classes would take long; "
            "pass --baseline to compare with them"
        )
        return None
    x, y, weight, most = {}, {}, {}, min(MOST_ROWS, MOST_CELLS // width)
    for part, index in zip(Split._fields, task.split, strict=True):
        rows, weight[part] = _sample(index, data.y, most, by_class=part == "train")
        x[part], y[part] = _columns(task.seen[part], rows), data.y[rows]
    known = np.isin(y["val"], y["train"])
    scores: dict[str, Any] = {"training_rows": len(y["train"])}
    for name, stop in (("columns", width), ("with_neighbours", None)):
        own = {part: columns[:, :stop] for part, columns in x.items()}
        trees = HistGradientBoostingClassifier(
            max_iter=300,
            early_stopping=True,
            categorical_features=list(range(codes)) or None,
            random_state=seed,
        )
        stops_on = {"X_val": own["val"][known], "y_val": y["val"].numpy()[known]}
        trees.fit(
            own["train"],
            y["train"].numpy(),
            sample_weight=weight["train"] if weight["train"].max() > 1 else None,
            **stops_on,
        )
        logits = {}
        for part in ("val", "test"):
            probability = np.zeros((len(y[part]), task.outputs))
            probability[:, trees.classes_] = trees.predict_proba(own[part])
            logits[part] = torch.from_numpy(probability).clamp(min=1e-30).log()
        decision = decide(logits["val"], y["val"], metric, task.positive)
        scores[name] = {part: decision.score(metric, logits[part], y[part]) for part in logits}
    return scores
