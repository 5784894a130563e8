"""The device code in the installed library."""

import os
import re
import struct
from collections import defaultdict

import pytest

from xpufuse.runtime.backends.sycl import is_precompiled
from xpufuse.runtime.backends.sycl_library import chosen_build

LIBRARY = chosen_build().library
SPIRV_START = re.compile(rb"\x03\x02\x23\x07\x00[\x00-\x06]\x01\x00")
OP_CAPABILITY, KERNEL, FLOAT64 = 2 << 16 | 17, 6, 10
TILES = {"xmx8": ("dg2", "ats-m150", "arl-h"), "xmx16": ("pvc", "lnl-m", "bmg", "ptl")}
WITHOUT_PRODUCTS = "SplitBeforehand", "Summarize", "MergeSplits"
ARCHIVED = re.compile(rb"64\.([\w.-]+)/ +0 +0 +0 +644 +(\d+) *`\n")


def records_in(binary):
    found = re.findall(rb"- name: +(\S*Launched\S*)\n((?: {4}.*\n)+)", binary)
    return {name.decode(): record.decode() for name, record in found if b"execution_env" in record}


def belongs_on(gpu, kernel):
    if "LaunchedOnTiles" not in kernel:
        return True
    return any(f"{len(tiles)}{tiles}" in kernel and gpu in TILES[tiles] for tiles in TILES)


@pytest.fixture(scope="module")
def kernels():
    """For each GPU, what its binaries record about each of our kernels."""
    data, gpus = LIBRARY.read_bytes(), chosen_build().gpus
    archived = defaultdict(dict)
    for member in ARCHIVED.finditer(data):
        archived[member[1].decode()] |= records_in(data[member.end() :][: int(member[2])])
    # What is compiled for a single GPU is in no archive.
    alone = records_in(data).items()
    alone = [each for each in alone if not any(each[0] in some for some in archived.values())]
    return {
        gpu: archived[gpu]
        | archived[versions[0]]
        | {name: record for name, record in alone if belongs_on(gpu, name)}
        for gpu, versions in gpus.items()
    }


def test_every_gpu_has_every_kernel(kernels):
    wanted = os.environ.get("SYCL_GPUS") or "dg2,ats-m150,pvc,mtl,lnl-m,bmg,arl-h,ptl"
    assert set(kernels) == set(wanted.split(","))
    # The host's side of the library lists the kernels that it launches.
    listed = re.findall(rb"\0(_ZTSN7xpufuse3gpu\w*Launched\w+)(?=\0)", LIBRARY.read_bytes())
    assert listed
    for gpu, built in kernels.items():
        assert set(built) == {name for name in map(bytes.decode, listed) if belongs_on(gpu, name)}


def test_the_kernels_on_tiles_use_the_matrix_units(kernels):
    checked = 0
    for gpu, records in kernels.items():
        for name, record in records.items():
            if "LaunchedOnTiles" in name and not any(each in name for each in WITHOUT_PRODUCTS):
                assert re.search(r"has_dpas: +true", record), f"{gpu}: {name}"
                checked += 1
    assert checked or not {gpu for gpus in TILES.values() for gpu in gpus} & set(kernels)


def test_no_kernel_spills_or_needs_private_memory(kernels):
    assert kernels
    offenders = [
        f"{gpu}: {name} has {size[0]}"
        for gpu, records in kernels.items()
        for name, record in records.items()
        if (size := re.search(r"(spill|private)_size: +\d+", record))
    ]
    assert not offenders, "\n".join(offenders)


def test_buffers_may_exceed_4_gb(kernels):
    """The SPIR-V cannot have the flag, but only an argument that is a pointer would need it."""
    records = [record for each in kernels.values() for record in each.values()]
    assert records
    assert all(re.search(r"has_4gb_buffers: +true", record) for record in records)
    assert not any("arg_bypointer" in record for record in records)


def test_the_portable_code_divides_precisely():
    options = re.findall(rb"\0(-ftarget-register-alloc-mode[^\0]*)", LIBRARY.read_bytes())
    assert options
    assert all(b"-cl-fp32-correctly-rounded-divide-sqrt" in each for each in options)


def test_the_portable_code_has_no_fp64():
    data = LIBRARY.read_bytes()
    modules = [each.start() for each in SPIRV_START.finditer(data)]
    assert modules
    for start in modules:
        # After five words of header, a module lists the capabilities that it needs.
        words = struct.unpack_from("<64I", data, start + 20)
        needs = [b for a, b in zip(words[::2], words[1::2], strict=True) if a == OP_CAPABILITY]
        assert KERNEL in needs
        assert FLOAT64 not in needs


# The numbers of sycl::ext::oneapi::experimental::architecture.
@pytest.mark.skipif(bool(os.environ.get("SYCL_GPUS")), reason="it expects all eight GPUs")
@pytest.mark.parametrize(
    ("architecture", "precompiled"),
    [
        pytest.param(0x30DC00800, True, id="arc_a770"),
        pytest.param(0x30E000500, True, id="arc_a380"),
        pytest.param(0x311C00400, True, id="meteor_lake_h"),
        pytest.param(0x500400400, True, id="arc_b580"),
        pytest.param(0x780400100, True, id="panther_lake_u"),
        pytest.param(0x30F400700, False, id="ponte_vecchio_vg"),
        pytest.param(0x300000000, False, id="tiger_lake"),
        pytest.param(0x03 << 56, False, id="cpu"),
        pytest.param(0x99 << 56, False, id="unknown"),
    ],
)
def test_knows_which_gpus_are_precompiled(architecture, precompiled):
    assert is_precompiled(architecture) == precompiled
