"""One kernel of each family compiles for each target that the manual lists."""

import re
from pathlib import Path

import pytest
from tvm.relax import op
from tvm.relax.op import nn

import byoc
from byoc.codegen.toolchain import compilers
from byoc.codegen.toolchain.parallel import run_jobs
from tests.support.graphs import let, module, source_of

MANUAL = (Path(__file__).parents[2] / "docs/api.md").read_text()
TARGETS = re.findall(r"`(sm_\w+)`", "".join(re.findall(r"^\| `sm_[^|]+", MANUAL, re.MULTILINE)))
KINDS = {
    "attention", "conv", "conv_direct", "conv_halo", "conv_phased", "gemm", "pointwise", "reduce",
    "rms_norm", "top_k", "counting_sort",
}  # fmt: skip


def every_family(image, dense, depthwise, grouped, transposed, gamma, w):
    x = nn.conv2d(image, dense, 1, 1, 1, 1, "NHWC", "OHWI")
    x = nn.conv2d(x, depthwise, 1, 1, 1, 64, "NHWC", "HWIO")
    x = nn.conv2d(x, grouped, 1, 1, 1, 8, "NHWC", "OHWI")
    x = nn.conv2d_transpose(x, transposed, 2, data_layout="NHWC", kernel_layout="OHWI")
    heads = let(nn.rms_norm(x, gamma))
    y = op.matmul(nn.attention(heads, heads, heads), w)
    order = op.argsort(op.topk(gamma, 2, ret_type="indices"))
    return nn.softmax(y, 1), op.flip(y, 2), order


def test_the_manual_lists_targets():
    assert {"sm_80", "sm_90a", "sm_120"} < set(TARGETS)


@pytest.mark.parametrize("arch", sorted(set(TARGETS)))
def test_each_family_compiles(arch):
    filters = (64, 3, 3, 64), (3, 3, 1, 64), (64, 3, 3, 8), (64, 2, 2, 64)
    mod = module(every_family, (2, 8, 8, 64), *filters, (64,), (64, 64))
    assert not byoc.explain(mod).left_behind
    kernels = source_of(mod, arch).kernels
    assert {max(filter(name.startswith, KINDS), key=len) for name in kernels} == KINDS
    images = run_jobs([compilers.device_job(kernel.source, arch) for kernel in kernels.values()])
    assert all(name.encode() in i.read_bytes() for name, i in zip(kernels, images, strict=True))
