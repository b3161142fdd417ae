"""Draws time and peak memory against stock PyG, from the results of `pytest bench --results`."""

import argparse
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from .report import Record, read

_CONTENDERS = {
    "fused": ("converted, with DropMessage", "C0"),
    "no dropout, compiled": ("stock PyG compiled, no dropout", "0.5"),
    "no dropout": ("stock PyG, no dropout", "0.78"),
}
_KINDS = {"steps": "{model} step on CSR\n{graph}", "tiles": "{model}\n{graph}"}


def draw(records: list[Record], path: Path) -> None:
    figure = Figure(figsize=(9, 1.2 + 0.5 * len(records)), layout="constrained")
    panels = (("seconds", 1e3, "forward + backward, ms"), ("bytes", 1e-6, "peak memory, MB"))
    rows = np.arange(len(records))
    for axes, (field, unit, title) in zip(figure.subplots(1, 2, sharey=True), panels, strict=True):
        for place, (name, (label, colour)) in enumerate(_CONTENDERS.items()):
            values = [record[field].get(name, np.nan) * unit for record in records]
            bars = axes.barh(rows + 0.28 * (place - 1), values, 0.28, color=colour, label=label)
            axes.bar_label(bars, fmt="{:,.0f}", padding=2, fontsize=7)
        axes.set(title=title, xticks=[], ylim=(len(rows) - 0.5, -0.5))
        axes.set_yticks(rows, [_KINDS[r["benchmark"]].format(**r) for r in records], fontsize=8)
        axes.margins(x=0.1)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    legend = axes.get_legend_handles_labels()
    figure.legend(*legend, loc="outside upper center", ncols=3, frameon=False, fontsize=9)
    figure.supxlabel("\n".join(dict.fromkeys(r["machine"] for r in records)), fontsize=7.5)
    figure.savefig(path, dpi=110)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.plot", description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("picture", type=Path)
    options = parser.parse_args(argv)
    found = [record for record in read(options.results) if "held_to" not in record]
    records = [record for kind in _KINDS for record in found if record["benchmark"] == kind]
    if not records:
        parser.error(f"{options.results} has no result of bench_steps or bench_tiles")
    draw(records, options.picture)


if __name__ == "__main__":
    main()
