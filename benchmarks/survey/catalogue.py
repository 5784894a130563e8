"""Every architecture, by name. Each library is imported when its first model is built."""

from benchmarks.survey import diffusers_models, timm_models, transformers_models

ARCHITECTURES = {
    **transformers_models.ARCHITECTURES,
    **timm_models.ARCHITECTURES,
    **diffusers_models.ARCHITECTURES,
}
