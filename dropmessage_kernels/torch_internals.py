"""Every private name of torch that the package uses, behind names that say what they are for."""

import contextlib
import functools
import inspect
import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._ops import OpOverload as OpOverload
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.nn import Parameter
from torch.nn.modules import module as modules
from torch.overrides import _get_current_function_mode as top_mode  # noqa: F401
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves as tree_leaves

OLDEST = "2.11"

if torch.__version__ < f"{OLDEST}.dev0":  # a TorchVersion, which compares as a version does
    raise ImportError(f"dropmessage-kernels needs torch {OLDEST} or newer, got {torch.__version__}")

try:
    _C = torch._C
    EXTENSION_FILE = _C.__file__
    FUNCTIONS, TENSOR_METHODS = type(_C._VariableFunctions), _C.TensorBase
    any_requires_grad = _C._any_requires_grad
    is_profiled = torch.autograd._profiler_enabled
    profiled_as = _C._profiler._RecordFunctionFast
    never_compiled = torch._disable_dynamo
    without_modes = _C.DisableTorchFunction
    without_dispatch = _C._DisableTorchDispatch
    without_dispatch_modes = _disable_current_modes
    next_node_number = _C._autograd._get_sequence_nr
    without_transforms = _C._DisableFuncTorch
    pop_mode = _C._pop_torch_function_stack
    push_mode = _C._push_on_torch_function_stack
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


def is_saving_hooked() -> bool:
    """As in a checkpoint, whose second run has to save the same tensors as its first."""
    return _saving_hooks(True) is not None


def is_watched() -> bool:
    """Whether someone else may keep a reference to an op's result, if only a weak one."""
    return is_profiled() or is_saving_hooked() or _dispatch_modes() > 0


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


def storage_of(tensor: Tensor) -> torch.UntypedStorage | None:
    """One object for all tensors that share their memory, also under `torch.func`."""
    with without_modes():
        while _C._functorch.is_functorch_wrapped_tensor(tensor):
            tensor = _C._functorch.get_unwrapped(tensor)
        return tensor.untyped_storage() if _C._has_storage(tensor) else None


def memory_of(tensor: Tensor) -> int | None:
    """The same for all tensors that share a storage."""
    storage = storage_of(tensor)
    return None if storage is None else storage._cdata


def number_of(node: torch.autograd.graph.Node) -> int:
    """A thread numbers the nodes of autograd as it makes them."""
    return node._sequence_nr()


def count_writes(*tensors: Tensor) -> int:
    """To these tensors and to views of them, as far as autograd has seen."""
    with without_modes():
        return sum([0 if tensor.is_inference() else tensor._version for tensor in tensors])


def registered_name(function: object) -> str | None:
    """The name by which the dispatcher knows one of `torch.ops`, as "library::op"."""
    if isinstance(function, torch._ops.OpOverload):
        function = function.overloadpacket
    is_op = isinstance(function, torch._ops.OpOverloadPacket)
    return function._qualified_op_name if is_op else None  # type: ignore[attr-defined]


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


class Frames(NamedTuple):
    site: int  # the same whenever a thread is at the same instruction in each of its frames
    line: str  # the innermost one outside some folders, as "file:number"


def _frames(frames: list[Any], instructions: list[int], folders: tuple[str, ...]) -> Frames:
    files = [frame.f_code.co_filename for frame in frames]
    place = next((i for i, file in enumerate(files) if not file.startswith(folders)), -1)
    number = frames[place].f_lineno if inspect.isframe(frames[place]) else frames[place].lineno
    return Frames(hash((*files, *instructions)), f"{files[place]}:{number}")


def running_frames(folders: tuple[str, ...]) -> Frames:
    frames = [sys._getframe(1)]
    while (outer := frames[-1].f_back) is not None:
        frames.append(outer)
    return _frames(frames, [frame.f_lasti for frame in frames], folders)


class TracedTensor(NamedTuple):
    """What Dynamo hides from the code that it traces, or turns into symbols."""

    identity: int
    memory: int | None
    layout: str
    writes: int
    is_input: bool = False  # of the graph
    is_in_this_graph: bool = True  # and not outside the autograd.Function or checkpoint at hand


def describe_fake(tensor: Tensor) -> TracedTensor:
    with without_modes():
        strided = tensor.layout == torch.strided
        layout = f"{tensor.storage_offset()} {tensor.stride()}" if strided else ""
    return TracedTensor(id(tensor), memory_of(tensor), layout, count_writes(tensor))


dynamo_answer: list[Any] = [None]  # carries a fact from `comptime`, which returns nothing


def read_dynamos_answer() -> tuple[Any, ...]:
    return tuple(dynamo_answer[0])


read_dynamos_answer._dynamo_marked_constant = True  # type: ignore[attr-defined]  # without importing it


def _answer_tensor(context: Any) -> None:
    node = context.get_local("tensor").as_proxy().node
    dynamo_answer[0] = describe_fake(node.meta["example_value"])._replace(
        is_input=node.op in ("placeholder", "get_attr"),
        is_in_this_graph=node.graph is context.graph(),
    )


def _answer_frames(context: Any) -> None:
    frames = [context._i_will_not_complain_if_bc_breaks_InstructionTranslator()]
    while (outer := getattr(frames[-1], "parent", None)) is not None:
        frames.append(outer)
    folders = context.get_local("folders").as_python_constant()
    dynamo_answer[0] = _frames(frames, [frame.instruction_pointer for frame in frames], folders)


def _hint(condition: object) -> bool | None:
    hint = condition.node.hint if isinstance(condition, torch.SymBool) else condition
    return None if hint is None else bool(hint)


def _answer_hint(context: Any) -> None:
    value = context.get_local("condition")
    is_known = value.is_python_constant()
    dynamo_answer[0] = (_hint(value.as_python_constant() if is_known else value.as_fake()),)


def in_the_example(condition: bool) -> bool | None:
    """None if that depends on the data. The tracer adds no guard for it."""
    if not is_dynamo_compiling():
        return _hint(condition)
    from torch._dynamo.comptime import comptime

    comptime(_answer_hint)
    return read_dynamos_answer()[0]


def ask_dynamo_about(tensor: Tensor) -> None:
    """Puts a TracedTensor into `dynamo_answer`."""
    from torch._dynamo.comptime import comptime  # importing Dynamo takes a second

    comptime(_answer_tensor)


def ask_dynamo_where(folders: tuple[str, ...]) -> None:
    """Puts the Frames that it is tracing into `dynamo_answer`."""
    from torch._dynamo.comptime import comptime

    comptime(_answer_frames)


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

    class Mode(FakeTensorMode):
        # Or, without a GPU, torch 2.11 gives the whole process a device guard that dies with this
        # thread.
        avoid_device_init = False

    with Mode(), torch.autograd.set_multithreading_enabled(False):
        yield
