"""Public graphs given as a user's CSV files: the default model, against GCN and boosted trees.

python -m bench.own_tables --data-dir data

Tolokers keeps its first split. On the others each seed draws one, as it does for any table.
"""

import argparse
import contextlib
import io
import tempfile
import time
from pathlib import Path
from typing import Any

import pandas as pd
from tabulate import tabulate

from dropmessage_kernels.train import train
from dropmessage_kernels.train.data.datasets import load_dataset
from dropmessage_kernels.train.options import count
from dropmessage_kernels.train.tasks.task import part_names

_PLAIN = {"batch_norm": True, "baseline": False}
CONTENDERS: dict[str, dict[str, Any]] = {
    "default": {},
    "--drop none": {"drop": "none", "baseline": False},
    "--model sage --batch-norm": {"model": "sage", **_PLAIN},
    "--model gcn --batch-norm --class-weights": {"model": "gcn", "class_weights": True, **_PLAIN},
}


def write_tables(name: str, data_dir: Path, folder: Path) -> dict[str, Any]:
    data: Any = load_dataset(name, data_dir)
    nodes = pd.DataFrame((data.x if data.raw_x is None else data.raw_x).numpy()).add_prefix("x")
    more = {"split": part_names(data.splits[0], data.nodes)} if name == "tolokers" else {}
    nodes.assign(id=range(data.nodes), y=data.y, **more).to_csv(folder / "nodes.csv", index=False)
    edges = pd.DataFrame(data.edge_index.t().numpy(), columns=["source", "target"])
    edges.query("source <= target").to_csv(folder / "edges.csv", index=False)
    return {"nodes": folder / "nodes.csv", "edges": folder / "edges.csv", "label": "y"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--datasets", nargs="+", default=["tolokers", "cora", "pubmed"])
    parser.add_argument("--data-dir", type=Path, default=Path("data"))
    parser.add_argument("--runs", type=count, default=3)
    options, table = parser.parse_args(), dict[str, dict[str, str]]()
    for name in options.datasets:
        column = table[name] = {}
        with tempfile.TemporaryDirectory() as scratch:
            tables = write_tables(name, options.data_dir, Path(scratch))
            for number, (contender, chosen) in enumerate(CONTENDERS.items()):
                start, out = time.perf_counter(), Path(scratch, str(number))
                with contextlib.redirect_stderr(io.StringIO()):
                    results, scores, _ = train(**tables, **chosen, runs=options.runs, out=out)
                seconds = (time.perf_counter() - start) / options.runs
                column[contender] = f"{results['test_mean']:.3f} ± {results['test_std']:.3f}"
                if contender == "default":
                    column |= {
                        f"trees, {kind}": f"{v:.3f}" for kind, v in results["baseline"].items()
                    }
                    column["default, seconds a run"] = f"{seconds:.0f}"
                if contender == "default" and "recall_mean" in results:
                    test = scores.query("split == 'test'")
                    column["mean p(1), true rate"] = (
                        f"{test['p(1)'].mean():.3f}, {test.label.mean():.3f}"
                    )
    print(tabulate(pd.DataFrame(table).fillna(""), "keys", "github"))


if __name__ == "__main__":
    main()
