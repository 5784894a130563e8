"""Gives the skip that leaves a residual block an alias of its own.

Autograd would add the gradients of the block's readers in a pass over three tensors.
"""

from torch.fx import Graph

from xpufuse.graph.effects import memory, written_after
from xpufuse.graph.escapes import is_exposed, needs_gradient
from xpufuse.graph.matching import result_of
from xpufuse.graph.nodes import example, reroute
from xpufuse.ops.norm.batch_norm import forked_batch_norm


def fork_block_ends(graph: Graph) -> None:
    for norm in [node for node in graph.nodes if node.meta.get("producer") == "batch_norm"]:
        is_block_end = [step[0] for step in norm.meta["steps"]] == ["add", "relu"]
        if not (is_block_end and needs_gradient(norm) and len(norm.users) > 1):
            continue
        if is_exposed(norm) or memory(norm) in written_after(norm):
            continue
        skip = max(norm.users)
        reroute(norm, out := result_of(norm, 0, like=norm))
        skip.replace_input_with(out, result_of(norm, 1, like=norm))
        norm.target, norm.meta["example_value"] = forked_batch_norm, (example(norm),) * 2
