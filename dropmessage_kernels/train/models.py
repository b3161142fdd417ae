"""The name under which the first releases pickled their networks."""

from .migrations import networks


def __getattr__(name: str) -> object:
    return getattr(networks, name)
