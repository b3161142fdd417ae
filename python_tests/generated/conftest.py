import pytest

from dropmessage_kernels import generated
from dropmessage_kernels.generated import cpu


@pytest.fixture
def small_graphs_compile(monkeypatch):
    """And have several chunks."""
    monkeypatch.setattr(generated, "LEAST_EDGES", 1)
    monkeypatch.setattr(cpu, "CHUNKING", cpu.CHUNKING._replace(least_slots=1))
    generated._emitter.cache_clear()
    yield
    generated._emitter.cache_clear()
