"""One epoch of `dropmessage train --batch-size` on a large generated graph: speed and memory.

python -m bench.sampled_epoch --edges 100000000 --nodes 5000000 -- --fanout 10

Options after `--` go to the command. The peak is the whole process's, from reading the file to
writing the predictions.
"""

import argparse
import json
import multiprocessing
import resource
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch

from dropmessage_kernels import cli
from dropmessage_kernels.train.generated import communities
from dropmessage_kernels.train.measure import seconds
from dropmessage_kernels.train.options import count, fraction
from dropmessage_kernels.train.tasks.sampled import SampledTask


def write_graph(path: Path, options: argparse.Namespace) -> None:
    edge_index, x, y = communities(options.nodes, options.edges, options.width, classes=8)
    y[torch.rand(len(y), generator=torch.Generator().manual_seed(1)) >= options.labelled] = -1
    np.savez(path, edge_index=edge_index.int(), x=x, y=y)


def measure(path: Path, out: Path, words: list[str]) -> None:
    totals: Counter[str] = Counter()
    sample, score = SampledTask.sample, SampledTask.score

    def timed(name: str, method: Any) -> Any:
        def call(task: SampledTask, *arguments: Any) -> Any:
            results: list[Any] = []
            taken = seconds(lambda: results.append(method(task, *arguments)), task.adjacency.device)
            totals.update({name: 1, f"{name} seconds": taken})
            if method is sample:
                totals["edges"] += sum(block.graph.num_edges for block in results[0])
            totals["graph"] = len(task.adjacency.source)
            return results[0]

        return call

    start = time.perf_counter()
    with mock.patch.multiple(SampledTask, sample=timed("step", sample), score=timed("all", score)):
        if cli.main(["train", f"--dataset={path}", f"--out={out}", "--epochs=1", *words]):
            raise SystemExit(1)
    epoch = json.loads((out / "results.json").read_text())["runs"][0]["seconds_per_epoch"]
    inference = totals["all seconds"]  # the test score takes validation's outputs
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    print(f"epoch      {epoch:.1f} s, {totals['step']} steps, {totals['edges']:,} sampled edges")
    print(f"           {totals['edges'] / epoch / 1e6:.2f} million sampled edges a second")
    print(f"sampler    {totals['step seconds'] / epoch:.0%} of a step")
    print(f"inference  {inference:.1f} s for all nodes, on {totals['graph']:,} edges with loops")
    print(f"command    {time.perf_counter() - start:.0f} s, peak {peak:.2f} GB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--edges", type=count, default=100_000_000, help="before they are reversed")
    parser.add_argument("--nodes", type=count, default=5_000_000)
    parser.add_argument("--width", type=count, default=32)
    parser.add_argument("--labelled", type=fraction, default=0.02, help="the share of the nodes")
    parser.add_argument("--keep", type=Path, metavar="FILE.npz", help="write it once, and reuse it")
    parser.add_argument("words", nargs="*")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        path = options.keep or Path(scratch, "generated graph.npz")
        if not path.exists():  # in a process of its own, whose memory does not count
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                pool.apply(write_graph, (path, options))
        measure(path, Path(scratch, "run"), ["--batch-size=1024", *options.words])


if __name__ == "__main__":
    main()
