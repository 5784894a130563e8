"""Finds LayerNorm and RMSNorm, called or written out, and the sum that comes before them."""

from typing import Any

from torch.fx import Graph, Node

from xpufuse import functional
from xpufuse.graph.effects import is_observable, memory, why_not_delay, writes, written_after
from xpufuse.graph.escapes import needs_gradient, roots_of
from xpufuse.graph.matching import (
    describe,
    is_call,
    is_cast,
    is_float,
    is_last_dim,
    nodes_named,
    operands,
    result_of,
    source_of,
    substitute,
    uncast,
    unpack,
    unwidened,
)
from xpufuse.graph.nodes import (
    arguments,
    example,
    is_number,
    only_reader,
    replace,
    reroute,
    same_shape,
    same_sizes,
)
from xpufuse.graph.passes.borrowing import must_copy
from xpufuse.graph.passes.strides import is_in_order

_ROOTS = {0.5: "sqrt", -0.5: "rsqrt"}


def fuse_norms(graph: Graph) -> None:
    for node in nodes_named(graph, "layer_norm", "rms_norm", "mul", "div"):
        found = _called(node) if is_call(node, "layer_norm", "rms_norm") else _written_out(node)
        if found and (norm := _emit(node, *found)):
            _take_sum(norm)
            _pass_input_on(norm)


def _called(node: Node) -> tuple[str, Node, Any, dict[str, Any]] | None:
    """The operator, its input, its shape and its options."""
    name = "layer_norm" if is_call(node, "layer_norm") else "rms_norm"
    options = {"bias": None, "eps": 1e-5} if name == "layer_norm" else {"eps": None}
    found = arguments(node, input=None, normalized_shape=None, weight=None, **options)
    if not found or not isinstance(found[1], tuple | list):
        return None
    x, shape, *values = found
    given = dict(zip(("weight", *options), values, strict=True))
    # The default for eps goes by the input's dtype.
    return name, x if given["eps"] is None else unwidened(x), shape, given


def _written_out(node: Node) -> tuple[str, Node, Any, dict[str, Any]] | None:
    roots = [(x, _radicand(root, -0.5)) for x, root in operands(node, "mul")]
    roots += [(x, _radicand(root, 0.5)) for x, root in operands(node, "div")]
    for x, radicand in roots:
        shape = tuple(example(x).shape[-1:]) if is_float(x) else ()
        for spread, eps in operands(radicand, "add"):
            if not (shape and isinstance(shape[0], int) and isinstance(eps, float)):
                continue
            if (centred := _without_mean(x)) and centred is _variance_of(spread):
                return "layer_norm", centred, shape, {"eps": eps}
            if _base_of_square(_mean_of(spread)) is unwidened(x):
                return "rms_norm", unwidened(x), shape, {"eps": eps}
    return None


def _radicand(node: Any, exponent: float) -> Any:
    base, power = unpack(uncast(node), "pow", exponent=None)
    return base if power == exponent else source_of(uncast(node), _ROOTS[exponent])


def _mean_of(node: Any) -> Any:
    x, dim, keepdim = unpack(node, "mean", dim=None, keepdim=False)
    return x if is_last_dim(dim, node) and keepdim is True else None


def _base_of_square(node: Any) -> Any:
    base, power = unpack(node, "pow", exponent=None)
    doubled = next((one for one, other in operands(node, "mul") if one is other), None)
    return unwidened(base if power == 2 else doubled or unpack(node, "square")[0])


def _without_mean(node: Any) -> Any:
    """x, if the node is x - mean(x)."""
    x, mean = unpack(node, "sub", other=None)
    return unwidened(x) if is_float(x) and unwidened(_mean_of(mean)) is unwidened(x) else None


def _variance_of(node: Any) -> Any:
    """x, if the node is its biased variance."""
    options = {"unbiased": True, "keepdim": False, "correction": None}
    x, dim, unbiased, keepdim, correction = unpack(node, "var", dim=None, **options)
    if is_last_dim(dim, node) and keepdim is True and (unbiased is False or correction == 0):
        return unwidened(x)
    return _without_mean(_base_of_square(_mean_of(node)))


def _emit(node: Node, name: str, x: Node, shape: Any, options: dict[str, Any]) -> Node | None:
    """Takes as much of the casts, the weight and the bias that follow as it safely can."""
    if not is_float(x) or not (options["eps"] is None or is_number(options["eps"])):
        return None
    ends = [(node, options)]
    while user := only_reader(node):
        weight, bias = (_vector_of(user, step, node, shape) for step in ("mul", "add"))
        if weight and not options.get("weight") and not options.get("bias"):
            options = {**options, "weight": weight}
        elif bias and name == "layer_norm" and not options.get("bias"):
            options = {**options, "bias": bias}
        elif not (is_cast(user) and user.args[0] is node):
            break
        ends.append((node := user, options))
    function = getattr(functional, name)
    for end, given in reversed(ends):
        if norm := substitute(end, name, function, x, shape, **given, dtype=example(end).dtype):
            return norm
    return None


def _vector_of(user: Node, step: str, value: Node, shape: Any) -> Any:
    for first, other in operands(user, step):
        if first is value and other is not value and is_float(other):
            fits = all(isinstance(size, int) for size in shape)
            return unwidened(other) if fits and same_sizes(example(other).shape, shape) else None
    return None


def _take_sum(norm: Node) -> None:
    total: Any = norm.args[0]
    terms = unpack(total, "add", other=None)
    if not all(is_float(each) and same_shape(each, total) for each in terms):
        return
    readers = [each for each in total.users if each is not norm]
    shared = {memory(each) for each in (total, *terms)}
    if (
        is_observable(total)
        or total in norm.kwargs.values()
        or example(total).dtype != (example(terms[0]) + example(terms[1])).dtype
        or why_not_delay([total], norm)
        or any(each < norm for each in readers)
        or shared & written_after(norm)
        or must_copy(norm, total)
        or (readers and not _may_return(norm, total, to=total))
    ):
        return
    norm.update_arg(0, terms[0])
    norm.update_kwarg("residual", terms[1])
    describe(norm, f"add + {norm.meta['producer']}")
    replace([total], _returned_sum(norm, like=total) if readers else norm)


def _pass_input_on(norm: Node) -> None:
    """A skip around the norm starts from its second result, so one pass sums both gradients."""
    x: Any = norm.args[0]
    skips = [each for each in x.users if each > norm and operands(each, "add") and not writes(each)]
    if "residual" in norm.kwargs or memory(x) in written_after(norm):
        return
    skips = [each for each in skips if _may_return(norm, x, to=each)]
    if skips and needs_gradient(x) and is_in_order(example(x)):
        passed = _returned_sum(norm, like=x)
        for skip in skips:
            skip.replace_input_with(x, passed)


def _may_return(norm: Node, value: Node, to: Node) -> bool:
    """Whether the gradient of `to` can reach `value` by way of the norm, and no one can tell."""
    roots = roots_of(norm.graph)
    return needs_gradient(value) == needs_gradient(norm) and roots[to] <= roots[norm]


def _returned_sum(norm: Node, like: Node) -> Node:
    norm.update_kwarg("return_sum", True)
    reroute(norm, through=result_of(norm, 0, like=norm))
    norm.meta["example_value"] = example(norm), example(like)
    return result_of(norm, 1, like=like)
