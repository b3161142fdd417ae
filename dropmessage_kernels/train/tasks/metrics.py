"""Scores of predicted probabilities, from scikit-learn."""

import numpy as np
from sklearn import metrics
from torch import Tensor


def finite(outputs: Tensor) -> Tensor:
    if not outputs.isfinite().all():
        raise ValueError("the model's output is not finite; lower --lr or the drop rate")
    return outputs.double()


def mean_over_columns(metric: str, truth: Tensor, probability: Tensor) -> float:
    """Of binary columns with NaN for no label. Columns with one class only are left out."""
    score = getattr(metrics, f"{metric}_score")
    probability = probability > 0.5 if metric in ("accuracy", "f1") else probability
    scores = [
        score(y[known].numpy() == 1, p[known].numpy())
        for y, p, known in zip(truth.t(), probability.t(), ~truth.t().isnan(), strict=True)
        if 0 < y[known].sum() < known.sum()
    ]
    if not scores:
        raise ValueError(f"{metric} needs both classes in the validation set and in the test set")
    return float(np.mean(scores))
