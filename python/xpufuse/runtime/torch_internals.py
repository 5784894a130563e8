"""Every private name of torch that we use. Dynamo's are in capture/dynamo.py."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from operator import attrgetter
from types import CodeType, FunctionType
from typing import Any, cast

import torch
from torch import Tensor, _ops, nn
from torch._subclasses import fake_tensor
from torch.autograd import forward_ad, profiler
from torch.nn.attention import SDPBackend
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils import _pytree
from torch.utils._device import DeviceContext as DeviceContext

_C: Any = torch._C

# Dynamo can trace these.
are_func_transforms_active = torch._C._are_functorch_transforms_active
is_any_autocast_enabled = torch._C._is_any_autocast_enabled
jit_tracing_state = torch._C._get_tracing_state

add_to_each = torch._foreach_add_
dispatch_mode_count = torch._C._len_torch_dispatch_stack
disabled_torch_function = _C._disabled_torch_function_impl
has_storage = torch._C._has_storage
is_alias_of = _C._is_alias_of
is_view = Tensor._is_view
# Whether it is one of the zeros without memory that forward-mode differentiation makes.
is_zero_tensor = Tensor._is_zerotensor
multiply_each = torch._foreach_mul
is_function_mode_enabled = torch._C._is_torch_function_mode_enabled
no_autocast = torch._C._DisableAutocast
no_torch_function = torch._C.DisableTorchFunction
profiler_scope = torch._C._profiler._RecordFunctionFast
# Of an address, a device and a size. It does not own the memory.
storage_at = _C._construct_storage_from_data_pointer
# Of the backward pass that is running.
backward_number = torch._C._current_graph_task_id
running_node = torch._C._current_autograd_node
will_run = torch._C._will_engine_execute_node
retains_graph = torch._C._autograd._get_current_graph_task_keep_graph

HigherOrderOperator = _ops.HigherOrderOperator
OperatorBase = _ops.OperatorBase
OpOverload = _ops.OpOverload
OpOverloadPacket = _ops.OpOverloadPacket
FakeTensor, FakeTensorMode = fake_tensor.FakeTensor, fake_tensor.FakeTensorMode
TensorBase = torch._C.TensorBase
fake_mode = partial(torch._C._get_dispatch_mode, torch._C._TorchDispatchModeKey.FAKE)
function_modes: Callable[[], list[Any]] = torch.overrides._get_current_function_mode_stack
has_kernel = torch._C._dispatch_has_kernel
no_subclass_functions = torch._C.DisableTorchFunctionSubclass
storage_identity = _C._storage_address
tree_leaves, tree_map_only = _pytree.tree_leaves, _pytree.tree_map_only
wrapper_subclass = Tensor._make_wrapper_subclass

base_of: Callable[[Tensor], Tensor | None] = attrgetter("_base")
is_erased: Callable[[torch.fx.Node], bool] = attrgetter("_erased")
schema_of: Callable[[OpOverload], torch.FunctionSchema] = attrgetter("_schema")
# How many times its memory has been written in place.
version: Callable[[Tensor], int] = attrgetter("_version")

_CALL = nn.Module._call_impl.__code__
# The attribute to which a module's __call__ hands over, if it is set. Copies and pickles drop it.
CALL_SLOT = "_compiled_call_impl"
SLOT_CALLER = nn.Module._wrapped_call_impl.__code__
# A module's call with all its hooks, which runs what is in that slot in place of its forward.
call_slot_with_hooks = FunctionType(
    _CALL.replace(co_names=tuple(CALL_SLOT if x == "forward" else x for x in _CALL.co_names)),
    nn.Module._call_impl.__globals__,
)
# The ids of the code that calls a module's forward. With hooks, that is a function in _call_impl.
FORWARD_CALLERS = {
    id(each)
    for each in (_CALL, call_slot_with_hooks.__code__, *_CALL.co_consts)
    if isinstance(each, CodeType)
}
_MODULE_GETATTR = nn.Module.__getattr__
_top_saved_tensors_hooks = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", None)
_sdpa_order = getattr(_C, "_get_sdp_priority_order", list)

AUTOCAST_WIDENS_RMS_NORM = torch._C._dispatch_has_kernel_for_dispatch_key(
    "aten::rms_norm", "AutocastCUDA"
)

# What each call gives unless something follows or transforms PyTorch's calls.
UNWATCHED = (
    ((torch._C._len_torch_function_stack, ()), 0),
    ((dispatch_mode_count, ()), 0),
    ((getattr, (forward_ad, "_current_level")), -1),
)
# The same, for those that show in the thread's dispatch keys.
UNWATCHED_DISPATCH = ((are_func_transforms_active, ()), False), ((_C._is_tracing, ()), False)
# What a function mode is shown, though it touches no values.
METADATA: set[object] = {
    is_view,
    is_zero_tensor,
    torch._fused_sdp_choice,
    torch._C._set_grad_enabled,
}


def innermost_function_mode() -> object:
    depth = torch._C._len_torch_function_stack()
    return torch._C._get_function_stack_at(depth - 1) if depth else None


def has_only_default_device() -> bool:
    """Whether the one function mode is that of torch.set_default_device() or `with device`."""
    is_single = torch._C._len_torch_function_stack() == 1
    return is_single and type(innermost_function_mode()) is DeviceContext


class without_innermost_function_mode:
    def __enter__(self) -> None:
        self.mode = torch._C._pop_torch_function_stack()

    def __exit__(self, *_: object) -> None:
        torch._C._push_on_torch_function_stack(self.mode)


def is_forward_ad_active() -> bool:
    return forward_ad._current_level >= 0


def is_profiling() -> bool:
    return profiler._is_profiler_enabled


def is_in_backward() -> bool:
    return backward_number() != -1


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    return bool(
        optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or _global_optimizer_pre_hooks
        or _global_optimizer_post_hooks
    )


def gradient_hooks(tensor: Tensor) -> dict[Any, Any]:
    return tensor._backward_hooks or {}


def accumulation_hooks(parameter: Tensor) -> dict[Any, Any]:
    return parameter._post_accumulate_grad_hooks or {}


def is_replica(module: nn.Module) -> bool:
    """DataParallel makes those anew for every call."""
    return "_is_replica" in vars(module)


def is_fx_tracing() -> bool:
    return nn.Module.__getattr__ is not _MODULE_GETATTR


def has_output_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._backward_hooks)


def has_global_module_hooks() -> bool:
    hooks = nn.modules.module
    return bool(
        hooks._global_forward_hooks
        or hooks._global_forward_pre_hooks
        or hooks._global_backward_hooks
        or hooks._global_backward_pre_hooks
    )


def is_recomputed() -> bool:
    """Whether a checkpoint may run this code again, on plain tensors, and expect the same calls."""
    if _top_saved_tensors_hooks:
        return _top_saved_tensors_hooks(False) is not None
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks(""):
            return False
    except RuntimeError:
        return True


def raw_saved_tensors(node: object) -> Any:
    """Those of an autograd.Function's node, which take hooks."""
    return getattr(node, "_raw_saved_tensors", ())


def holders_of(tensor: Tensor) -> int | None:
    """How many tensors share its memory, itself included. An older PyTorch does not say."""
    count = getattr(torch._C, "_storage_Use_Count", None)
    return None if count is None else count(tensor.untyped_storage()._cdata) - 1


def qualified_name(operator: object) -> str | None:
    """Such as "aten::add", if it is an operator of the dispatcher."""
    packet = getattr(operator, "overloadpacket", operator)
    return packet._qualified_op_name if isinstance(packet, OpOverloadPacket) else None


def unviewed(tensor: Tensor) -> Tensor:
    """The same memory, which autograd does not know as a view."""
    return untracked_view(tensor) if tensor._is_view() else tensor


def untracked_view(tensor: Tensor) -> Tensor:
    """With a node of its own in autograd's graph, and no reference to the tensor."""
    view: Tensor = torch.ops.aten._unsafe_view(tensor, tensor.shape)
    return view


def raw_stream_reader(device_type: str) -> Callable[[int], int]:
    """A function of a device's index that gives the address of its current stream."""
    read: Callable[[int], int] = getattr(_C, f"_{device_type}_getCurrentRawStream")
    return read


def device_index_reader(device_type: str) -> Callable[[], int] | None:
    """For the current device of that kind, if there can be several."""
    return getattr(_C, f"_{device_type}_getDevice", None)


@cache
def allocator(device: torch.device, is_current: bool) -> Callable[..., Tensor]:
    """Of sizes, strides and a dtype. Inductor's skips the dispatcher, which is most of the cost."""
    if is_current and (quick := getattr(_C._dynamo.guards, f"_empty_strided_{device.type}", None)):
        return cast(Callable[..., Tensor], quick)
    return lambda sizes, strides, dtype: torch.empty_strided(
        sizes, strides, dtype=dtype, device=device
    )


def abandon_pool(device: torch.device, pool: object) -> None:
    """Ends the allocations of a device graph's recording. Raises if they have ended already."""
    names = f"_{device.type}_endAllocateToPool", "_cuda_endAllocateCurrentStreamToPool"
    getattr(_C, next(name for name in names if hasattr(_C, name)))(device.index, pool)
    getattr(_C, f"_{device.type}_releasePool")(device.index, pool)


@cache
def tf32_reader(is_conv: bool) -> Callable[[], object]:
    """For cuDNN or cuBLAS. It gives "tf32" or True if that is allowed."""
    # From torch 2.9 on, reading the older flags is an error once the newer ones have been set.
    if precision := getattr(_C, "_get_fp32_precision_getter", None):
        return partial(precision, "cuda", "conv" if is_conv else "matmul")
    return torch._C._get_cudnn_allow_tf32 if is_conv else torch._C._get_cublas_allow_tf32


def kernel_setting_readers() -> list[Callable[[], object]]:
    """Quick functions for the settings by which PyTorch chooses among its GPU kernels."""
    names = [
        *(f"cudnn_{each}" for each in ("enabled", "benchmark", "deterministic")),
        *(f"{each}_sdp_enabled" for each in ("flash", "mem_efficient", "math", "cudnn")),
        *(f"cublas_allow_{each}_reduced_precision_reduction" for each in ("fp16", "bf16")),
        "cublas_allow_fp16_accumulation",
        "deterministic_algorithms",
        "onednn_allow_tf32",
    ]
    readers = [read for name in names if (read := getattr(_C, f"_get_{name}", None))]
    return [*readers, *map(tf32_reader, (True, False)), lambda: tuple(_sdpa_order())]


def sdpa_backend(*args: Any, **kwargs: Any) -> int:
    """The SDPBackend that scaled_dot_product_attention would take for these arguments."""
    return torch._fused_sdp_choice(*args, **kwargs)


def sdpa_settings() -> tuple[Any, ...]:
    """Whether the math path is allowed, and what else sdpa_backend() depends on."""
    kernels = _C._get_flash_sdp_enabled(), _C._get_mem_efficient_sdp_enabled()
    others = _C._get_cudnn_sdp_enabled(), _C._get_overrideable_sdp_enabled()
    return (
        _C._get_math_sdp_enabled(),
        kernels,
        others,
        _sdpa_order(),
        _C._get_deterministic_algorithms(),
    )


def prefers_cudnn_sdpa() -> bool:
    """Whether the kernels are as PyTorch sets them up where cuDNN's is the fastest: all enabled,
    with cuDNN's first, then flash and the memory-efficient one."""
    has_math, kernels, (has_cudnn, _), order, is_deterministic = sdpa_settings()
    first = SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION
    is_in_order = order[:3] == [each.value for each in first]
    return all((has_math, *kernels, has_cudnn, is_in_order, not is_deterministic))


def flash_sdpa(query: Tensor, key: Tensor, value: Tensor, is_causal: bool, scale: Any) -> Tensor:
    return torch._scaled_dot_product_flash_attention(
        query, key, value, 0.0, is_causal, scale=scale
    )[0]


@contextmanager
def with_autograd() -> Iterator[None]:
    """Brings autograd back inside a registered operator, which runs below it."""
    keys, excluded = torch._C.DispatchKey, torch._C._SetExcludeDispatchKeyGuard
    with excluded(keys.AutogradFunctionality, False), excluded(keys.ADInplaceOrView, False):
        yield


@contextmanager
def unobserved() -> Iterator[None]:
    """Hides the block from dispatch modes and from torch.func's transforms."""
    with torch._C._DisableTorchDispatch(), torch._C._DisableFuncTorch():
        yield


def run_engine(ends: Iterable[Tensor], grads: Iterable[Tensor], leaves: Iterable[Tensor]) -> Any:
    """autograd.grad() with retain_graph and allow_unused, which a function mode follows inside."""
    run: Any = torch.autograd.graph._engine_run_backward
    return run((*ends,), (*grads,), True, False, (*leaves,), True, accumulate_grad=False)


def after_backward(callback: Callable[[], None]) -> None:
    """Calls it at the end of the running backward pass, or at once if there is none."""
    if not is_in_backward():
        callback()
    else:
        torch.autograd.Variable._execution_engine.queue_callback(callback)
