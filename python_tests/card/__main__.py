"""Runs count.py. pytest imports that for its doctests, so it must not load the hooks itself."""

from . import hooks

hooks.load()

from .count import main  # noqa: E402

main()
