"""The attention kernels against the float64 reference."""

import pytest

from byoc.codegen.gpu import HOPPER, local_gpu
from tests.support.attention import CASES, check
from tests.support.attention_variants import VARIANTS
from tests.support.decoding import COUNTING, DECODING, PAGED, WRITING

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("target", [HOPPER, "sm_80"])
@pytest.mark.parametrize("name", CASES)
def test_values(name, target):
    if not local_gpu().runs(target):
        pytest.skip(f"this card cannot run {target}")
    check(CASES[name], target)


@pytest.mark.parametrize("target", [HOPPER, "sm_80"])
@pytest.mark.parametrize("name", VARIANTS)
def test_variants(name, target):
    if not local_gpu().runs(target):
        pytest.skip(f"this card cannot run {target}")
    sizes = [(2, 300, 333), (3, 9, 4), (1, 1, 1), (2, 0, 5), (1, 700, 520), (36, 257, 256)]
    VARIANTS[name].check(target, [*sizes, (2, 5, 1500)])


@pytest.mark.parametrize("target", [HOPPER, "sm_80"])
@pytest.mark.parametrize("name", DECODING)
def test_decoding(name, target):
    if not local_gpu().runs(target):
        pytest.skip(f"this card cannot run {target}")
    DECODING[name].check(target, [(3, 1, 2051), (3, 1, 18008), (70, 1, 96), (2, 1, 1)])


@pytest.mark.parametrize("name", WRITING)
def test_rotary_and_the_write(name):
    sizes = [(3, 1, 2051), (1, 1, 20000), (70, 1, 96), (2, 1, 1)]
    # On 132 multiprocessors, these get pairs of blocks and blocks of three warps.
    WRITING[name].check(None, [*sizes, (36, 1, 1040), (220, 1, 128)])


def test_a_counter():
    COUNTING.check(None, [(3, 1, 300)])


@pytest.mark.parametrize("name", PAGED)
def test_pages(name):
    PAGED[name].check(None, [(3, 1, 130), (70, 1, 3), (1, 1, 1)])


def test_tf32():
    check(CASES["fp32"], None, tolerance=3e-3, allow_tf32=True)
