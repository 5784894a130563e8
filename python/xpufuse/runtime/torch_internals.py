"""Every private name of torch that we use, the bindings' too. Dynamo's are in capture/dynamo.py."""

import copy
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, partial
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend
from torch.optim import Optimizer

from xpufuse.runtime.private_names import optional, place, reader, required, why_unsupported

Flag = Callable[[], bool]
Scope = Callable[..., AbstractContextManager[Any]]

# Tensors

TensorBase: Any = required("torch._C.TensorBase")
FakeTensor: Any = required("torch._subclasses.fake_tensor.FakeTensor")
FakeTensorMode: Any = required("torch._subclasses.fake_tensor.FakeTensorMode")
as_subclass = required("torch.Tensor._make_subclass")
wrapper_subclass = required("torch.Tensor._make_wrapper_subclass")
disabled_torch_function = required("torch._C._disabled_torch_function_impl")
has_storage: Callable[[Tensor], bool] = required("torch._C._has_storage")
is_alias_of: Callable[[Tensor, Tensor], bool] = required("torch._C._is_alias_of")
is_view: Callable[[Tensor], bool] = required("torch.Tensor._is_view", lambda _: False)
# Whether it is one of the zeros without memory that forward-mode differentiation makes.
is_zero_tensor: Callable[[Tensor], bool] = required("torch.Tensor._is_zerotensor", lambda _: False)
# The same values, negated only by a flag.
negated_view: Callable[[Tensor], Tensor] = optional("torch._neg_view", torch.neg)
base_of: Callable[[Tensor], Tensor | None] = reader("torch.Tensor._base")
# How many times its memory has been written in place.
version: Callable[[Tensor], int] = reader("torch.Tensor._version")
# Of an address, a device and a size. It does not own the memory.
storage_at = required("torch._C._construct_storage_from_data_pointer")
storage_identity: Callable[[Tensor], int] = required("torch._C._storage_address")
_native_storage = reader("torch.UntypedStorage._cdata")
_storage_holders = optional("torch._C._storage_Use_Count")
_unsafe_view: Callable[..., Tensor] = required("torch.ops.aten._unsafe_view", Tensor.view)
add_to_each = required("torch._foreach_add_")
multiply_each = required("torch._foreach_mul")
required("torch.Tensor._cdata")  # The bindings read it.


def holders_of(tensor: Tensor) -> int | None:
    """How many tensors share its memory, itself included. An older PyTorch does not say."""
    if _storage_holders is None:
        return None
    return int(_storage_holders(_native_storage(tensor.untyped_storage()))) - 1


def has_met_dynamo(parameter: Tensor) -> bool:
    return hasattr(parameter, "_dynamo_static_input_type")


def unviewed(tensor: Tensor) -> Tensor:
    """The same memory, which autograd does not know as a view."""
    return untracked_view(tensor) if is_view(tensor) else tensor


def untracked_view(tensor: Tensor) -> Tensor:
    """With a node of its own in autograd's graph, and no reference to the tensor."""
    return _unsafe_view(tensor, tensor.shape)


def _map_only(kind: type, function: Callable[[Any], Any], value: Any) -> Any:
    """Through tuples, lists and dicts, which is enough for a model's outputs."""
    inner = partial(_map_only, kind, function)
    if isinstance(value, dict):
        value = copy.copy(value)
        for key in [*value]:
            value[key] = inner(value[key])
    elif isinstance(value, tuple | list):
        return getattr(value, "_make", type(value))([*map(inner, value)])
    return function(value) if isinstance(value, kind) else value


tree_leaves: Callable[[Any], list[Any]] = required("torch.utils._pytree.tree_leaves")
tree_map_only = required("torch.utils._pytree.tree_map_only", _map_only)

# Operators and graphs

HigherOrderOperator: Any = required("torch._ops.HigherOrderOperator")
OperatorBase: Any = required("torch._ops.OperatorBase")
OpOverload: Any = required("torch._ops.OpOverload")
OpOverloadPacket: Any = required("torch._ops.OpOverloadPacket")
TO_COPY = required("torch.ops.aten._to_copy.default")
has_kernel: Callable[[str], bool] = required("torch._C._dispatch_has_kernel")
_has_kernel_for = required("torch._C._dispatch_has_kernel_for_dispatch_key", lambda *_: True)
AUTOCAST_WIDENS_RMS_NORM: bool = _has_kernel_for("aten::rms_norm", "AutocastCUDA")
schema_of: Callable[[Any], torch.FunctionSchema] = reader(
    "torch._ops.OpOverload._schema", torch.ops.aten.add.Tensor
)
_name_of = reader("torch._ops.OpOverloadPacket._qualified_op_name", torch.ops.aten.add)
is_erased: Callable[[torch.fx.Node], bool] = reader(
    "torch.fx.Node._erased", torch.fx.Graph().placeholder("x")
)


def qualified_name(operator: object) -> str | None:
    """Such as "aten::add", if it is an operator of the dispatcher."""
    packet = getattr(operator, "overloadpacket", operator)
    return _name_of(packet) if isinstance(packet, OpOverloadPacket) else None


# Modes and transforms

# Dynamo can trace these three, and is_forward_ad_active().
are_func_transforms_active: Flag = required("torch._C._are_functorch_transforms_active")
is_any_autocast_enabled: Flag = required("torch._C._is_any_autocast_enabled", lambda: True)
jit_tracing_state = required("torch._C._get_tracing_state")

TorchDispatchMode: Any = optional("torch.utils._python_dispatch.TorchDispatchMode", object)
DeviceContext: Any = required("torch.utils._device.DeviceContext")
dispatch_mode_count: Callable[[], int] = required("torch._C._len_torch_dispatch_stack", lambda: 0)
fake_mode = partial(
    required("torch._C._get_dispatch_mode"), required("torch._C._TorchDispatchModeKey.FAKE")
)
function_modes: Callable[[], list[Any]] = required(
    "torch.overrides._get_current_function_mode_stack"
)
is_function_mode_enabled: Flag = required("torch._C._is_torch_function_mode_enabled")
no_autocast: Scope = required("torch._C._DisableAutocast", nullcontext)
no_subclass_functions: Scope = required("torch._C.DisableTorchFunctionSubclass")
no_torch_function: Scope = required("torch._C.DisableTorchFunction")
# It returns the callback that it replaces.
set_frame_callback = required("torch._C._dynamo.eval_frame.set_eval_frame")
_function_mode_count = required("torch._C._len_torch_function_stack", lambda: 0)
_function_mode_at = required("torch._C._get_function_stack_at", lambda _: None)
_pop_function_mode = required("torch._C._pop_torch_function_stack")
_push_function_mode = required("torch._C._push_on_torch_function_stack")
_no_dispatch_modes = required("torch._C._DisableTorchDispatch")
_no_func_transforms = required("torch._C._DisableFuncTorch")
_forward_ad, _LEVEL = place("torch.autograd.forward_ad._current_level", -1)

# What each call gives unless something follows or transforms PyTorch's calls.
UNWATCHED = (
    ((_function_mode_count, ()), 0),
    ((dispatch_mode_count, ()), 0),
    ((getattr, (_forward_ad, _LEVEL)), -1),
)
# The same, for those that show in the thread's dispatch keys.
UNWATCHED_DISPATCH = (
    ((are_func_transforms_active, ()), False),
    ((required("torch._C._is_tracing"), ()), False),
)


def innermost_function_mode() -> object:
    depth = _function_mode_count()
    return _function_mode_at(depth - 1) if depth else None


def has_only_default_device() -> bool:
    """Whether the one function mode is that of torch.set_default_device() or `with device`."""
    return _function_mode_count() == 1 and type(innermost_function_mode()) is DeviceContext


class without_innermost_function_mode:
    def __enter__(self) -> None:
        self.mode = _pop_function_mode()

    def __exit__(self, *_: object) -> None:
        _push_function_mode(self.mode)


def is_forward_ad_active() -> bool:
    return _forward_ad._current_level >= 0  # type: ignore[no-any-return]


@contextmanager
def unobserved() -> Iterator[None]:
    """Hides the block from dispatch modes and from torch.func's transforms."""
    with _no_dispatch_modes(), _no_func_transforms():
        yield


# Autograd

# Of the backward pass that is running.
backward_number: Callable[[], int] = required("torch._C._current_graph_task_id", lambda: -1)
running_node = required("torch._C._current_autograd_node")
will_run: Callable[[Any], bool] = required("torch._C._will_engine_execute_node")
retains_graph: Flag = required("torch._C._autograd._get_current_graph_task_keep_graph")
top_saved_tensors_hooks = optional("torch._C._autograd._top_saved_tensors_default_hooks")
# The saved-tensor hooks of a non-reentrant checkpoint's two passes.
FirstPassHooks = optional("torch.utils.checkpoint._checkpoint_hook")
RecomputationHooks = optional("torch.utils.checkpoint._recomputation_hook")
_is_forward_grad_enabled: Flag = optional("torch._C._is_fwd_grad_enabled", lambda: True)
_run_backward = required("torch.autograd.graph._engine_run_backward")
_queue_callback = required("torch.autograd.Variable._execution_engine.queue_callback")
_excluded = required("torch._C._SetExcludeDispatchKeyGuard")
_AUTOGRAD_KEY = required("torch._C.DispatchKey.AutogradFunctionality")
_VIEW_KEY = required("torch._C.DispatchKey.ADInplaceOrView")
required("torch._C._FunctionBase._raw_saved_tensors")
_gradient_hooks = reader("torch.Tensor._backward_hooks")
_accumulation_hooks = reader("torch.Tensor._post_accumulate_grad_hooks")


def is_in_backward() -> bool:
    return backward_number() != -1


def gradient_hooks(tensor: Tensor) -> dict[Any, Any]:
    return _gradient_hooks(tensor) or {}


def accumulation_hooks(parameter: Tensor) -> dict[Any, Any]:
    return _accumulation_hooks(parameter) or {}


def is_recomputed() -> bool:
    """Whether a checkpoint may run this code again, on plain tensors, and expect the same calls."""
    if top_saved_tensors_hooks:
        return top_saved_tensors_hooks(False) is not None
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks(""):
            return False
    except RuntimeError:
        return True


def may_be_in_checkpoint() -> bool:
    """In either pass of either kind. A reentrant one's first is an autograd.Function's forward."""
    in_function = not (_is_forward_grad_enabled() or torch.is_inference_mode_enabled())
    return in_function or is_in_backward() or is_recomputed()


def raw_saved_tensors(node: object) -> Any:
    """Those of an autograd.Function's node, which take hooks."""
    return getattr(node, "_raw_saved_tensors", ())


@contextmanager
def with_autograd() -> Iterator[None]:
    """Brings autograd back inside a registered operator, which runs below it."""
    with _excluded(_AUTOGRAD_KEY, False), _excluded(_VIEW_KEY, False):
        yield


def run_engine(ends: Iterable[Tensor], grads: Iterable[Tensor], leaves: Iterable[Tensor]) -> Any:
    """autograd.grad() with retain_graph and allow_unused, which a function mode follows inside."""
    return _run_backward((*ends,), (*grads,), True, False, (*leaves,), True, accumulate_grad=False)


def after_backward(callback: Callable[[], None]) -> None:
    """Calls it at the end of the running backward pass, or at once if there is none."""
    if not is_in_backward():
        callback()
    else:
        _queue_callback(callback)


# Modules

_module = nn.Module()
Convolution: Any = required("torch.nn.modules.conv._ConvNd")
# Unlike the public iterators, these have every entry: those that are None or repeated too.
own_children = reader("torch.nn.Module._modules", _module, lambda each: dict(each.named_children()))
own_parameters = reader(
    "torch.nn.Module._parameters", _module, lambda each: dict(each.named_parameters(recurse=False))
)
own_buffers = reader(
    "torch.nn.Module._buffers", _module, lambda each: dict(each.named_buffers(recurse=False))
)
unsaved_buffer_names = reader(
    "torch.nn.Module._non_persistent_buffers_set",
    _module,
    lambda each: own_buffers(each).keys() - each.state_dict().keys(),
)
for _kind in ("forward", "forward_pre", "backward", "backward_pre"):
    required(f"torch.nn.Module._{_kind}_hooks", sample=_module)
    required(f"torch.nn.modules.module._global_{_kind}_hooks")

# The methods behind .to(), and behind DataParallel's replicas.
_, APPLY = place("torch.nn.Module._apply")
_, REPLICATE = place("torch.nn.Module._replicate_for_data_parallel")
required("torch.nn.Module._is_replica", sample=getattr(_module, REPLICATE, nn.Module)())
# A module's call with all its hooks.
_, CALL = place("torch.nn.Module._call_impl")
# The attribute to which a module's __call__ hands over, if it is set. Copies and pickles drop it.
_, CALL_SLOT = place("torch.nn.Module._compiled_call_impl")
# The attributes of a module that TorchScript passes over.
UNSCRIPTED_ATTRIBUTES: list[str] = optional("torch.jit._recursive.ignored_attributes", [])
SLOT_CALLER = required("torch.nn.Module._wrapped_call_impl", lambda: None).__code__
_call = required(f"torch.nn.Module.{CALL}", lambda: None)
# That call, which runs what is in the slot in place of the module's forward.
call_slot_with_hooks = FunctionType(
    _call.__code__.replace(
        co_names=tuple(CALL_SLOT if x == "forward" else x for x in _call.__code__.co_names)
    ),
    _call.__globals__,
)
# The ids of the code that calls a module's forward. With hooks, that is a function in the call.
FORWARD_CALLERS = {
    id(each)
    for each in (_call.__code__, call_slot_with_hooks.__code__, *_call.__code__.co_consts)
    if isinstance(each, CodeType)
}
_MODULE_GETATTR = nn.Module.__getattr__


def is_replica(module: nn.Module) -> bool:
    """DataParallel makes those anew for every call."""
    return "_is_replica" in vars(module)


def is_sharded(module: nn.Module) -> bool:
    """By fully_shard(), whose class is private before torch 2.6."""
    return any(each.__name__ == "FSDPModule" for each in type(module).__mro__)


def is_fx_tracing() -> bool:
    return nn.Module.__getattr__ is not _MODULE_GETATTR


def has_output_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._backward_hooks)


def may_have_hooks(module: nn.Module) -> bool:
    return bool(UNSUPPORTED or module._forward_pre_hooks or has_output_hooks(module))


def has_global_module_hooks() -> bool:
    hooks = nn.modules.module
    return bool(
        hooks._global_forward_hooks
        or hooks._global_forward_pre_hooks
        or hooks._global_backward_hooks
        or hooks._global_backward_pre_hooks
    )


def jit_function(name: str) -> Any:
    """trace or freeze, even if torch.jit no longer exports it."""
    return optional(f"torch.jit._{name}.{name}")


# Optimizers

# Its constructor would load Dynamo. It is of a subclass, because this wraps its class's step.
_optimizer: Optimizer = object.__new__(type("Sample", (Optimizer,), {}))
_optimizer.__setstate__({"defaults": {}})
required("torch.optim.Optimizer._optimizer_step_pre_hooks", sample=_optimizer)
required("torch.optim.Optimizer._optimizer_step_post_hooks", sample=_optimizer)
_GLOBAL_PRE_HOOKS = required("torch.optim.optimizer._global_optimizer_pre_hooks")
_GLOBAL_POST_HOOKS = required("torch.optim.optimizer._global_optimizer_post_hooks")
# Wraps the step of an optimizer's class in its hooks, unless that has been done.
hook_step = required("torch.optim.Optimizer._patch_step_function", lambda _: None)


def may_have_step_hooks(optimizer: Optimizer) -> bool:
    return bool(
        UNSUPPORTED
        or optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or _GLOBAL_PRE_HOOKS
        or _GLOBAL_POST_HOOKS
    )


def is_schedulers_wrapper(step: object) -> bool:
    return hasattr(step, "_wrapped_by_lr_sched")


# The profiler

profiler_scope: Scope = optional(
    "torch._C._profiler._RecordFunctionFast", torch.profiler.record_function
)
is_thread_profiled: Flag = optional("torch.autograd._profiler_enabled", lambda: True)
# Whether this thread's calls are shown to profilers.
set_profiled = optional("torch._C._autograd._enable_record_function")
_profiler, _ = place("torch.autograd.profiler._is_profiler_enabled", True)
# The function that each of torch's profilers calls as it starts.
PROFILER_START = torch.autograd.profiler, "_run_on_profiler_start"
_THREAD_PROFILER = (
    optional("torch.autograd._enable_profiler_legacy"),
    optional("torch.autograd._disable_profiler_legacy"),
    optional("torch._C._profiler.ProfilerConfig"),
    optional("torch._C._profiler.ProfilerState.CPU"),
    optional("torch._C._profiler._ExperimentalConfig"),
    optional(f"torch.autograd.profiler.{PROFILER_START[1]}"),
)


def is_profiling() -> bool:
    return _profiler._is_profiler_enabled  # type: ignore[no-any-return]


def start_thread_profiler() -> Callable[[], Any] | None:
    """Starts the older profiler if it can. The result stops it, and gives each thread's records."""
    if any(each is None for each in _THREAD_PROFILER):
        return None
    start, stop, config, on_cpu, experimental, _ = _THREAD_PROFILER
    try:
        # It records shapes, and no memory, stacks, FLOPs or modules.
        start(config(on_cpu, True, False, False, False, False, experimental()))
    except (TypeError, RuntimeError):
        return None
    return stop  # type: ignore[no-any-return]


# Devices. A build of torch has the names of only those that it supports.

_IS_BUILT = {"cuda": torch.backends.cuda.is_built(), "xpu": getattr(torch.version, "xpu", None)}


def _of_gpu(device_type: str, name: str) -> Any:
    look_up = required if _IS_BUILT[device_type] else optional
    return look_up(f"torch._C._{device_type}_{name}")


_RAW_STREAMS = {each: _of_gpu(each, "getCurrentRawStream") for each in _IS_BUILT}
_DEVICE_INDICES = {each: _of_gpu(each, "getDevice") for each in _IS_BUILT}
_QUICK_ALLOCATORS = {
    each: optional(f"torch._C._dynamo.guards._empty_strided_{each}") for each in ("cpu", *_IS_BUILT)
}
_POOL_ENDINGS = {
    each: (
        optional(f"torch._C._{each}_endAllocateToPool")
        or optional(f"torch._C._{each}_endAllocateCurrentStreamToPool"),
        optional(f"torch._C._{each}_releasePool"),
    )
    for each in _IS_BUILT
}
has_amx: Flag = optional("torch._C._cpu._is_amx_tile_supported", lambda: False)
# The bindings call these.
_of_gpu("cuda", "cudaCachingAllocator_raw_alloc")
_of_gpu("cuda", "cudaCachingAllocator_raw_delete")


def raw_stream_reader(device_type: str) -> Callable[[int], int]:
    """A function of a device's index that gives the address of its current stream."""
    return _RAW_STREAMS[device_type]  # type: ignore[no-any-return]


def device_index_reader(device_type: str) -> Callable[[], int] | None:
    """For the current GPU of that kind."""
    return _DEVICE_INDICES.get(device_type)


@cache
def allocator(device: torch.device, is_current: bool) -> Callable[..., Tensor]:
    """Of sizes, strides and a dtype. Inductor's skips the dispatcher, which is most of the cost."""
    if is_current and (quick := _QUICK_ALLOCATORS.get(device.type)):
        return quick  # type: ignore[no-any-return]
    return lambda sizes, strides, dtype: torch.empty_strided(
        sizes, strides, dtype=dtype, device=device
    )


def abandon_pool(device: torch.device, pool: object) -> None:
    """Ends the allocations of a device graph's recording. Raises if they have ended already."""
    end, release = _POOL_ENDINGS[device.type]
    if end and release:
        end(device.index, pool)
        release(device.index, pool)


# The settings by which PyTorch chooses among its kernels

# The SDPBackend that scaled_dot_product_attention would take for its arguments.
sdpa_backend: Callable[..., int] = required("torch._fused_sdp_choice")
_flash_sdpa = required("torch._scaled_dot_product_flash_attention")
_SDPA_FLAGS = [
    required(f"torch._C._get_{each}_sdp_enabled")
    for each in ("math", "flash", "mem_efficient", "cudnn", "overrideable")
]
_sdpa_order = optional("torch._C._get_sdp_priority_order", list)
_is_deterministic = required("torch._C._get_deterministic_algorithms")
# Unlike the public function, it loads no compiler.
set_deterministic = optional(
    "torch._C._set_deterministic_algorithms", torch.use_deterministic_algorithms
)
_precision = optional("torch._C._get_fp32_precision_getter")
# From torch 2.9 on, reading the older flags is an error once the newer ones have been set.
_TF32 = [
    partial(_precision, "cuda", operator)
    if _precision
    else required(f"torch._C._get_{library}_allow_tf32")
    for operator, library in (("matmul", "cublas"), ("conv", "cudnn"))
]
_OTHER_FLAGS = [
    *(
        required(f"torch._C._get_cudnn_{each}")
        for each in ("enabled", "benchmark", "deterministic")
    ),
    required("torch._C._get_cublas_allow_fp16_reduced_precision_reduction"),
    required("torch._C._get_cublas_allow_bf16_reduced_precision_reduction"),
    optional("torch._C._get_cublas_allow_fp16_accumulation"),
    optional("torch._C._get_onednn_allow_tf32"),
]

# What a function mode is shown, though it touches no values.
METADATA: set[object] = {
    is_view,
    is_zero_tensor,
    sdpa_backend,
    required("torch._C._set_grad_enabled"),
}


def tf32_reader(is_conv: bool) -> Callable[[], object]:
    """For cuDNN or cuBLAS. It gives "tf32" or True if that is allowed."""
    return _TF32[is_conv]


def kernel_setting_readers() -> list[Callable[[], object]]:
    """Quick functions for all the settings that choose among GPU kernels."""
    flags = *filter(None, _OTHER_FLAGS), *_SDPA_FLAGS[:4], _is_deterministic
    return [*flags, *_TF32, lambda: tuple(_sdpa_order())]


def sdpa_settings() -> tuple[Any, ...]:
    """Whether the math path is allowed, and what else sdpa_backend() depends on."""
    math, flash, efficient, cudnn, other = _SDPA_FLAGS
    return math(), (flash(), efficient()), (cudnn(), other()), _sdpa_order(), _is_deterministic()


def prefers_cudnn_sdpa() -> bool:
    """Whether the kernels are as PyTorch sets them up where cuDNN's is the fastest: all enabled,
    with cuDNN's first, then flash and the memory-efficient one."""
    has_math, kernels, (has_cudnn, _), order, is_deterministic = sdpa_settings()
    first = SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION
    is_in_order = order[:3] == [each.value for each in first]
    return all((has_math, *kernels, has_cudnn, is_in_order, not is_deterministic))


def flash_sdpa(query: Tensor, key: Tensor, value: Tensor, is_causal: bool, scale: Any) -> Tensor:
    out: Tensor = _flash_sdpa(query, key, value, 0.0, is_causal, scale=scale)[0]
    return out


# Why no kernel may run on this torch, if it lacks one of the required names above.
UNSUPPORTED: str | None = why_unsupported()
