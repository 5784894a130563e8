"""Denoisers and autoencoders of diffusers."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from benchmarks.survey.architecture import Architecture, Batch

LATENTS, TEXT = (2, 4, 8, 8), (2, 5, 16)
BLOCKS = dict(layers_per_block=1, norm_num_groups=4)
UNET = dict(BLOCKS, in_channels=4, out_channels=4, block_out_channels=(16,))
DIT = dict(num_attention_heads=2, attention_head_dim=16, in_channels=4, out_channels=4)
JOINT = dict(DIT, joint_attention_dim=16, pooled_projection_dim=16)
WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def _noised(name: str, shape: tuple[int, ...] = LATENTS, **others: tuple[int, ...]) -> Batch:
    shapes = {name: shape, "target": shape, **others}
    drawn = {key: torch.randn(each) for key, each in shapes.items()}
    return dict(drawn, timestep=torch.randint(1000, (2,)))


def _flux_batch() -> Batch:
    batch = _noised(
        "hidden_states", (2, 16, 4), encoder_hidden_states=TEXT, pooled_projections=(2, 16)
    )
    places = torch.cartesian_prod(torch.zeros(1), torch.arange(4.0), torch.arange(4.0))
    return dict(batch, timestep=torch.rand(2), img_ids=places, txt_ids=torch.zeros(5, 3))


def _images() -> Batch:
    images = torch.randn(2, 3, 8, 8)
    return dict(sample=images, target=images)


def _checkpoint(model: Any, is_reentrant: bool) -> None:
    def reentrant(module: nn.Module, *args: Any) -> Any:
        return checkpoint(module.__call__, *args, use_reentrant=True)

    model.enable_gradient_checkpointing(reentrant if is_reentrant else None)


def _model(
    family: str,
    name: str,
    batch: Callable[[], Batch],
    sizes: dict[str, Any],
    options: dict[str, Any] | None = None,
) -> Architecture:
    def build() -> nn.Module:
        import diffusers

        return getattr(diffusers, name)(**sizes)

    def run(model: nn.Module, batch: Batch) -> tuple[Tensor, Any]:
        inputs = dict(batch)
        target = inputs.pop("target")
        sample = model(**inputs, **(options or {})).sample
        return F.mse_loss(sample.to(target.dtype), target), sample

    return Architecture("diffusers", family, build, batch, run, _checkpoint)


ARCHITECTURES = {
    "unet": _model(
        "u-net",
        "UNet2DModel",
        lambda: _noised("sample"),
        dict(
            UNET,
            block_out_channels=(16, 16),
            down_block_types=("DownBlock2D",) * 2,
            up_block_types=("UpBlock2D",) * 2,
        ),
    ),
    "conditional_unet": _model(
        "u-net",
        "UNet2DConditionModel",
        lambda: _noised("sample", encoder_hidden_states=TEXT),
        dict(
            UNET,
            down_block_types=("CrossAttnDownBlock2D",),
            mid_block_type=None,
            up_block_types=("UpBlock2D",),
            cross_attention_dim=16,
            attention_head_dim=1,
        ),
    ),
    "dit": _model(
        "latent-dit",
        "DiTTransformer2DModel",
        lambda: dict(_noised("hidden_states"), class_labels=torch.randint(10, (2,))),
        dict(DIT, num_layers=3, sample_size=8, num_embeds_ada_norm=10),
    ),
    "pixart": _model(
        "latent-dit",
        "PixArtTransformer2DModel",
        lambda: _noised("hidden_states", encoder_hidden_states=TEXT),
        dict(DIT, num_layers=1, sample_size=8, cross_attention_dim=32, caption_channels=16),
    ),
    "sd3": _model(
        "latent-dit",
        "SD3Transformer2DModel",
        lambda: _noised("hidden_states", encoder_hidden_states=TEXT, pooled_projections=(2, 16)),
        dict(JOINT, num_layers=2, sample_size=8, caption_projection_dim=32, pos_embed_max_size=4),
    ),
    # In bf16 with torch 2.11, cuDNN's attention gives stock's gradients NaNs.
    "flux": replace(
        _model(
            "latent-dit",
            "FluxTransformer2DModel",
            _flux_batch,
            dict(JOINT, num_layers=1, num_single_layers=1, axes_dims_rope=(4, 6, 6)),
        ),
        for_stock=partial(sdpa_kernel, WITHOUT_CUDNN),
    ),
    "autoencoder_kl": _model(
        "autoencoder",
        "AutoencoderKL",
        _images,
        dict(BLOCKS, block_out_channels=(16,)),
        {"sample_posterior": True},
    ),
}
