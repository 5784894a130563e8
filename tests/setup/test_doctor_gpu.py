"""What the doctor says of a GPU, against a torch that pretends to have one."""

import pytest

IRIS_XE = 0x300C00000


@pytest.fixture(autouse=True)
def _matching_compiler(machine):
    machine.icpx("2025.3.2")


def test_a_working_gpu(machine, doctor):
    machine.torch_with_gpu()
    report, found = doctor("--device=xpu")
    assert (report["backends"]["xpu"]["state"], found) == ("ready", {})
    assert report["backends"]["xpu"]["summary"] == "Some Arc"


@pytest.mark.parametrize(
    ("settings", "codes"),
    [
        ({"has_fp64": False}, {"no-fp64"}),
        ({"torch_targets": ["pvc", "bmg"]}, {"not-precompiled-in-torch"}),
        ({"precompiled": False}, {"not-precompiled"}),
        ({"architecture": IRIS_XE}, {"not-precompiled-in-torch"}),
        (
            {"architecture": 99 << 30, "precompiled": False},
            {"not-precompiled", "not-precompiled-in-torch"},
        ),
    ],
)
def test_limits_are_notes(machine, doctor, settings, codes):
    machine.torch_with_gpu(**settings)
    report, found = doctor("--device=xpu")
    assert (report["healthy"], set(found)) == (True, codes)


@pytest.mark.parametrize(
    ("settings", "code", "fix"),
    [
        ({"kernel_error": "UR error"}, "ur-error", "update libze1"),
        ({"kernel_error": "40 (UR_RESULT_ERROR_OUT_OF_RESOURCES)"}, "ur-error", "close other"),
        ({"kernel_error": "20 (UR_RESULT_ERROR_DEVICE_LOST)"}, "ur-error", "reboot"),
        ({"load_error": "No module named 'xpufuse._sycl'"}, "no-back-end", "make xpu"),
        ({"kernel_error": "could not create an engine"}, "no-opencl-driver", "intel-opencl-icd"),
    ],
)
def test_faults(machine, doctor, settings, code, fix):
    machine.torch_with_gpu(**settings)
    report, found = doctor("--device=xpu")
    assert (report["healthy"], set(found)) == (False, {code})
    assert fix in found[code]["fix"]


def test_an_xpu_torch_without_a_gpu_is_a_fault(machine, doctor, monkeypatch):
    machine.torch_with_gpu(gpus=0)
    monkeypatch.setenv("ZE_AFFINITY_MASK", "7")
    report, found = doctor()
    assert report["backends"]["xpu"]["state"] == "broken"
    assert {"no-device", "device-filter"} <= set(found)


@pytest.mark.parametrize(
    ("objection", "code", "fix"),
    [
        ("did not load: libdnnl.so.3: cannot open shared object", "no-libdnnl", "xpufuse[xpu]"),
        ("did not load: /a/libxpufuse_onednn.so: cannot open shared", "no-libdnnl", "make xpu"),
        ("did not load: libtbb.so.12: cannot open shared object", "no-tbb", "pip install tbb"),
        ("did not load: libsycl.so.9: cannot open shared object", "wrong-onednn", "uninstall"),
        ("cannot use this device: could not create a primitive", "no-opencl-driver", "opencl-icd"),
    ],
)
def test_onednn_is_optional(machine, doctor, objection, code, fix):
    machine.torch_with_gpu(declined={"kernel": f"oneDNN {objection}"})
    report, found = doctor("--device=xpu")
    assert (report["backends"]["xpu"]["state"], set(found)) == ("ready", {code})
    assert fix in found[code]["fix"]


def test_icpx_matters_only_until_the_back_end_is_built(machine, doctor):
    (machine.bin / "icpx").unlink()
    machine.torch_with_gpu()
    assert doctor("--device=xpu")[1] == {}
    machine.torch_with_gpu(load_error="not built", builds=0)
    assert "2025.3" in doctor("--device=xpu")[1]["no-icpx"]["fix"]


def test_the_report_for_a_person(machine, command):
    machine.torch_with_gpu(kernel_error="UR error [bold]", has_fp64=False)
    status, out, _ = command("doctor")
    assert status == 1
    for expected in ("cpu: ready", "xpu: broken (Some Arc)", "UR error [bold]", "note: ", "fix: "):
        assert expected in out
