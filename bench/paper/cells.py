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
        ("citeseer", "gat appnp", RUNS),
        ("pubmed", "appnp", RUNS),
    ],
    "links": [
        ("cora", "gcn", 10),
        ("citeseer", "gat", 7),
        ("cora citeseer", "gcn gat appnp", RUNS),
        ("pubmed", "gcn", RUNS),
    ],
    "rates": [("cora", "gcn gat appnp", RUNS)],
    "deep": [("cora", "dagnn gcnii", RUNS)],
    "molecules": [("ogbg-molhiv", "gcn", RUNS)],
}


def cells(section: str, options: Namespace) -> dict[tuple[str, str], int]:
    """The number of runs for each data set and model that the options ask for."""
    runs: dict[tuple[str, str], int] = {}
    for datasets, models, count in _REPORTED.get(section, [("cora", "gcn", RUNS)]):
        for cell in itertools.product(datasets.split(), models.split()):
            runs.setdefault(cell, count)
    pairs = list(runs)
    if options.all:
        published = PUBLISHED[PUBLISHED["section"] == section]
        pairs += zip(published["dataset"], published["model"], strict=True)
    return {
        cell: options.runs or runs.get(cell, 10 if section == "nodes" else RUNS)
        for dataset, model in pairs
        for cell in itertools.product(options.datasets or [dataset], options.models or [model])
    }
