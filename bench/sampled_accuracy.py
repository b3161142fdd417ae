"""Test scores of neighbour-sampled and of whole-graph training, on the same splits.

python -m bench.sampled_accuracy --dataset tolokers --data-dir data
"""

import argparse
import statistics
from pathlib import Path
from typing import Any

from tabulate import tabulate

from dropmessage_kernels.train import loop
from dropmessage_kernels.train.datasets import load_dataset
from dropmessage_kernels.train.options import count, fanout
from dropmessage_kernels.train.settings import MODELS, SAMPLING, settings_for


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dataset", default="tolokers")
    parser.add_argument("--data-dir", type=Path, default=Path("data"))
    parser.add_argument("--model", choices=MODELS)
    parser.add_argument("--fanout", nargs="+", type=fanout, default=SAMPLING["fanout"])
    parser.add_argument("--runs", type=count, default=3)
    parser.add_argument("--device")
    options = parser.parse_args()

    data, rows = load_dataset(options.dataset, options.data_dir), []
    shared: dict[str, Any] = {"metric": data.metric, "model": options.model}
    for name, edges in (("sampled", options.fanout), ("whole graph", None)):
        settings = settings_for(data.family, **shared, device=options.device, fanout=edges)
        records = [loop.run(data, settings, seed).record for seed in range(options.runs)]
        scores = [record["test"] for record in records]
        each = " ".join(f"{score:.4f}" for score in scores)
        rows.append([name, settings.epochs, statistics.fmean(scores), each])
    print(tabulate(rows, ["training", "epochs", f"test {data.metric}", "runs"], "github", ".4f"))


if __name__ == "__main__":
    main()
