"""Every private name that we take from Dynamo. hazards.py and handlers.py read its frames.

The fields of its objects cannot be looked up beforehand. If one has gone, the capture fails.
"""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import lru_cache, partial
from types import CodeType
from typing import Any

import torch
from torch import nn

from xpufuse.runtime.private_names import optional, place, required

_NATIVE, _VARIABLES = "torch._C._dynamo.eval_frame", "torch._dynamo.variables"
_TRANSLATOR = "torch._dynamo.symbolic_convert.InstructionTranslator"

Unsupported: Any = required("torch._dynamo.exc.Unsupported")
ObservedException: Any = required("torch._dynamo.exc.ObservedException")
Restart: Any = required("torch._dynamo.exc.RestartAnalysis")
SkipFrame: Any = required("torch._dynamo.exc.SkipFrame")
# Dynamo's errors for code that it declines, and for an operator that raises on its examples.
DECLINED = Unsupported, required("torch._dynamo.exc.UserError"), SkipFrame
OperatorFailed: Any = required("torch._dynamo.exc.TorchRuntimeError")

graph_break = required("torch._dynamo.graph_break")
never_trace = required("torch._dynamo.eval_frame.skip_code", lambda _: None)
register_backend = optional("torch._dynamo.register_backend", lambda *_, **__: None)
real_tensors = required("torch._subclasses.fake_tensor.unset_fake_temporarily")
generate_code = required("torch.fx._lazy_graph_module._LazyGraphModule.force_recompile")
divide_checkpoint_options = required(
    "torch._higher_order_ops.wrap.TagActivationCheckpoint.divide_kwargs"
)
# Whether the latest graph is tried first. It returns the setting that it replaces.
set_latest_first = optional(f"{_NATIVE}._set_lru_cache", lambda _: None)

_optimize = required("torch._dynamo.eval_frame.optimize")
# What that gives if the environment has turned Dynamo off.
_TurnedOff = required("torch._dynamo.eval_frame._NullDecorator")
_IS_SUPPORTED = place("torch._dynamo.eval_frame.is_dynamo_supported")
_OptimizedModule = required("torch._dynamo.eval_frame.OptimizedModule")
_CatchErrorsWrapper: Any = required("torch._dynamo.convert_frame.CatchErrorsWrapper")
_compile_lock = required("torch._dynamo.convert_frame.compile_lock")
_is_skipped = required("torch._dynamo.trace_rules.check")
_current_frame = required(f"{_TRANSLATOR}.current_tx")
_ACTIVE_DDP = place("torch.nn.parallel.DistributedDataParallel._active_ddp_module")
_instruction = required("torch._dynamo.bytecode_transformation.create_instruction")
_call_instructions = required("torch._dynamo.bytecode_transformation.create_call_function")

_AttrSource = required("torch._dynamo.source.AttrSource")
_Variable: Any = required(f"{_VARIABLES}.base.VariableTracker")
_VariableBuilder = required(f"{_VARIABLES}.builder.VariableBuilder")
_ConstantVariable = required(f"{_VARIABLES}.constant.ConstantVariable")
_NullVariable = required(f"{_VARIABLES}.misc.NullVariable")
_TensorVariable = required(f"{_VARIABLES}.tensor.TensorVariable")
_TupleVariable = required(f"{_VARIABLES}.lists.TupleVariable")

# What it keeps for each code object.
_graphs_of = required(f"{_NATIVE}._debug_get_cache_entry_list")
_reset_code = required(f"{_NATIVE}.reset_code")
_cleanups = required("torch._dynamo.utils.CleanupManager.instance")
_originals = required("torch._dynamo.utils.orig_code_map")
_resumptions = required("torch._dynamo.resume_execution.ContinueExecutionCache.cache")
_resumed = required("torch._dynamo.resume_execution.ContinueExecutionCache.generated_code_metadata")
required("torch._dynamo.utils.ExactWeakKeyDictionary._remove_id")

# Torch 2.5 keeps the sizes that it has seen on the code.
_pgo, _CodeState = optional("torch._dynamo.pgo"), optional("torch._dynamo.pgo.CodeState")
_HAS_TABLE_OF_SIZES = _CodeState and optional("torch._dynamo.pgo._CODE_STATE", False) is not False

# The callback's result. An older Dynamo takes the guarded code itself.
_if_recent = required if torch.__version__ >= "2.11" else optional
_Verdict = _if_recent("torch._dynamo.types.ConvertFrameReturn", None)
_Strategy = _if_recent(f"{_NATIVE}._FrameExecStrategy", None)
_SKIP = _if_recent(f"{_NATIVE}._FrameAction.SKIP", None)
# One that runs a frame and its callees as they are, and leaves no mark.
UNTRACED_FOR_NOW = (
    _Verdict(_Strategy(_SKIP, _SKIP), apply_to_code=False)
    if _Verdict and _Strategy and _SKIP is not None
    else None
)

_CALLBACKS = [
    optional(f"torch._dynamo.callback.callback_handler.{verb}_{moment}_callback")
    for verb in ("register", "remove")
    for moment in ("start", "end")
]
ANNOUNCES_TRACES = all(_CALLBACKS)

_config = required("torch._dynamo.config")
_patch_config = required("torch._dynamo.config.patch")
RECOMPILE_LIMIT = (
    "recompile_limit"
    if optional("torch._dynamo.config.recompile_limit") is not None
    else place("torch._dynamo.config.cache_size_limit")[1]
)
TOTAL_LIMIT = f"accumulated_{RECOMPILE_LIMIT}"
# The attribute that torch.compiler.disable gives a function.
DISABLED = "_torchdynamo_disable"
# The entry of a checkpointed graph's `meta` that has its context_fn.
CHECKPOINT_CONTEXT = "_checkpoint_context_fn"
_ALLOWS_SIDE_EFFECTS = "unsafe_allow_externally_visible_side_effects"
# Lets a module's integers vary between the calls of one graph.
FREE_NUMBERS = "allow_unspec_int_on_nn_module"
HAS_FREE_NUMBERS = optional(f"torch._dynamo.config.{FREE_NUMBERS}") is not None
# Torch 2.5 would round them to fp32.
HAS_FLOAT_INPUTS = optional("torch._as_tensor_fullprec") is not None

# What tracing.py wraps, each as its owner and its name.
TRACE = place(f"{_TRANSLATOR}.run")
END_OF_GRAPH = place("torch._dynamo.output_graph.OutputGraph.compile_subgraph")
UNSUPPORTED = Unsupported, "__init__"
LITERAL = place(f"{_VARIABLES}.builder.VariableBuilder.wrap_literal")
EXAMPLE_CALL = place("torch._dynamo.utils.run_node")
STORE = place("torch._dynamo.side_effects.SideEffects.store_attr")
SIDE_EFFECT = place("torch._dynamo.side_effects.SideEffects.check_allowed_side_effect")
OPERATOR = place("torch._dynamo.output_graph.OutputGraph.create_proxy")
CHECKPOINT = place(f"{_VARIABLES}.higher_order_ops.CheckpointHigherOrderVariable.call_function")
CALL = place(f"{_TRANSLATOR}Base.call_function")
OUTERMOST_CALL = place(f"{_TRANSLATOR}.call_function")
OBJECT_CALL = place(f"{_VARIABLES}.user_defined.UserDefinedObjectVariable.call_function")
LOGGER_METHOD = place(f"{_VARIABLES}.misc.LoggingLoggerVariable.call_method")
RANDOM_METHOD = place(f"{_VARIABLES}.misc.RandomVariable.call_method")
RANDOM_CLASS = place(f"{_VARIABLES}.misc.RandomClassVariable.call_function")
NUMPY_CALL = place(f"{_VARIABLES}.misc.NumpyVariable.call_function")
FUNCTION_APPLY = place(f"{_VARIABLES}.misc.AutogradFunctionVariable.call_apply")
TENSOR_METHOD = place(f"{_VARIABLES}.tensor.TensorVariable.call_method")
REQUIRES_GRAD = place(f"{_VARIABLES}.tensor.TensorVariable.method_attr_requires_grad")
WRAPPER_CALL = place(f"{_VARIABLES}.functions.WrapperUserFunctionVariable.call_function")

FAILURES_LOGGER = "torch._dynamo.convert_frame"
LOGGERS = (
    "torch._subclasses.fake_tensor",
    *(each for each in [*sys.modules] if each.startswith("torch._dynamo.")),
)


def is_supported() -> bool:
    return bool(getattr(*_IS_SUPPORTED)())


def configured(settings: dict[str, Any]) -> AbstractContextManager[Any]:
    """Without those that this version lacks."""
    known = {name: each for name, each in settings.items() if hasattr(_config, name)}
    return _patch_config(known)  # type: ignore[no-any-return]


def active_ddp() -> nn.parallel.DistributedDataParallel | None:
    """The one whose forward is running."""
    return getattr(*_ACTIVE_DDP)  # type: ignore[no-any-return]


def unwrapped(model: nn.Module) -> nn.Module:
    """The model inside torch.compile's and data parallelism's wrappers."""
    if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return unwrapped(model.module)
    return unwrapped(next(model.children())) if isinstance(model, _OptimizedModule) else model


def root_frame() -> Any:
    """Of the trace under way."""
    try:
        return _current_frame()
    except AttributeError:  # This thread has not traced yet.
        return None


def backend_name() -> str | None:
    """Of the trace under way. Raises AttributeError if this Dynamo does not say."""
    backend = root_frame().output.compiler_fn
    return getattr(backend, "_compiler_name", None) or getattr(backend, "compiler_name", None)


def compiled(function: Any, backend: Callable[..., Any], on_cache_miss: Callable[..., Any]) -> Any:
    """As torch.compile. `on_cache_miss` gets each frame that has no code yet, and what would
    convert it."""

    class Callback(_CatchErrorsWrapper):  # type: ignore[misc]
        def __call__(self, frame: Any, *args: Any) -> Any:
            return on_cache_miss(frame.f_code, partial(super().__call__, frame, *args))

    context = _optimize(backend)
    if not isinstance(context, _TurnedOff):
        context.callback.__class__ = Callback
    return context(function)


def constant(value: object) -> Any:
    return _ConstantVariable.create(value)


def graphs_on(code: CodeType) -> int:
    return len(_graphs_of(code))


def drop_graphs(code: CodeType) -> None:
    """Each is also a global until its generated code goes, which a stored traceback may keep."""
    for entry in _graphs_of(code):
        if entry.code in _cleanups:
            _cleanups._remove_id(id(entry.code))
    _reset_code(code)
    _resumptions._remove_id(id(code))


def resumed_code(code: CodeType) -> CodeType | None:
    """The code that this one continues after a graph break."""
    found = _resumed.get(code)
    return found.code if found else None


def guarded_code(verdict: Any) -> Any:
    """From the callback's result. None if Dynamo made no code."""
    return getattr(verdict, "guarded_code", verdict)


def run_as_it_is(guarded: Any, code: CodeType) -> None:
    """Puts a function's own code under the guards of its trace."""
    # They read globals that would go with the trace's code.
    guarded.code = code.replace(co_consts=(*code.co_consts, guarded.code))
    _originals[guarded.code] = code


@lru_cache(1024)
def verdict_on_shared(code: CodeType) -> Any:
    """The callback's result for code that is not ours. That of torch itself gets the mark that
    any compiler would give it, which spares its later calls the callback."""
    is_never_traced = code.co_name != "forward" and _is_skipped(code)
    return _Verdict() if is_never_traced else UNTRACED_FOR_NOW


@contextmanager
def set_up(settings: dict[str, Any], sizes: dict[Any, Any]) -> Iterator[None]:
    """Dynamo's settings, and its table of the sizes that it has seen at each file and line, are
    for the whole process. Within the block it uses these, and no other thread compiles."""
    with _compile_lock, configured(settings):
        if not (_pgo and _HAS_TABLE_OF_SIZES):
            yield
            return
        shared, _pgo._CODE_STATE = _pgo._CODE_STATE, defaultdict(_CodeState, sizes)
        try:
            yield
        finally:
            sizes.update(_pgo._CODE_STATE)
            _pgo._CODE_STATE = shared


@contextmanager
def around_traces(before: Callable[..., None], after: Callable[..., None]) -> Iterator[None]:
    """Within the block, Dynamo calls these in any thread that traces, if ANNOUNCES_TRACES."""
    add_start, add_end, remove_start, remove_end = _CALLBACKS
    add_start(before)
    add_end(after)
    try:
        yield
    finally:
        with suppress(ValueError):  # Resetting Dynamo has removed them.
            remove_start(before)
            remove_end(after)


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
        _instruction("RESUME", arg=0),
        _instruction("LOAD_CONST", argval=constant),
        _instruction("RETURN_VALUE"),
    )


class _Applied(_Variable):  # type: ignore[misc]
    """A variable that the generated code passes through a function."""

    def __init__(self, function: Callable[[Any], Any], argument: Any) -> None:
        super().__init__()
        self.function, self.argument = function, argument

    def reconstruct(self, codegen: Any) -> None:
        load = _instruction("LOAD_CONST", argval=self.function)
        codegen.add_push_null(lambda: codegen.append_output(load))
        codegen(self.argument)
        codegen.extend_output(_call_instructions(1, False))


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
    callees = [at for at in pair if type(root.stack[at]) is not _NullVariable]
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
    builder = _VariableBuilder(frame, _AttrSource(item.source, name))
    return builder(vars(item.value)[name]).realize()


def are_the_same(first: Any, second: Any) -> bool:
    """Whether two variables are sure to stand for one object, or for equal constants."""
    first, second = first.realize(), second.realize()
    are_constants = isinstance(first, _ConstantVariable) and isinstance(second, _ConstantVariable)
    return first is second or (are_constants and repr(first.value) == repr(second.value))


def example_behind(variable: Any) -> Any:
    """A tensor's example, a constant's value, or a plain tuple of those. Or else the variable."""
    variable = variable.realize()
    if type(variable) is _TupleVariable:
        return tuple(map(example_behind, variable.items))
    if isinstance(variable, _TensorVariable):
        return variable.as_proxy().node.meta["example_value"]
    return variable.value if isinstance(variable, _ConstantVariable) else variable
