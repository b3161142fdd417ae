"""Reproduces the experiments of the DropMessage paper: `python -m bench.paper --help`."""
