"""When a compiler runs, where its results are kept, and what happens without one."""

import os
import subprocess
import warnings

import pytest
import torch
from torch.testing import assert_close

import dropmessage_kernels as dm
from dropmessage_kernels import generated
from dropmessage_kernels.generated import toolchain

NODES, WIDTH = 50, 16


def forget():
    """As in a new process."""
    for function in (generated._build, generated._warn_once, toolchain.library_of):
        function.cache_clear()


@pytest.fixture
def compiled(monkeypatch, tmp_path):
    """The sources that have been given to the compiler, with a cache that starts empty."""
    sources, real = [], subprocess.run

    def run(command, **options):
        sources.append(options["input"])
        return real(command, **options)

    monkeypatch.setattr(toolchain.subprocess, "run", run)
    monkeypatch.setenv(toolchain.CACHE_VARIABLE, str(tmp_path / "cache"))
    forget()
    yield sources
    forget()


def check(edges=generated.LEAST_EDGES, body=lambda j, i: j * i, **options):
    x, edge_index = torch.randn(NODES, WIDTH, dtype=float), torch.randint(NODES, (2, edges))
    options = {"source": x, "target": x, "seed": 1} | options
    with dm.set_tile_bytes(1 << 16):
        found = [
            dm.map_messages(body, edge_index, backend=b, **options) for b in ("auto", "reference")
        ]
    assert_close(*found)


def test_one_kernel_serves_every_graph_rate_seed_and_constant(compiled):
    check(4096)
    assert not compiled
    for edges, p, step, factor in ((4097, 0.3, 0, 1.25), (5000, 0.6, 7, 0.375)):
        check(edges, lambda j, i, f=factor: (j * i * f).tanh(), p=p, step=step, seed=edges)
    assert len(compiled) == 1
    assert "1.25" not in compiled[0]


def test_the_cache(compiled, tmp_path, monkeypatch):
    check()
    (library,) = (tmp_path / "cache").iterdir()
    assert library.parent.stat().st_mode & 0o077 == 0

    forget()
    with monkeypatch.context() as patch, warnings.catch_warnings():
        patch.setenv("CXX", "no-such-compiler")
        warnings.simplefilter("error")
        check()

    content = library.read_bytes()
    library.unlink()  # it is mapped, so it must not be written over
    library.write_bytes(content[: len(content) // 2])
    forget()
    check()
    assert len(compiled) == 2
    assert library.stat().st_size == len(content)

    library.parent.chmod(0o777)  # then anyone could have put it there
    forget()
    check()
    assert len(compiled) == 3


def test_a_cache_that_cannot_be_written(compiled, tmp_path, monkeypatch):
    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr(toolchain.Path, "write_bytes", refuse)  # root ignores a folder's mode
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        check()
    assert len(compiled) == 1
    assert not os.listdir(tmp_path / "cache")


@pytest.mark.parametrize(
    ("compiler", "reason"),
    [("no-such-compiler", "there is no C.. compiler"), ("false", "false failed")],
)
def test_without_a_compiler_tiles_run_with_one_warning(compiled, monkeypatch, compiler, reason):
    monkeypatch.setenv("CXX", compiler)
    with pytest.warns(RuntimeWarning, match=reason) as seen:
        [check(body=body) for body in (lambda j, i: j * i, lambda j, i: (j - i).tanh())]
    assert len(seen) == 1


def test_what_has_no_primitive_runs_in_tiles_and_says_so(compiled):
    with pytest.warns(RuntimeWarning, match="in torch's tiles.*because it calls .*prod"):
        check(body=lambda j, i: j * (j + i).prod(1, keepdim=True))
    assert not compiled
