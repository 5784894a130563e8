"""The gradient check passes what is right, and catches one wrong parameter among many."""

import pytest

import xpufuse
from xpu_bench.core.compare.gradients import check_gradients
from xpu_bench.core.modes import FUSED
from xpu_bench.core.options import DeviceType, Precision, RunOptions
from xpu_bench.models.options import DiffusionOptions, MlpOptions

MLP = MlpOptions(in_dim=32, hidden=64, layers=20, out_dim=10)
# With one channel in a group, GroupNorm cancels the bias before it: that gradient is zero.
UNET = DiffusionOptions(img_size=8, base_ch=8)

every_precision = pytest.mark.parametrize("precision", list(Precision))


def load(options, precision):
    return options.load(RunOptions(DeviceType.CPU, precision, batch_size=4))


def failures(workload):
    with xpufuse.force_kernels():
        return {check.parameter for check in check_gradients(workload, FUSED) if not check.passed}


@every_precision
@pytest.mark.parametrize(
    ("options", "names"),
    [
        (MLP, ("layers.0.bias", "layers.7.weight", "head.bias")),
        (UNET, ("down1.time1.bias", "middle.conv2.weight", "up2.norm1.weight")),
    ],
    ids=["mlp", "diffusion"],
)
def test_only_the_wrong_gradients_fail(monkeypatch, options, names, precision):
    workload = load(options, precision)
    assert failures(workload) == set()

    missing, scaled, not_finite = names
    factor = {Precision.FP32: 1.001, Precision.FP16: 1.03, Precision.BF16: 1.25}[precision]
    build_healthy = workload.build_model

    def build_faulty(fused):
        model = build_healthy(fused)
        if fused:
            model.get_parameter(missing).requires_grad_(False)
            model.get_parameter(scaled).register_hook(lambda gradient: gradient * factor)
            model.get_parameter(not_finite).register_hook(lambda gradient: gradient / 0)
        return model

    monkeypatch.setattr(workload, "build_model", build_faulty)
    assert failures(workload) == set(names)


def test_a_zero_gradient_passes_on_rounding_noise_alone():
    checks = {
        check.parameter: check for check in check_gradients(load(UNET, Precision.FP32), FUSED)
    }
    bias, weight = checks["down1.conv1.bias"], checks["down1.conv1.weight"]
    assert bias.norm < 1e-5 * weight.norm
    assert bias.passed
    assert bias.allowed < 1e-4 * weight.norm
