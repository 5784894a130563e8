"""The `diffusion` workload: a U-Net learns, with AdamW, the noise that was added to an image."""

from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from xpu_bench.core.images import Shuffler, find_images, load_images
from xpu_bench.core.options import RunOptions
from xpu_bench.core.workload import Batch, Network, OptimizerSpec, Workload
from xpu_bench.models.options import DiffusionOptions
from xpu_bench.models.unet import FusedUNetTiny, UNetTiny

IMAGE_STREAM, NOISE_STREAM = 0, 1


class Diffusion(Workload):
    name = "diffusion"
    fused_paths = ("Conv2d", "Conv2d+SiLU", "GroupNorm+SiLU", "Linear+SiLU", "AdamW")

    def __init__(self, options: DiffusionOptions, run: RunOptions) -> None:
        super().__init__(run)
        self.options = options
        self.image_shape = (options.in_ch, options.img_size, options.img_size)

        # The share of an image's variance that is left at each timestep ("alpha bar").
        betas = torch.linspace(1e-4, 0.02, options.timesteps, dtype=torch.float64)
        self.signal_share = torch.cumprod(1 - betas, dim=0).float().to(self.device)

        self._folder: Tensor | None = None
        if run.data is not None:
            self._folder = load_images(find_images(run.data), options.img_size, options.in_ch)
            self.dataset_size = len(self._folder)
        self._shuffler = Shuffler(self.dataset_size, self.batch_size, run.seed)

    def shape(self) -> dict[str, Any]:
        return asdict(self.options)

    def build_model(self, fused: bool) -> nn.Module:
        return (FusedUNetTiny if fused else UNetTiny)(self.options.in_ch, self.options.widths())

    def optimizer(self) -> OptimizerSpec:
        return OptimizerSpec("AdamW", {"lr": self.run.lr or 2e-4}, states_per_parameter=2)

    def batch(self, step: int) -> Batch:
        images = self._images(step)
        generator = self.generator(NOISE_STREAM, step)
        noise = torch.empty_like(images).normal_(generator=generator)
        timesteps = torch.randint(
            self.options.timesteps, (self.batch_size,), generator=generator, device=self.device
        )
        share = self.signal_share[timesteps].view(-1, 1, 1, 1)
        return share.sqrt() * images + (1 - share).sqrt() * noise, timesteps, noise

    def meta_batch(self) -> Batch:
        images = torch.empty(self.batch_size, *self.image_shape, device="meta")
        timesteps = torch.empty(self.batch_size, dtype=torch.long, device="meta")
        return images, timesteps, torch.empty_like(images)

    def loss(self, model: Network, *batch: Tensor) -> Tensor:
        noisy_images, timesteps, noise = batch
        return functional.mse_loss(model(noisy_images, timesteps), noise)

    def _images(self, step: int) -> Tensor:
        """Clean images in [-1, 1]. Synthetic ones are smooth blends of a few random colours."""
        if self._folder is not None:
            return self._folder[self._shuffler.rows_of(step)].to(self.device) / 127.5 - 1
        generator = self.generator(IMAGE_STREAM, step % self.steps_per_epoch)
        colours = torch.empty(self.batch_size, self.options.in_ch, 4, 4, device=self.device)
        colours.uniform_(-1, 1, generator=generator)
        images: Tensor = functional.interpolate(colours, self.image_shape[1:], mode="bilinear")
        return images
