"""Image classifiers of timm, with about one block of each of their kinds."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.survey.architecture import Architecture, Batch, Checkpointing

CLASSES = 10
STAGES = dict(depths=(1, 1, 1, 1), dims=(8, 16, 24, 32))
PATCHES = dict(img_size=32, patch_size=16, embed_dim=32, depth=1, num_heads=2)


def _run(model: nn.Module, batch: Batch) -> tuple[Tensor, Any]:
    logits = model(batch["images"])
    wide = logits.to(batch["images"].dtype)
    return F.cross_entropy(wide, batch["labels"]), logits


def _checkpoint(model: Any, is_reentrant: bool) -> None:
    from timm.layers import set_reentrant_ckpt

    set_reentrant_ckpt(is_reentrant)
    model.set_grad_checkpointing()


def _classifier(family: str, build: Callable[[], nn.Module], side: int = 32) -> Architecture:
    def batch() -> Batch:
        return dict(images=torch.randn(4, 3, side, side), labels=torch.randint(CLASSES, (4,)))

    return Architecture("timm", family, build, batch, _run, _checkpoint)


def _named(family: str, name: str, side: int = 32, **sizes: Any) -> Architecture:
    def build() -> nn.Module:
        import timm

        return timm.create_model(name, num_classes=CLASSES, **sizes)

    return _classifier(family, build, side)


def _inverted_residuals(kind: str, blocks: list[str], **options: Any) -> Architecture:
    def build() -> nn.Module:
        from timm.models import efficientnet, mobilenetv3

        model = getattr(efficientnet, kind, None) or getattr(mobilenetv3, kind)
        stages = efficientnet.decode_arch_def([[each] for each in blocks])
        return model(stages, num_classes=CLASSES, stem_size=8, num_features=32, **options)

    return _classifier("convolutional", build, side=16)


def _regnet() -> nn.Module:
    from timm.models.regnet import RegNet, RegNetCfg

    sizes = RegNetCfg(depth=4, w0=8, wa=16, wm=1.5, group_size=8, se_ratio=0.25, stem_width=8)
    return RegNet(sizes, num_classes=CLASSES)


def _mixer() -> nn.Module:
    from timm.models.mlp_mixer import MlpMixer

    return MlpMixer(CLASSES, img_size=32, patch_size=8, embed_dim=32, num_blocks=4)


def _maxvit() -> nn.Module:
    from timm.models.maxxvit import MaxxVit, MaxxVitCfg, MaxxVitTransformerCfg

    attention = MaxxVitTransformerCfg(dim_head=16, window_size=(2, 2), grid_size=(2, 2))
    sizes = MaxxVitCfg((32,), (1,), ("M",), stem_width=8, transformer_cfg=attention)
    return MaxxVit(sizes, img_size=16, num_classes=CLASSES)


ARCHITECTURES = {
    "resnet": _named("convolutional", "test_resnet", 64, stem_width=4, channels=(8, 8, 8, 16)),
    "densenet": _named("convolutional", "densenet121", block_config=(1, 2), growth_rate=8),
    "regnet": _classifier("convolutional", _regnet, side=48),
    "efficientnet": _inverted_residuals(
        "EfficientNet",
        ["ds_r1_k3_s1_c8_se0.25", "er_r1_k3_s2_e2_c16", "ir_r1_k5_s1_e2_c16_se0.25"],
        act_layer=nn.SiLU,
        drop_path_rate=0.2,
        drop_rate=0.1,
    ),
    "mobilenetv3": _inverted_residuals(
        "MobileNetV3",
        ["ds_r1_k3_s1_c8_nre", "ir_r1_k5_s2_e2_c16_se0.25", "cn_r1_k1_s1_c24"],
        act_layer=nn.Hardswish,
    ),
    "nfnet": _named("convolutional", "test_nfnet"),
    "convnext": _named("convolutional", "test_convnext", **STAGES),
    "mambaout": _named("convolutional", "test_mambaout", **STAGES),
    "timm_vit": _named("transformer", "test_vit", **PATCHES | dict(depth=4, drop_path_rate=0.2)),
    "timm_swin": _named(
        "transformer",
        "swin_tiny_patch4_window7_224",
        16,
        img_size=16,
        embed_dim=16,
        depths=(2, 1),
        num_heads=(1, 2),
        window_size=2,
    ),
    # Its blocks take keywords, which a reentrant checkpoint refuses.
    "eva02": replace(
        _named("transformer", "eva02_tiny_patch14_224", **PATCHES),
        checkpointing=(Checkpointing.NONE, Checkpointing.NON_REENTRANT),
    ),
    "cait": _named("transformer", "cait_xxs24_224", **PATCHES, depth_token_only=1),
    "mlp_mixer": _classifier("transformer", _mixer),
    "maxvit": _classifier("hybrid", _maxvit, side=16),
    "xcit": _named("hybrid", "xcit_nano_12_p16_224", **PATCHES, cls_attn_layers=1),
    "pvt_v2": _named(
        "hybrid",
        "pvt_v2_b0",
        16,
        depths=(1, 1),
        embed_dims=(16, 32),
        num_heads=(1, 2),
        sr_ratios=(2, 1),
        mlp_ratios=(2, 2),
    ),
}
