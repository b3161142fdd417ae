"""Draws time and peak memory against the peers, from the results of `pytest bench --results`."""

import argparse
from pathlib import Path

from matplotlib.figure import Figure

from .report import Record, fastest, read

_LABELS = {
    "unfused": "{} + dropout",
    "compiled": "the same, compiled",
    "spmm": "best SpMM, no dropout",
    "fused": "drop_message",
}


def draw(record: Record, path: Path) -> None:
    names = [str(fastest(record, kind)) for kind in _LABELS]
    labels = [
        label.format(n.partition(": ")[2]) for label, n in zip(_LABELS.values(), names, strict=True)
    ]
    figure = Figure(figsize=(8, 2.3), layout="constrained")
    panels = (
        ("seconds", 1e3, "ms", "time"),
        ("bytes", 1e-6, "MB", "peak memory, with the results"),
    )
    for axes, (field, factor, unit, title) in zip(
        figure.subplots(1, 2, sharey=True), panels, strict=True
    ):
        values = [record[field][name] * factor for name in names]
        bars = axes.barh(labels, values, color=["0.7"] * 3 + ["C0"])
        axes.bar_label(bars, [f"{value:,.0f} {unit}" for value in values], padding=3)
        axes.set(title=title, xticks=[], xlim=(0, 1.3 * max(values)), ylim=(3.6, -0.6))
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.supxlabel(
        f"{record['graph']}, width {record['width']}, p = 0.3, forward + backward. "
        + record["machine"],
        fontsize=7.5,
    )
    figure.savefig(path, dpi=130)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.plot", description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("picture", type=Path)
    options = parser.parse_args(argv)
    records = [r for r in read(options.results) if r["benchmark"] == "unfused" and r["backward"]]
    if not records:
        parser.error(f"{options.results} has no result of bench_unfused with a backward pass")
    draw(max(records, key=lambda record: record["width"]), options.picture)


if __name__ == "__main__":
    main()
