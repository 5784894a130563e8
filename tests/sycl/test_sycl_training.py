"""Both workloads, with nothing forced: every layer and the optimizer must run on SYCL."""

import json

import pytest

from xpu_bench.cli import main

WORKLOADS = {
    "mlp": (
        "--in-dim 96 --hidden 128 --layers 4 --out-dim 10 --batch-size 32",
        {"linear", "linear_backward", "sgd"},
    ),
    "diffusion": (
        "--img-size 16 --base-ch 16 --batch-size 2",
        {"conv2d", "conv2d_backward", "group_norm", "group_norm_backward", "adam"},
    ),
}


@pytest.mark.parametrize("workload", WORKLOADS)
@pytest.mark.parametrize(
    ("precision", "tolerance"), [("fp32", 1e-4), ("bf16", 3e-2), ("fp16", 5e-3)]
)
def test_losses_follow_stock(tmp_path, monkeypatch, workload, precision, tolerance):
    monkeypatch.chdir(tmp_path)
    sizes, operators = WORKLOADS[workload]

    def train(mode):
        flags = f"--device cpu --precision {precision} --warmup-steps 1 --steps 4 --json out.json"
        with pytest.raises(SystemExit) as stopped:
            main(f"{workload} {sizes} {flags} {mode}".split())
        assert stopped.value.code == 0
        return json.loads((tmp_path / "out.json").read_text())

    stock, fused = train("--no-use-fused"), train("--use-fused")
    assert stock["kernels"] == []
    assert [kernel for kernel in fused["kernels"] if kernel["backend"] != "sycl"] == []
    assert {kernel["implementation"] for kernel in fused["kernels"]} == {"onednn", "fused"}
    assert {kernel["operator"] for kernel in fused["kernels"]} >= operators
    assert len(fused["losses"]) == 5
    assert fused["losses"] == pytest.approx(stock["losses"], rel=tolerance)
