"""The passes over a captured graph, in their order."""

from functools import partial

from torch.fx import Graph, GraphModule

from xpufuse.fusion import effects
from xpufuse.fusion.checkpoints import restore_checkpoints
from xpufuse.fusion.nodes import replace
from xpufuse.fusion.passes import strides
from xpufuse.fusion.passes.adapters import drop_idle_casts, fuse_adapters, use_quantized_forms
from xpufuse.fusion.passes.attention import fuse_attention
from xpufuse.fusion.passes.casts import narrow_results
from xpufuse.fusion.passes.chains import fuse_lone_chains, fuse_producers
from xpufuse.fusion.passes.embeddings import pool_embeddings
from xpufuse.fusion.passes.formulas import replace_formulas
from xpufuse.fusion.passes.gates import fuse_gated_mlps, fuse_gates
from xpufuse.fusion.passes.layout import convert, convolutions_to_convert
from xpufuse.fusion.passes.losses import fuse_losses
from xpufuse.fusion.passes.multi_head import open_multi_head_attention
from xpufuse.fusion.passes.norms import fuse_norms
from xpufuse.fusion.passes.projections import share_projections
from xpufuse.fusion.passes.rotation import fuse_rotations
from xpufuse.fusion.passes.softmax import fuse_softmaxes
from xpufuse.fusion.passes.steps import dropout_arguments
from xpufuse.fusion.settings import Settings


def rewrite(module: GraphModule, settings: Settings) -> None:
    graph = module.graph
    _drop_idle_dropouts(graph)
    effects.annotate(graph)
    drop_idle_casts(graph)
    effects.name_results_of_in_place(graph)
    replace_formulas(graph)
    has_known_strides = strides.are_known(graph)
    fuse_norms(graph)
    fuse_rotations(graph)
    fuse_softmaxes(graph)
    fuse_attention(graph)
    if not settings.step_in_backward:
        fuse_gates(graph)
    fuse_producers(graph, settings)
    fuse_adapters(graph)
    fuse_gated_mlps(graph)
    share_projections(graph)
    fuse_losses(graph)
    pool_embeddings(graph)
    fuse_lone_chains(graph, settings)
    narrow_results(graph)
    if has_known_strides:
        convolutions, module.meta["layout"] = convolutions_to_convert(graph, settings.channels_last)
        convert(convolutions, changed=strides.hide(graph, convolutions))
    open_multi_head_attention(graph)
    use_quantized_forms(graph)
    restore_checkpoints(module, partial(rewrite, settings=settings))
    module.recompile()


def _drop_idle_dropouts(graph: Graph) -> None:
    for node in list(graph.nodes):
        if (found := dropout_arguments(node)) and found[2] is False:
            replace([node], found[0])
