"""Every private name that we take from Dynamo. hazards.py and handlers.py read its frames."""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import lru_cache, partial
from types import CodeType
from typing import Any

import torch
from torch import nn
from torch._dynamo import config, convert_frame, eval_frame, exc, trace_rules, types, utils
from torch._dynamo.bytecode_transformation import create_call_function, create_instruction
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.resume_execution import ContinueExecutionCache
from torch._dynamo.side_effects import SideEffects
from torch._dynamo.source import AttrSource
from torch._dynamo.symbolic_convert import InstructionTranslator, InstructionTranslatorBase
from torch._dynamo.variables import functions, higher_order_ops, misc, tensor, user_defined
from torch._dynamo.variables.base import VariableTracker
from torch._dynamo.variables.builder import VariableBuilder
from torch._dynamo.variables.constant import ConstantVariable
from torch._higher_order_ops.wrap import TagActivationCheckpoint
from torch._subclasses import fake_tensor
from torch.fx._lazy_graph_module import _LazyGraphModule

_native = torch._C._dynamo.eval_frame
Unsupported, ObservedException = exc.Unsupported, exc.ObservedException
Restart, SkipFrame = exc.RestartAnalysis, exc.SkipFrame
# Dynamo's errors for code that it declines, and for an operator that raises on its examples.
DECLINED, OperatorFailed = (Unsupported, exc.UserError, SkipFrame), exc.TorchRuntimeError
never_trace = eval_frame.skip_code
register_backend = torch._dynamo.register_backend
real_tensors = fake_tensor.unset_fake_temporarily
generate_code = _LazyGraphModule.force_recompile
divide_checkpoint_options: Any = TagActivationCheckpoint.divide_kwargs
# Whether the latest graph is tried first. It returns the setting that it replaces.
set_latest_first = getattr(_native, "_set_lru_cache", lambda _: None)

FAILURES_LOGGER = convert_frame.__name__
LOGGERS = (
    fake_tensor.__name__,
    *(each for each in [*sys.modules] if each.startswith("torch._dynamo.")),
)
RECOMPILE_LIMIT = "recompile_limit" if hasattr(config, "recompile_limit") else "cache_size_limit"
TOTAL_LIMIT = f"accumulated_{RECOMPILE_LIMIT}"
# The attribute that torch.compiler.disable gives a function.
DISABLED = "_torchdynamo_disable"
_ALLOWS_SIDE_EFFECTS = "unsafe_allow_externally_visible_side_effects"
# Lets a module's integers vary between the calls of one graph.
FREE_NUMBERS = "allow_unspec_int_on_nn_module"
HAS_FREE_NUMBERS = hasattr(config, FREE_NUMBERS)
# Torch 2.5 would round them to fp32.
HAS_FLOAT_INPUTS = hasattr(torch, "_as_tensor_fullprec")

# What tracing.py wraps, each as its owner and its name.
TRACE = InstructionTranslator, "run"
END_OF_GRAPH = OutputGraph, "compile_subgraph"
UNSUPPORTED = Unsupported, "__init__"
LITERAL = VariableBuilder, "wrap_literal"
EXAMPLE_CALL = utils, "run_node"
STORE = SideEffects, "store_attr"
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


def compiled(function: Any, backend: Callable[..., Any], on_cache_miss: Callable[..., Any]) -> Any:
    """As torch.compile. `on_cache_miss` gets each frame that has no code yet, and what would
    convert it."""

    class Callback(convert_frame.CatchErrorsWrapper):
        def __call__(self, frame: Any, *args: Any) -> Any:
            return on_cache_miss(frame.f_code, partial(super().__call__, frame, *args))

    context: Any = eval_frame.optimize(backend)
    if hasattr(context, "callback"):  # Or the environment has turned Dynamo off.
        context.callback.__class__ = Callback
    return context(function)


def graphs_on(code: CodeType) -> int:
    return len(_native._debug_get_cache_entry_list(code))


def drop_graphs(code: CodeType) -> None:
    """Each is also a global until its generated code goes, which a stored traceback may keep."""
    for entry in _native._debug_get_cache_entry_list(code):
        if entry.code in utils.CleanupManager.instance:
            utils.CleanupManager.instance._remove_id(id(entry.code))
    _native.reset_code(code)
    ContinueExecutionCache.cache._remove_id(id(code))


def resumed_code(code: CodeType) -> CodeType | None:
    """The code that this one continues after a graph break."""
    found = ContinueExecutionCache.generated_code_metadata.get(code)
    return found.code if found else None


def guarded_code(verdict: Any) -> Any:
    """From the callback's result. None if Dynamo made no code."""
    return getattr(verdict, "guarded_code", verdict)


def run_as_it_is(guarded: Any, code: CodeType) -> None:
    """Puts a function's own code under the guards of its trace."""
    # They read globals that would go with the trace's code.
    guarded.code = code.replace(co_consts=(*code.co_consts, guarded.code))
    utils.orig_code_map[guarded.code] = code


def _untraced_for_now() -> Any:
    """The callback's result that runs a frame and its callees as they are, and leaves no mark.
    Before torch 2.7 there is none."""
    if not hasattr(types, "ConvertFrameReturn"):
        return None
    skip = _native._FrameAction.SKIP
    return types.ConvertFrameReturn(_native._FrameExecStrategy(skip, skip), apply_to_code=False)


UNTRACED_FOR_NOW = _untraced_for_now()


@lru_cache(1024)
def verdict_on_shared(code: CodeType) -> Any:
    """The callback's result for code that is not ours. That of torch itself gets the mark that
    any compiler would give it, which spares its later calls the callback."""
    is_never_traced = code.co_name != "forward" and trace_rules.check(code)
    return types.ConvertFrameReturn() if is_never_traced else UNTRACED_FOR_NOW


@contextmanager
def set_up(settings: dict[str, Any], sizes: dict[Any, Any]) -> Iterator[None]:
    """Dynamo's settings, and its table of the sizes that it has seen at each file and line, are
    for the whole process. Within the block it uses these, and no other thread compiles."""
    pgo: Any = sys.modules.get("torch._dynamo.pgo")
    with convert_frame.compile_lock, configured(settings):
        if pgo is None:  # Torch 2.5 keeps the sizes on the code.
            yield
            return
        shared, pgo._CODE_STATE = pgo._CODE_STATE, defaultdict(pgo.CodeState, sizes)
        try:
            yield
        finally:
            sizes.update(pgo._CODE_STATE)
            pgo._CODE_STATE = shared


def are_side_effects_allowed(frame: Any) -> bool:
    return bool(getattr(frame.output.current_tracer, _ALLOWS_SIDE_EFFECTS, False))


@contextmanager
def side_effects_allowed(frame: Any) -> Iterator[None]:
    """In the function of a checkpoint."""
    tracer, were_allowed = frame.output.current_tracer, are_side_effects_allowed(frame)
    setattr(tracer, _ALLOWS_SIDE_EFFECTS, True)
    try:
        yield
    finally:
        setattr(tracer, _ALLOWS_SIDE_EFFECTS, were_allowed)


def end_trace_with(output: Any, constant: object) -> None:
    """The trace's code only returns that, under the guards that the trace has gathered."""
    output.should_exit = True
    output.output_instructions[:] = (
        create_instruction("RESUME", arg=0),
        create_instruction("LOAD_CONST", argval=constant),
        create_instruction("RETURN_VALUE"),
    )


class _Applied(VariableTracker):
    """A variable that the generated code passes through a function."""

    def __init__(self, function: Callable[[Any], Any], argument: VariableTracker) -> None:
        super().__init__()
        self.function, self.argument = function, argument

    def reconstruct(self, codegen: Any) -> None:
        load = create_instruction("LOAD_CONST", argval=self.function)
        codegen.add_push_null(lambda: codegen.append_output(load))
        codegen(self.argument)
        codegen.extend_output(create_call_function(1, False))


def redirect_call(root: Any, redirect: Callable[[Any], Any]) -> None:
    """If the graph breaks at a call, that goes to what `redirect` makes of the callee."""
    name, count = root.current_instruction.opname, root.current_instruction.arg
    if name == "CALL_FUNCTION_EX":
        count = 2 if count is None else 1 + (count & 1)
    elif name == "CALL_KW":
        count += 1
    elif name != "CALL":
        return
    # Below the arguments lie the callee and a NULL, in an order that depends on Python's version.
    pair = range(len(root.stack))[-count - 2 :][:2]
    callees = [at for at in pair if type(root.stack[at]) is not misc.NullVariable]
    if len(pair) == 2 and len(callees) == 1:
        root.stack[callees[0]] = _Applied(redirect, root.stack[callees[0]])


def as_input(builder: Any, number: float) -> Any:
    free = dict.fromkeys(("specialize_float", "specialize_int", "assume_static_by_default"), False)
    with configured(free if HAS_FLOAT_INPUTS or type(number) is int else {}):
        return (builder.wrap_symfloat if type(number) is float else builder.wrap_symint)(number)


def is_fixed(variable: Any) -> bool:
    """Whether the trace under way holds for only one value of a number that is its input."""
    if not hasattr(variable, "sym_num"):  # Dynamo has made it a constant after all.
        return True
    node = variable.sym_num.node
    equations = (each.expr for each in node.shape_env.guards if each.expr.is_Equality)
    # An equation that fixes an integer has put the number in its place.
    return bool(node.expr.is_number) or (
        node.pytype is float and any(each.has(node.expr) for each in equations)
    )


def attribute_of(frame: Any, item: Any, name: str) -> Any:
    """The variable for an attribute in an object's __dict__, with a guard on it."""
    stored = frame.output.side_effects.store_attr_mutations.get(item, {})
    if name in stored:
        return stored[name]
    return VariableBuilder(frame, AttrSource(item.source, name))(vars(item.value)[name]).realize()


def are_the_same(first: Any, second: Any) -> bool:
    """Whether two variables are sure to stand for one object, or for equal constants."""
    first, second = first.realize(), second.realize()
    are_constants = isinstance(first, ConstantVariable) and isinstance(second, ConstantVariable)
    return first is second or (are_constants and repr(first.value) == repr(second.value))
