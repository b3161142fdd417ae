"""From a model's outputs to probabilities and predictions. Both are fitted on validation."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import scipy.optimize
import scipy.special
import torch
from sklearn import metrics
from torch import Tensor

from ..data.types import typed
from .metrics import mean_over_columns

_MOST_ELEMENTS = 2**21  # of the outputs that a calibration looks at


@dataclass(frozen=True)
class Decision:
    """The probabilities are `softmax(scale * logits + offsets)`.

    Of two classes, `positive` is predicted from `threshold` on. Of more, the largest logit wins.
    """

    scale: float = 1.0
    offsets: list[float] = field(default_factory=lambda: [0.0])
    positive: int = 1
    threshold: float | None = None

    def probabilities(self, logits: Tensor) -> Tensor:
        return (self.scale * logits.double() + torch.tensor(self.offsets)).softmax(dim=1).float()

    def predictions(self, logits: Tensor) -> Tensor:
        if self.threshold is None:
            return logits.argmax(dim=1)
        is_positive = self.probabilities(logits)[:, self.positive] >= self.threshold
        return torch.where(is_positive, self.positive, 1 - self.positive)

    def columns(self, logits: Tensor, classes: list[str], label_type: str) -> dict[str, Any]:
        names, probability = [f"p({name})" for name in classes], self.probabilities(logits)
        predicted = typed(pa.array(classes).take(self.predictions(logits).numpy()), label_type)
        return {"prediction": predicted, **dict(zip(names, probability.t().numpy(), strict=True))}

    def score(self, metric: str, logits: Tensor, y: Tensor) -> float:
        """With two classes the score is `positive`'s; with more, the mean of all classes'."""
        is_binary = logits.shape[1] == 2
        if metric == "accuracy":
            return float((self.predictions(logits) == y).double().mean())
        if metric in ("f1", "precision", "recall"):
            how = {"pos_label": self.positive} if is_binary else {"average": "macro"}
            score = getattr(metrics, f"{metric}_score")
            return float(score(y, self.predictions(logits), zero_division=0, **how))
        if is_binary:  # probabilities would tie where they round to 1
            truth, margin = y[:, None] == self.positive, _margin(logits, self.positive)
            return mean_over_columns(metric, truth.float(), margin[:, None])
        truth = y[:, None] == torch.arange(logits.shape[1])
        return mean_over_columns(metric, truth.float(), logits.softmax(dim=1))


def _margin(logits: Tensor, positive: int) -> Tensor:
    return logits[:, positive] - logits[:, 1 - positive]


def _best_cut(margin: np.ndarray, truth: np.ndarray, metric: str) -> float:
    """Halfway between two margins, where accuracy is best if that is the metric, and else F1."""
    values, place = np.unique(-margin, return_inverse=True)
    called, found = (np.r_[0, np.bincount(place, weights).cumsum()] for weights in (None, truth))
    gain = 2 * found - called if metric == "accuracy" else found / (called + max(found[-1], 1))
    bounds, best = -np.r_[values[0] - 2, values, values[-1] + 2], gain.argmax()
    return float(bounds[best : best + 2].mean())


def _calibration(logits: Tensor, y: Tensor, prior: np.ndarray) -> tuple[float, np.ndarray]:
    """A temperature, and for two classes an offset, by Platt's method.

    Its targets are smoothed, so that a few rows that happen to be separable give no certainty.
    """
    step, classes = logits.numel() // _MOST_ELEMENTS + 1, logits.shape[1]
    x, labels = logits[::step].numpy() + prior, y[::step].numpy()
    x, doubt = x - x.mean(axis=1, keepdims=True), 1 / (np.bincount(labels)[labels, None] + 2)
    target = np.where(labels[:, None] == np.arange(classes), 1 - doubt, doubt / (classes - 1))
    shift, unit = np.eye(classes)[1] * (classes == 2), x.std() or 1.0

    def loss(both: np.ndarray) -> tuple[float, np.ndarray]:
        log_p = scipy.special.log_softmax(both[0] / unit * x + both[1] * shift, axis=1)
        slope = (np.exp(log_p) - target) / len(x)
        gradient = [(slope * x).sum() / unit, (slope * shift).sum()]
        return -(target * log_p).sum() / len(x), np.array(gradient)

    bounds = [(0.01, None), (None, None)]  # a positive scale keeps the ranking
    scale, offset = scipy.optimize.minimize(loss, [1.0, 0.0], jac=True, bounds=bounds).x
    return float(scale / unit), scale / unit * prior + offset * shift


def decide(
    logits: Tensor, y: Tensor, metric: str, positive: int, prior: np.ndarray | None = None
) -> Decision:
    """On validation's outputs. Calibrates only with a `prior`, which undoes the loss's weights."""
    scale, offsets = (1.0, np.zeros(2)) if prior is None else _calibration(logits, y, prior)
    if logits.shape[1] != 2:
        return Decision() if prior is None else Decision(scale, offsets.tolist())
    cut = _best_cut(_margin(logits, positive).numpy(), (y == positive).numpy(), metric)
    threshold = scipy.special.expit(scale * cut + offsets[positive] - offsets[1 - positive])
    return Decision(scale, offsets.tolist(), positive, float(np.float32(threshold)))
