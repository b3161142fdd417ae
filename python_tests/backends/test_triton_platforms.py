"""Triton's compiler on machines unlike this one, in a process that is not interpreting."""

import ast
import json
import os
import subprocess
import sys

import pytest
import torch

import dropmessage_kernels as dm
from dropmessage_kernels import backends

from ..conftest import Target, usable
from ..stand_ins import tool

triton = pytest.importorskip("triton")

# Only torch's GPU and Triton's driver are stood in for. The JIT and the compilers are real.
MACHINES = """
import contextlib, json, os, sys
from unittest import mock
import torch, triton
from triton.backends.compiler import GPUTarget
import dropmessage_kernels as dm
from dropmessage_kernels import backends

gpu, seen = torch.device("cuda", 0), {}
torch.cuda.is_available, torch.cuda.device = lambda: True, contextlib.nullcontext
triton.backends.backends["nvidia"].driver.is_active = staticmethod(lambda: True)
triton.backends.backends["amd"].driver.is_active = staticmethod(lambda: False)
seen["no compiler"] = backends.why_not("triton", gpu)
os.environ["CC"] = sys.argv[1]
seen["failing compiler"] = backends.why_not("triton", gpu)

driver = mock.MagicMock()
driver.get_current_target.return_value = GPUTarget("hip", "gfx90a", 64)
driver.utils.get_device_properties.return_value = {"max_shared_mem": 65536}
driver.utils.load_binary.return_value = (1, 1, 64, 0, 1024)
triton.runtime.driver.set_active(driver)
torch.version.hip = "7.0"
seen["auto"], seen["cuda"] = backends.resolve("auto", gpu), backends.why_not("cuda", gpu)
backends.LOADERS["rocm"] = lambda _: backends.select("auto", gpu)
edge_index = torch.arange(100).expand(2, -1)
dm.drop_message(torch.ones(100, 8), edge_index, backend="rocm")
seen["kernels"] = [
    [call.args[1].name, call.args[1].arch, call.args[1].num_warps]
    for call in driver.launcher_cls.call_args_list
]
seen["fused"] = [call.args[1].enable_fp_fusion for call in driver.launcher_cls.call_args_list]
seen["programs"] = [call.args[0] for call in driver.launcher_cls().call_args_list]
print(json.dumps(seen))
"""


@pytest.mark.slow
def test_without_a_c_compiler_and_on_rocm(pytestconfig, tmp_path):
    environment = {name: value for name, value in os.environ.items() if name != "CC"}
    environment |= {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path / "cache")}
    environment |= {"PATH": str(tmp_path), "TRITON_LIBCUDA_PATH": str(tmp_path)}
    environment |= {"TRITON_DEFAULT_FP_FUSION": "0"}
    command = [sys.executable, "-c", MACHINES, tool(tmp_path / "broken-cc", "exit 1")]
    seen = json.loads(subprocess.check_output(command, env=environment, cwd=pytestconfig.rootpath))
    assert "Failed to find C compiler" in seen["no compiler"]
    assert "broken-cc" in seen["failing compiler"]
    assert seen["auto"] == "triton"
    assert "ROCm" in seen["cuda"]
    assert seen["kernels"] == [["probe_kernel", "gfx90a", 4], ["gather_reduce_kernel", "gfx90a", 1]]
    assert seen["programs"] == [1, 2]  # 100 rows of one strip, in wavefronts of 64
    assert seen["fused"] == [True, True]


@pytest.mark.usefixtures("tiny_tiles")
def test_no_launch_leaves_fusing_to_tritons_default(monkeypatch):
    """Triton 3.9 warns of such a launch, since the default will change."""
    usable(Target("triton", "cpu"))
    chosen, launcher = {}, triton.KernelInterface.__getitem__

    def recording(kernel, grid):
        def launch(*arguments, **options):
            chosen.setdefault(options.get("enable_fp_fusion"), set()).add(kernel.fn.__name__)
            return launcher(kernel, grid)(*arguments, **options)

        return launch

    monkeypatch.setattr(triton.KernelInterface, "__getitem__", recording)
    star = torch.stack([torch.arange(20), torch.zeros(20, dtype=torch.int64)])
    x, weight = torch.ones(20, 4), torch.ones(20, requires_grad=True)
    dm.drop_message(x, star, weight, backend="triton").sum().backward()
    dm.map_messages(lambda j, i: (j * i).sin(), star, source=x, target=x, backend="triton")
    assert None not in chosen
    assert chosen[True] >= {"gather_reduce_kernel", "merge_hubs_kernel", "edge_dot_kernel"}
    assert "merge_pieces_kernel" in chosen[False]


def test_a_triton_that_does_not_import_is_unavailable(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton.language", None)
    for name in [name for name in sys.modules if name.startswith(f"{backends.__name__}.triton")]:
        monkeypatch.delitem(sys.modules, name)
    assert "does not load" in backends.why_not("triton", torch.device("cpu"))


def test_no_constexpr_stands_on_the_left_of_a_tensor(pytestconfig):
    """Triton 3.8's interpreter would make the result a constexpr. Their names are in capitals."""

    def is_constant(node):
        return all(n.id.isupper() for n in ast.walk(node) if isinstance(n, ast.Name))

    found, kernels = [], 0
    for path in pytestconfig.rootpath.glob("dropmessage_kernels/backends/triton/*.py"):
        for function in ast.parse(path.read_text()).body:
            if "@triton.jit" not in ast.unparse(function):
                continue
            kernels += 1
            for node in ast.walk(function):
                if not isinstance(node, (ast.BinOp, ast.Compare)):
                    continue
                is_literal = isinstance(node.left, ast.Constant)
                if is_constant(node.left) and not is_literal and not is_constant(node):
                    found.append(f"{path.name}:{node.lineno}: {ast.unparse(node)}")
    assert kernels > 20
    assert found == []
