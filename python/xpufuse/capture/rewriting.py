"""The passes over a captured graph, in their order."""

from functools import cache, partial

from torch.fx import Graph, GraphModule

from xpufuse import functional
from xpufuse.capture.aliasing import AliasGuard, needs_guard
from xpufuse.capture.checkpoints import restore_checkpoints
from xpufuse.capture.losses.lazy_logits import LazyLogits
from xpufuse.graph import effects, escapes
from xpufuse.graph.matching import is_cast
from xpufuse.graph.nodes import dropout_arguments, example, replace
from xpufuse.graph.passes import strides
from xpufuse.graph.passes.adapters import fuse_adapters, use_quantized_forms
from xpufuse.graph.passes.attention import fuse_attention
from xpufuse.graph.passes.borrowing import copy_borrowed, name_exposed_tensors
from xpufuse.graph.passes.casts import drop_widenings, narrow_results
from xpufuse.graph.passes.chains import fuse_lone_chains, fuse_producers
from xpufuse.graph.passes.embeddings import pool_embeddings
from xpufuse.graph.passes.folding import scaled_by_norm
from xpufuse.graph.passes.forks import fork_block_ends
from xpufuse.graph.passes.formulas import replace_formulas
from xpufuse.graph.passes.gates import fuse_gated_mlps, fuse_gates
from xpufuse.graph.passes.layout import convert, convolutions_to_convert
from xpufuse.graph.passes.losses import fuse_losses
from xpufuse.graph.passes.multi_head import open_multi_head_attention
from xpufuse.graph.passes.norms import fuse_norms
from xpufuse.graph.passes.projections import share_projections
from xpufuse.graph.passes.rotation import fuse_rotations
from xpufuse.graph.passes.softmax import fuse_softmaxes
from xpufuse.graph.settings import Settings
from xpufuse.optim import in_backward


def rewrite(module: GraphModule, settings: Settings, inputs_may_alias: bool = False) -> None:
    if module.meta.get("is_rewritten"):  # A checkpoint's body also serves the guard's fallback.
        return
    module.meta["is_rewritten"] = True
    graph = module.graph
    effects.annotate(graph, inputs_may_alias)
    if not inputs_may_alias and needs_guard(graph):
        fallback = partial(_for_aliased_inputs, module, _copy_of(graph), settings)
        module.meta["guard"] = AliasGuard(graph, cache(fallback))
    if effects.can_be_followed(graph):
        _run_passes(module, settings)
    restore_checkpoints(module, partial(rewrite, settings=settings))
    module.recompile()


def _run_passes(module: GraphModule, settings: Settings) -> None:
    graph = module.graph
    _drop_idle_nodes(graph)
    effects.name_results_of_in_place(graph)
    escapes.annotate(graph)
    drop_widenings(graph)
    written = len(graph.nodes)
    replace_formulas(graph)
    is_misjudged = strides.mark_unknown(graph)
    fuse_norms(graph)
    fuse_rotations(graph)
    fuse_attention(graph)
    fuse_softmaxes(graph)
    has_formulas = len(graph.nodes) < written
    if not settings.step_in_backward:
        fuse_gates(graph)
    fuse_producers(graph, settings)
    for node in graph.nodes if settings.step_in_backward else ():
        if node.target is functional.linear:
            node.target = in_backward.linear
    fuse_adapters(graph)
    fuse_gated_mlps(graph)
    share_projections(graph)
    fuse_losses(graph, LazyLogits.linear, settings.keep_logits)
    pool_embeddings(graph)
    fuse_lone_chains(graph)
    narrow_results(graph)
    copy_borrowed(graph)
    layout = False if is_misjudged else settings.channels_last
    convolutions, module.meta["layout"] = convolutions_to_convert(graph, layout)
    has_folded_norm = any(node.target is scaled_by_norm for node in graph.nodes)
    module.meta["gains_without_kernels"] = has_formulas or has_folded_norm or bool(convolutions)
    convert(convolutions, changed=strides.hide(graph, convolutions))
    open_multi_head_attention(graph)
    use_quantized_forms(graph)
    fork_block_ends(graph)
    name_exposed_tensors(graph)


def _for_aliased_inputs(owner: GraphModule, graph: Graph, settings: Settings) -> GraphModule:
    module = GraphModule(owner, _copy_of(graph))
    rewrite(module, settings, inputs_may_alias=True)
    return module


def _copy_of(graph: Graph) -> Graph:
    """With Dynamo's examples, and none of our notes."""
    copy = Graph()
    copy.output(copy.graph_copy(graph, {}))
    for node in copy.nodes:
        node.meta = {"example_value": example(node)}
    return copy


def _drop_idle_nodes(graph: Graph) -> None:
    """PEFT ends each layer with an idle cast, which would stand between it and its epilogue."""
    for node in list(graph.nodes):
        is_idle_dropout = (found := dropout_arguments(node)) and found[2] is False
        is_plain_cast = is_cast(node) and "memory_format" not in node.kwargs
        if is_idle_dropout or (is_plain_cast and example(node) is example(node.args[0])):
            replace([node], node.all_input_nodes[0])
