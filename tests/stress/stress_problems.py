"""A problem for every operator, large enough to be shared among threads and to use the pool."""

import torch

from xpufuse import optim
from xpufuse.testing.conformance import attention_problems, log_probs, loss_problems, projections
from xpufuse.testing.conformance.batch_norm import batch_norm
from xpufuse.testing.conformance.chains import GATED, pointwise, product
from xpufuse.testing.conformance.formula import Formula
from xpufuse.testing.conformance.harness import evaluate
from xpufuse.testing.conformance.problems import conv2d
from xpufuse.testing.conformance.process import THREADED
from xpufuse.testing.conformance.quantized_problems import Layer, quantized
from xpufuse.testing.conformance.rotary import rotary
from xpufuse.testing.conformance.row_norm import norm
from xpufuse.testing.conformance.softmax import softmax

LENGTHS = [(150, 150), (3, 200), (120, 130)]


def one_step(library, name, **options):
    def change(x, gradient):
        parameter = torch.nn.Parameter(x.clone())
        parameter.grad = gradient
        getattr(library, name)([parameter], lr=0.5, **options).step()
        return parameter.detach() - x

    return change


def optimizer(name, **options):
    shapes = dict.fromkeys(("x", "gradient", "grad"), (300, 301))
    ours, theirs = (one_step(library, name, **options) for library in (optim, torch.optim))
    return Formula(name.lower(), shapes, {}, ours=ours, theirs=theirs)


TRAINED = {
    **{name: each for name, each in THREADED.items() if not each.vendor},
    "conv2d_unfolded": conv2d((3, 8, 40, 41), 60, stride=2),
    "linear_chain": product("linear", (300, 90), (280, 90)).followed_by(*GATED),
    "pointwise": pointwise((300, 280)).followed_by(*GATED),
    "batch_norm": batch_norm((3, 40, 30, 29)),
    "layer_norm": norm("layer_norm", (300, 280)),
    "rms_norm": norm("rms_norm", (300, 280)),
    "softmax": softmax((300, 280), (280,)),
    "rotary": rotary((2, 8, 70, 64), (70, 64)),
    "gated_mlp": projections.gated((300, 70), 280, 60),
    "multi_linear": projections.shared((300, 70), 280, 60),
    "cross_entropy": loss_problems.loss(70, 1100, reduction="none"),
    "head": loss_problems.head((150, 70), 1100, reduction="none", chunk_rows=64),
    "log_probs": log_probs.scored((150, 70), 1100, per_row=2, softcap=9.0, chunk_classes=400),
    "attention": attention_problems.dense((1, 4, 270, 64), key_heads=2, is_causal=True),
    "varlen_attention": attention_problems.varlen(LENGTHS, (4, 2), 64),
    "quantized": quantized((270,), Layer("int4", 280, 192), 19),
}
INFERRED = {
    "paged_attention": attention_problems.paged([(1, 900), (1, 70)], (8, 2), 64),
    "quantized_decoding": quantized((1,), Layer("int4", 1100, 512), None),
    "sgd": optimizer("SGD", momentum=0.9),
    "adam": optimizer("Adam", eps=0.1),
}
PROBLEMS = TRAINED | INFERRED


def needs_of(name):
    return None if name in TRAINED else ()


def results_of(name, tensors):
    return evaluate(PROBLEMS[name].fused, tensors, needs_of(name))
