"""The time to read edges with text ids, against pyarrow's own read and dictionary encoding.

python -m bench.read_tables [--payments]
"""

import argparse
import contextlib
import functools
import io
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import torch
from pyarrow import csv
from tabulate import tabulate

from dropmessage_kernels.train.config import Config
from dropmessage_kernels.train.data.own_graph import load_own_graph
from dropmessage_kernels.train.generated import power_law_edges
from dropmessage_kernels.train.measure import peak_bytes, seconds
from dropmessage_kernels.train.options import count

EDGES_A_NODE = 10


def write_tables(folder: Path, edges: int, suffix: str, payments: bool) -> dict[str, Any]:
    """A generated graph whose ids are like "acct-3f0a9c41d2". Gives the options that name it."""
    rng, nodes = np.random.default_rng(0), edges // EDGES_A_NODE
    ids = pa.array([f"acct-{number:010x}" for number in rng.choice(2**40, nodes, replace=False)])
    source, target = (ids.take(end) for end in power_law_edges(nodes, edges).numpy())
    numbers = {f"x{place}": rng.normal(size=nodes).round(3) for place in range(2)}
    columns: dict[str, Any] = {}
    if payments:
        columns["amount"] = rng.lognormal(4, 1, edges).round(2)
        columns["time"] = (1_700_000_000 + rng.integers(30_000_000, size=edges)).astype("M8[s]")
        columns["way"] = pa.array(["card", "cash", "cheque", "wire"]).take(
            rng.integers(4, size=edges)
        )
    tables = {
        "nodes": pa.table({"id": ids, **numbers, "y": rng.integers(2, size=nodes)}),
        "edges": pa.table({"source": source, "target": target, **columns}),
    }
    for name, table in tables.items():
        if suffix == "csv":
            plain = csv.WriteOptions(quoting_style="none", quoting_header="none")
            csv.write_csv(table, folder / f"{name}.csv", plain)
        else:
            pq.write_table(table, folder / f"{name}.parquet")
    paths = {name: folder / f"{name}.{suffix}" for name in tables}
    return {"label": "y", "edge_features": list(columns), **paths}


def with_pyarrow(path: Path) -> None:
    """The edge file alone, with one dictionary for both ends."""
    table = csv.read_csv(path) if path.suffix == ".csv" else pq.read_table(path)
    pc.dictionary_encode(pa.chunked_array(table["source"].chunks + table["target"].chunks))


def with_ours(words: dict[str, Any]) -> None:
    """Both files, up to checked, encoded features and distinct, undirected edges."""
    with contextlib.redirect_stderr(io.StringIO()):
        load_own_graph(config := Config.of(**words)).fitted(None, config)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--edges", nargs="+", type=count, default=[1_000_000, 10_000_000])
    parser.add_argument("--formats", nargs="+", choices=("csv", "parquet"), default=["csv"])
    parser.add_argument("--rounds", type=count, default=3)
    parser.add_argument("--payments", action="store_true", help="summarise three columns too")
    options, rows, cpu = parser.parse_args(), [], torch.device("cpu")
    for suffix in options.formats:
        for edges in options.edges:
            with tempfile.TemporaryDirectory() as scratch:
                words = write_tables(Path(scratch), edges, suffix, options.payments)
                readers = (
                    functools.partial(with_ours, words),
                    functools.partial(with_pyarrow, Path(scratch, f"edges.{suffix}")),
                )
                times = [[seconds(read, cpu) for read in readers] for _ in range(options.rounds)]
                pa.default_memory_pool().release_unused()
                peak = peak_bytes(readers[0], cpu) / 1e9
            ours, theirs = np.median(times, axis=0)
            rows.append([suffix, f"{edges:,}", ours, theirs, ours / theirs, peak])
    header = ["format", "edges", "ours, s", "pyarrow, s", "ratio", "ours, further GB"]
    print(tabulate(rows, header, "github", ".2f"))


if __name__ == "__main__":
    main()
