"""Runs each page's Python blocks in order, as a reader would in one session."""

import re

import hub
import pytest
import torch
from pages import RECIPES, blocks_of, for_each_page
from torch import nn

import xpufuse

NEEDS_A_GPU = re.compile(r"""["'](cuda|xpu)["':]|\.(cuda|xpu)\b""")


@pytest.fixture
def session(page, offline):
    """What a reader is taken to have already: torch, xpufuse, a model and its optimizer."""
    hub.save_those_named_in("".join(block.content for block in blocks_of(page, "python")), depth=1)
    model = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 4))
    optimizer = torch.optim.AdamW(model.parameters())
    # These undo any switch that an example sets.
    with xpufuse.force_kernels(False), xpufuse.check_finite(False), xpufuse.split_fp32(True):
        yield {"torch": torch, "xpufuse": xpufuse, "model": model, "optimizer": optimizer}


@for_each_page(having=lambda page: page != RECIPES and blocks_of(page, "python"))
@pytest.mark.filterwarnings("error::xpufuse.FallbackWarning")
def test_examples_run(page, session, capsys):
    """A comment that follows a line with print() is what that line must print."""
    if page.name == "optimize.md" and torch.__version__ < "2.6":
        pytest.skip("Dynamo cannot trace the masks of transformers 5")
    left_out = []
    for block in blocks_of(page, "python"):
        # With the page's own line numbers, for a traceback.
        code = compile("\n" * (block.map[0] + 1) + block.content, str(page), "exec")
        if NEEDS_A_GPU.search(block.content):
            left_out.append(block.map[0] + 1)
            continue
        exec(code, session)
        printed = capsys.readouterr().out.splitlines()
        for line in re.findall(r"^print\(.*\n# (.*)", block.content, re.MULTILINE):
            assert line in printed
    if left_out:
        pytest.skip(f"the blocks at lines {left_out} need a GPU; any others ran")
