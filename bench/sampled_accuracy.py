"""Test scores of neighbour-sampled and of whole-graph training, on the same splits.

python -m bench.sampled_accuracy --dataset tolokers --data-dir data
"""

import argparse
import statistics
from pathlib import Path
from typing import Any

from tabulate import tabulate

from dropmessage_kernels.train.config import MODELS
from dropmessage_kernels.train.data.datasets import load_dataset
from dropmessage_kernels.train.defaults import settings_for
from dropmessage_kernels.train.options import count, fanout
from dropmessage_kernels.train.run import loop


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dataset", default="tolokers")
    parser.add_argument("--data-dir", type=Path, default=Path("data"))
    parser.add_argument("--model", choices=MODELS)
    parser.add_argument(
        "--fanout", nargs="+", type=fanout, default=settings_for("", batch_size=1024).fanout
    )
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
