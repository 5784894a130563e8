import pytest

from xpufuse.testing.random_cases import FAMILIES, run_family


# On a GPU, `embedding` is always PyTorch's.
@pytest.mark.parametrize("family", [each for each in FAMILIES if each != "embedding"])
def test_family(target, family):
    run_family(family, target, 40)


@pytest.mark.parametrize("family", [each for each in FAMILIES if "linear" in each])
def test_family_on_tiles(target, tiles, family):
    run_family(family, target, 40)
