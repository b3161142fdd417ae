"""Which data sets and models each section has: in the paper, and on our page."""

import itertools
from argparse import Namespace
from pathlib import Path

import pandas as pd

PUBLISHED = pd.read_csv(Path(__file__).with_name("published.csv"), comment="#")
PUBLISHED = PUBLISHED.fillna({"variant": ""})
RUNS = 3

# Data sets, models and runs. Other sections have GCN on Cora.
_REPORTED = {
    "nodes": [
        ("cora citeseer pubmed", "gcn", 10),
        ("cora", "gat appnp", 5),
    ],
    "links": [("cora", "gcn", 10)],
    "deep": [("cora", "dagnn gcnii", RUNS)],
    "molecules": [("ogbg-molhiv", "gcn", RUNS)],
}


def cells(section: str, options: Namespace) -> dict[tuple[str, str], int]:
    """The number of runs for each data set and model that the options ask for."""
    runs: dict[tuple[str, str], int] = {}
    published = PUBLISHED[PUBLISHED["section"] == section]
    lines = _REPORTED.get(section, [("cora", "gcn", RUNS)])
    if options.all:
        pairs = published[["dataset", "model"]].drop_duplicates().itertuples(index=False)
        lines = [*lines, *((dataset, model, RUNS) for dataset, model in pairs)]
    for datasets, models, count in lines:
        for cell in itertools.product(
            options.datasets or datasets.split(), options.models or models.split()
        ):
            runs.setdefault(cell, options.runs or count)
    return runs
