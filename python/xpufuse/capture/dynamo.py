"""Every private name that we take from Dynamo. hazards.py and handlers.py read its frames."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn
from torch._dynamo import config, convert_frame, eval_frame, exc
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.side_effects import SideEffects
from torch._dynamo.symbolic_convert import InstructionTranslator, InstructionTranslatorBase
from torch._dynamo.variables import functions, higher_order_ops, misc, tensor, user_defined
from torch._higher_order_ops.wrap import TagActivationCheckpoint
from torch._subclasses import fake_tensor
from torch.fx._lazy_graph_module import _LazyGraphModule

Unsupported, ObservedException = exc.Unsupported, exc.ObservedException
register_backend = torch._dynamo.register_backend
drop_graphs = torch._C._dynamo.eval_frame.reset_code
real_tensors = fake_tensor.unset_fake_temporarily
generate_code = _LazyGraphModule.force_recompile
divide_checkpoint_options: Any = TagActivationCheckpoint.divide_kwargs
# Whether the latest graph is tried first. It returns the setting that it replaces.
set_latest_first = getattr(torch._C._dynamo.eval_frame, "_set_lru_cache", lambda _: None)

LOGGERS = convert_frame.__name__, fake_tensor.__name__
RECOMPILE_LIMIT = "recompile_limit" if hasattr(config, "recompile_limit") else "cache_size_limit"
# Lets a module's integers vary between the calls of one graph.
FREE_NUMBERS = "allow_unspec_int_on_nn_module"
HAS_FREE_NUMBERS = hasattr(config, FREE_NUMBERS)

# What tracing.py wraps, each as its owner and its name.
ON_CACHE_MISS = convert_frame.CatchErrorsWrapper, "__call__"
COMPILE = convert_frame, "_compile"
TRACE = InstructionTranslator, "run"
SIDE_EFFECT = SideEffects, "check_allowed_side_effect"
OPERATOR = OutputGraph, "create_proxy"
CHECKPOINT = higher_order_ops.CheckpointHigherOrderVariable, "call_function"
CALL = InstructionTranslatorBase, "call_function"
OUTERMOST_CALL = InstructionTranslator, "call_function"
OBJECT_CALL = user_defined.UserDefinedObjectVariable, "call_function"
RANDOM_METHOD = misc.RandomVariable, "call_method"
RANDOM_CLASS = misc.RandomClassVariable, "call_function"
NUMPY_CALL = misc.NumpyVariable, "call_function"
FUNCTION_APPLY = misc.AutogradFunctionVariable, "call_apply"
TENSOR_METHOD = tensor.TensorVariable, "call_method"
WRAPPER_CALL = functions.WrapperUserFunctionVariable, "call_function"


def is_supported() -> bool:
    return eval_frame.is_dynamo_supported()


def configured(settings: dict[str, Any]) -> AbstractContextManager[Any]:
    """Without those that this version lacks."""
    return config.patch({name: each for name, each in settings.items() if hasattr(config, name)})  # type: ignore[no-any-return]


def active_ddp() -> nn.parallel.DistributedDataParallel | None:
    """The one whose forward is running."""
    return nn.parallel.DistributedDataParallel._active_ddp_module


def unwrapped(model: nn.Module) -> nn.Module:
    """The model inside torch.compile's and data parallelism's wrappers."""
    if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return unwrapped(model.module)
    return unwrapped(model._orig_mod) if isinstance(model, eval_frame.OptimizedModule) else model


def root_frame() -> Any:
    """Of the trace under way."""
    try:
        return InstructionTranslator.current_tx()
    except AttributeError:  # This thread has not traced yet.
        return None


def backend_name() -> str | None:
    """Of the trace under way."""
    backend = root_frame().output.compiler_fn
    return getattr(backend, "_compiler_name", None) or getattr(backend, "compiler_name", None)
