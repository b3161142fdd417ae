"""Every private name of torch that the package uses, behind names that say what they are for."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload as OpOverload
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.nn import Parameter
from torch.nn.modules import module as modules
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._pytree import tree_leaves as tree_leaves

OLDEST = "2.11"

if torch.__version__ < f"{OLDEST}.dev0":  # a TorchVersion, which compares as a version does
    raise ImportError(f"dropmessage-kernels needs torch {OLDEST} or newer, got {torch.__version__}")

try:
    _C = torch._C
    EXTENSION_FILE = _C.__file__
    any_requires_grad = _C._any_requires_grad
    is_profiled = torch.autograd._profiler_enabled
    profiled_as = _C._profiler._RecordFunctionFast
    never_compiled = torch._disable_dynamo
    without_modes = _C.DisableTorchFunction
    without_dispatch = _C._DisableTorchDispatch
    without_transforms = _C._DisableFuncTorch
    keeping_version = torch.autograd._unsafe_preserve_version_counter
    swap_contents = _C._swap_tensor_impl
    tensor_without_memory = Tensor._make_wrapper_subclass
    NO_TORCH_FUNCTION = _C._disabled_torch_function_impl
    _frame_callback = _C._dynamo.eval_frame.get_eval_frame_callback
    _dispatch_modes = _C._len_torch_dispatch_stack
    _functorch_is_active = _C._are_functorch_transforms_active
    _jit_is_tracing = _C._is_tracing
    _keys_of = _C._dispatch_keys
    _saving_hooks = _C._autograd._top_saved_tensors_default_hooks
except AttributeError as error:
    raise ImportError(
        f"dropmessage-kernels does not support torch {torch.__version__}: {error}"
    ) from error

_PLAIN = frozenset((type(None), bool, int, float, str))  # quicker than isinstance
_SPECIAL_KEYS = ~functools.reduce(
    operator.or_,
    (
        _C.DispatchKeySet(getattr(_C.DispatchKey, key)).raw_repr()
        for device in ("CPU", "CUDA")
        for key in (device, f"Autograd{device}", f"Autocast{device}", "ADInplaceOrView")
    ),
)


def is_eager(*values: object) -> bool:
    """Whether kernels may read the tensors among `values` without the dispatcher's knowledge."""
    if (
        is_dynamo_compiling()
        or _frame_callback()  # Dynamo has given up on this frame, but would try each one below it
        or _dispatch_modes()
        or _functorch_is_active()
        or _jit_is_tracing()
        or forward_ad._current_level >= 0
    ):
        return False
    for value in values:
        kind = type(value)
        if kind is Tensor or kind is Parameter:
            if _keys_of(value).raw_repr() & _SPECIAL_KEYS:  # type: ignore[arg-type]
                return False
        elif kind not in _PLAIN and isinstance(value, Tensor):
            return False
    return True


def is_under_dynamo() -> bool:
    """Whether Dynamo traces this frame, or would trace those below it."""
    return is_dynamo_compiling() or bool(_frame_callback())


def is_traced() -> bool:
    """Whether a tracer records this code, to run it later."""
    if is_dynamo_compiling() or torch.compiler.is_compiling():
        return True
    keys = _C._TorchDispatchModeKey
    return _dispatch_modes() > 0 and any(
        _C._get_dispatch_mode(key) is not None for key in (keys.PROXY, keys.FAKE)
    )


def is_transformed() -> bool:
    """Whether this runs under `torch.func` or forward-mode AD."""
    return _functorch_is_active() or forward_ad._current_level >= 0


def is_recorded() -> bool:
    """Whether a tracer or a transform would take a Python number for a constant."""
    return is_traced() or is_transformed() or _jit_is_tracing()


def exporter() -> str | None:
    """The exporter that is tracing this code, if it is one that cannot take our ops."""
    if is_dynamo_compiling() or _dispatch_modes():
        onnx = torch.compiler.is_exporting() and torch.onnx.is_in_onnx_export()
        return "ONNX export" if onnx else None
    return "torch.jit.trace or ONNX export" if _jit_is_tracing() else None


def autograd_context() -> tuple[Any, ...]:
    """Differs inside an autograd.Function's forward, a checkpoint, and a transform."""
    inference = torch.is_inference_mode_enabled()
    return _C._is_fwd_grad_enabled(), _saving_hooks(True), inference, _functorch_is_active()


@contextlib.contextmanager
def autograd_in_a_kernel() -> Iterator[None]:
    """A registered op's kernel runs below autograd, and this lets it use that again."""
    keys = _C.DispatchKey
    with (
        torch.inference_mode(False),
        _C._SetExcludeDispatchKeyGuard(keys.AutogradFunctionality, False),
        _C._SetExcludeDispatchKeyGuard(keys.ADInplaceOrView, False),
    ):
        yield


def current_stream(device: torch.device) -> int:
    """The raw handle. It spares building a `torch.cuda.Stream` for each launch."""
    return _C._cuda_getCurrentRawStream(device.index)


def memory_of(tensor: Tensor) -> int | None:
    """The same for all tensors that share a storage."""
    with without_modes():
        return tensor.untyped_storage()._cdata if _C._has_storage(tensor) else None


def count_writes(*tensors: Tensor) -> int:
    """To these tensors and to views of them, as far as autograd has seen."""
    with without_modes():
        return sum([0 if tensor.is_inference() else tensor._version for tensor in tensors])


def is_registered_op(function: Any) -> bool:
    """Whether it is one of `torch.ops`."""
    return isinstance(function, (torch._ops.OpOverloadPacket, torch._ops.OpOverload))


def declares_writes(op: Any) -> bool:
    """Whether a registered op may write to an argument."""
    if isinstance(op, torch._ops.OpOverloadPacket):
        return any(declares_writes(getattr(op, name)) for name in op.overloads())
    return op._schema.is_mutable


def saved_by(node: Any) -> list[Tensor]:
    """What a node of autograd keeps for backward. It unpacks nothing that a hook has packed."""
    found = [getattr(node, name) for name in dir(node) if name.startswith("_raw_saved_")]
    saved = [value.data for value in tree_leaves(found) if value is not None]
    return [value for value in saved if isinstance(value, Tensor)]


def buffers_of(module: torch.nn.Module) -> dict[str, Any]:
    """Also those that are None."""
    return module._buffers


traced_writes: list[int | None] = [None]  # carries a fact from `comptime`, which returns nothing


def _read_writes(context: Any) -> None:
    first, *_ = proxies = context.get_local("tensors").as_proxy()
    is_here = first.node.graph is context.graph() and first.node.op != "placeholder"
    writes = sum(proxy.node.meta["example_value"]._version for proxy in proxies)
    traced_writes[0] = writes if is_here else None


def count_traced_writes(tensors: list[Tensor]) -> None:
    """`count_writes` under Dynamo, which makes `_version` a symbol, into `traced_writes`.

    None if the first tensor is from before a graph break, or from outside the autograd.Function or
    the checkpoint that is being traced.
    """
    from torch._dynamo.comptime import comptime  # importing Dynamo takes a second

    comptime(_read_writes)


def coo_indices(matrix: Tensor) -> Tensor:
    """Coalesced or not."""
    return matrix._indices()


def sparse_values(matrix: Tensor) -> Tensor:
    """Differentiable, except those of a COO matrix that is not coalesced."""
    uncoalesced = matrix.layout == torch.sparse_coo and not matrix.is_coalesced()
    return matrix._values() if uncoalesced else matrix.values()


def is_hooked(module: torch.nn.Module) -> bool:
    """Whether calling the module may do anything but run its class's `forward`."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or modules._global_forward_hooks
        or modules._global_forward_pre_hooks
        or modules._global_backward_hooks
        or modules._global_backward_pre_hooks
        or "forward" in module.__dict__
    )


def remove_hooks(module: torch.nn.Module, *functions: Callable[..., Any]) -> None:
    """Those forward hooks and pre-hooks, whose handles a copied or unpickled module has lost."""
    for hooks in (module._forward_pre_hooks, module._forward_hooks):
        for key in [key for key, hook in hooks.items() if hook in functions]:
            del hooks[key]
            module._forward_pre_hooks_with_kwargs.pop(key, None)
            module._forward_hooks_always_called.pop(key, None)


def for_each_sample(function: Callable[..., Any], tensors: Any) -> Any:
    """`function(*tensors)`, in a loop over the batch that `is_grads_batched` may have hidden in
    them. torch has such a loop only for ops that take no list of tensors."""
    batched = [t for t in tensors if t is not None and _C._functorch.is_legacy_batchedtensor(t)]
    if not batched:
        return function(*tensors)
    # At a level that a tensor lacks, it is expanded to the size that is given.
    sizes = ((level, len(torch._remove_batch_dim(batched[0], level, 0, 0))) for level in range(64))
    level, size = next((level, size) for level, size in sizes if size)
    whole = [t if t is None else torch._remove_batch_dim(t, level, size, 0) for t in tensors]
    found = [
        for_each_sample(function, [t if t is None else t[sample] for t in whole])
        for sample in range(size)
    ]
    return [
        None if parts[0] is None else torch._add_batch_dim(torch.stack(parts), 0, level)
        for parts in zip(*found, strict=True)
    ]


def is_asked_for(node: Any) -> bool:
    """Whether the backward pass that is running needs the gradient that goes to a node."""
    try:
        return _C._will_engine_execute_node(node)
    except RuntimeError:  # which is its answer for a leaf among the inputs of `autograd.grad`
        return True


def decomposition_of(op: Any) -> Callable[..., Any] | None:
    """torch's own, into simpler operations of ATen and of prims."""
    from torch._decomp import decomposition_table

    return decomposition_table.get(op)


@contextlib.contextmanager
def on_fake_tensors() -> Iterator[None]:
    """New tensors have no memory, and autograd stays in this thread whatever their device."""
    from torch._subclasses.fake_tensor import FakeTensorMode

    with FakeTensorMode(), torch.autograd.set_multithreading_enabled(False):
        yield
