"""Runs the paper's experiments, skipping finished runs, and writes tables and figures."""

import argparse
from pathlib import Path

from dropmessage_kernels.train.config import DATASETS, PAPER_MODELS
from dropmessage_kernels.train.options import count

from .report import write_report
from .sections import SECTIONS, Sections
from .store import Store


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.paper", description=__doc__)
    add = parser.add_argument
    add("--sections", nargs="*", choices=SECTIONS, default=SECTIONS, help="none: only the report")
    add("--data-dir", type=Path, default=Path("data"))
    add("--out", type=Path, default=Path("runs/paper"), help="holds one JSON file for each section")
    add("--page", type=Path, help="the Markdown page whose tables to fill; default: one in --out")
    add("--all", action="store_true", help="every published cell whose data is public")
    add("--datasets", nargs="+", choices=DATASETS, help="default: each section's own")
    add("--models", nargs="+", choices=PAPER_MODELS, help="default: each section's own")
    add(
        "--runs",
        type=count,
        help="default: as docs/paper.md has, else 10 for nodes and 3 for others",
    )
    add("--epochs", type=count, help="default: each data set's own")
    add("--full-size", action="store_true", help="for molecules: 5 layers of 300, 100 epochs")
    add("--device", default="cpu")
    options = parser.parse_args(argv)
    options.out.mkdir(parents=True, exist_ok=True)
    for section in options.sections:
        getattr(Sections(options, Store(options.out / f"{section}.json")), section)()
    write_report(options.out, options.page or options.out / "report.md")


if __name__ == "__main__":
    main()
