"""For every family, a C function does what its entry point for TVM does."""

import ctypes
import itertools
import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import tvm_ffi
from tvm import relax
from tvm.relax import op
from tvm.relax.dpl import is_op, wildcard
from tvm.relax.op import nn

from byoc.codegen import families, gpu
from byoc.codegen.source import device_jobs
from byoc.codegen.toolchain import compilers
from byoc.codegen.toolchain.parallel import run_jobs
from byoc.compiler import pipeline, standalone
from byoc.compiler.options import Options
from byoc.patterns import Launch, cuda_kernel, register_patterns, scope
from byoc.runner import Runner
from tests.support.cases import linear
from tests.support.graphs import let, module
from tests.support.packed import int8
from tests.support.recording_card import calls, recorded
from tests.support.reference import random_inputs

NO_GARBAGE = ["-O0", "-ftrivial-auto-var-init=zero"]
A, B = wildcard(), wildcard()
# In place, and with a workspace.
MODULO = cuda_kernel(
    "mine.modulo",
    is_op("relax.floor_mod")(A, B),
    {"a": A, "b": B},
    source="""
    extern "C" __global__ void modulo(const int* b, int* a, int* kept, int64_t n) {
      const int64_t i = blockIdx.x * int64_t(blockDim.x) + threadIdx.x;
      if (i < n) kept[i] = b[i] | 1, a[i] %= kept[i];
    }""",
    reference=lambda a, b: np.fmod(a, b | 1),
    launch=lambda out, a, b: Launch(
        out.elements, [out.elements], workspaces=[("int32", out.shape)]
    ),
    updates="a",
)
SHAPES = {
    "image": (2, 8, 8, 64), "filters": (64, 3, 3, 64), "gamma": (64,), "w": (64, 64),
    "q": (2, 1, 4, 64), "k": (2, "m", 4, 64), "x": (96, 64), "experts": (4, 64, 64),
    "ends": (4, "int32"), "a": ("n", "m*2", "int32"), "b": ("n", "m*2", "int32"),
}  # fmt: skip


def every_family(image, filters, gamma, w, q, k, x, experts, ends, a, b):
    heads = let(nn.rms_norm(nn.conv2d(image, filters, 1, 1, 1, 1, "NHWC", "OHWI"), gamma))
    packed = int8(np.random.default_rng(0), 64, 64, "float16")
    groups = op.bucketize(op.arange(0, 96, 1, "int32"), ends, right=True)
    grouped = op.matmul(op.reshape(x, [96, 1, 64]), op.take(experts, groups, 0, "clip"))
    return (
        nn.softmax(op.matmul(nn.attention(heads, heads, heads), w), 1),
        nn.attention(q, k, k),
        linear(x, let(packed.build(*map(relax.const, packed.arrays)))),
        op.reshape(grouped, [96, 64]),
        op.floor_mod(a, b),
        op.topk(x, 2, ret_type="indices"),
        op.argsort(op.clip(ends, 0, 63)),
    )


def built_folder(where, arch, *flags):
    """The kernels come from the cache, so make only compiles the host's code."""
    with scope():
        register_patterns([MODULO])
        mod, options = module(every_family, *SHAPES.values()), Options(arch)
    for path, text in standalone.files(mod, options, "all").items():
        (where / path).parent.mkdir(parents=True, exist_ok=True)
        (where / path).write_text(text, "utf-8")
    parts = pipeline.partitioned(mod, options)
    library = families.generate(parts.specs(), options.settings())
    images = run_jobs(device_jobs(library.kernels.values(), arch))
    for name, image in zip(library.kernels, images, strict=True):
        shutil.copy(image, where / f"{name}.fatbin")
    subprocess.run(["make", "-C", where, *flags], check=True, capture_output=True)
    return parts, options


def c_calls(symbol, spec, sizes, with_spare, in_place):
    """Two statements, one through each interface. A tensor lies at an address of its own."""
    tensors = dict(sorted(spec.arguments().items()))
    at = {position: f"AT({position})" for position in tensors}
    if in_place:
        pairs = ((spec.tensors[o], spec.tensors[i]) for o, i in spec.in_place().items())
        at |= {output.argument: at[source.argument] for output, source in pairs}

    def tensor(address, dtype, shape):
        kind, listed = tvm_ffi.dtype(dtype), ", ".join(map(str, [*shape, 0]))
        return f"TENSOR({address}, {kind.type_code}, {kind.bits}, {len(shape)}, {listed})"

    packed = ["{0}"] * spec.argument_count
    for position, t in tensors.items():
        packed[position] = tensor(at[position], t.dtype, t.sizes(sizes))
    raw = list(at.values())
    if spec.spare_bytes():
        raw.append("AT(99)" if with_spare else "NULL")
        packed += [tensor("AT(99)", "uint8", [spec.spare_bytes()])] * with_spare
    return (
        f"if (all_{symbol}({', '.join([*raw, *map(str, sizes)])}, 1, stream)) return 1;",
        f"PACKED({symbol}, {len(packed)}, {', '.join(packed)});",
    )


PROGRAM = """
#include <cuda.h>
#include <tvm/ffi/extra/c_env_api.h>
#include "all_kernels.h"
#define AT(n) ((char*)0x110000000000 + ((long)(n) << 30))
#define TENSOR(data, code, bits, rank, ...) {.type_index = kTVMFFIDLTensorPtr, .v_ptr = \\
    &(DLTensor){data, {kDLCUDA, 1}, rank, {code, bits, 1}, (int64_t[]){__VA_ARGS__}}}
#define PACKED(name, count, ...) int __tvm_ffi_##name(void*, TVMFFIAny*, int, void*); \\
    if (__tvm_ffi_##name(NULL, (TVMFFIAny[]){__VA_ARGS__}, count, NULL)) return 2
int main(int count, char** arguments) {
  CUstream stream = CU_STREAM_PER_THREAD;
  if (arguments[1][0] == 'c') { %s } else { TVMFFIEnvSetStream(kDLCUDA, 1, stream, NULL); %s }
}
"""


def test_each_family_launches_the_same_through_both_interfaces(tmp_path):
    cxx = compilers.find_cxx()
    if subprocess.run(
        [cxx, *NO_GARBAGE, "-E", "-xc++", os.devnull], capture_output=True
    ).returncode:
        pytest.skip("this compiler cannot clear the padding of kernels' parameters")
    parts, _ = built_folder(tmp_path, gpu.HOPPER, f"CXXFLAGS={' '.join(NO_GARBAGE)}")
    specs = parts.specs()
    found = {re.search(r"codegen\.(\w+)", type(spec).__module__)[1] for spec in specs.values()}
    assert found == set(families.BUILT_IN) - {"collective"}
    statements = [
        c_calls(symbol, spec, [first + 7 * n for n in range(len(spec.symbol_sources()))], *flags)
        for symbol, spec in specs.items()
        for first, *flags in [(3, False, False), (5000, True, True), (5000, False, False)]
    ]
    (tmp_path / "both.c").write_text(PROGRAM % tuple(map("\n".join, zip(*statements, strict=True))))
    ffi, cuda = Path(tvm_ffi.libinfo.find_libtvm_ffi()), compilers.find_nvcc().include_dir
    includes = ["-I.", f"-I{cuda}", f"-I{compilers.ffi_include_dir()}"]
    linked = ["-L.", "-lall_kernels", "-lfor_tvm", ffi, f"-Wl,-rpath,$ORIGIN:{ffi.parent}"]
    for_tvm = [*compilers.HOST_FLAGS, *NO_GARBAGE, "-shared", "regions.cc", "-o", "libfor_tvm.so"]
    subprocess.run([cxx, *includes, *for_tvm], cwd=tmp_path, check=True)
    subprocess.run(["cc", *includes, "both.c", *linked], cwd=tmp_path, check=True)
    raw, packed = (recorded([tmp_path / "a.out", way], cards=(80, 90)) for way in ("c", "tvm"))
    launches = calls(raw, "launch")
    assert len(launches) >= len(statements)
    assert {(launch["card"], launch["stream"]) for launch in launches} == {(1, 2)}
    assert len(calls(raw, "copy")) == 2 and len(calls(raw, "allocate")) >= 3
    assert raw == packed


@pytest.mark.gpu
@pytest.mark.parametrize("arch", ["sm_90a", "sm_80"])
def test_each_family_gives_the_same_values_through_both_interfaces(arch, tmp_path):
    """The second run of the model has the C functions in the place of its regions."""
    if not gpu.local_gpu().runs(arch):
        pytest.skip(f"this card does not run {arch}")
    parts, options = built_folder(tmp_path, arch)
    library, specs = ctypes.CDLL(str(tmp_path / "liball_kernels.so")), parts.specs()
    library.all_last_error.restype = ctypes.c_char_p
    inputs = random_inputs(module(every_family, *SHAPES.values()), {"m": 3000, "n": 7})
    inputs[list(SHAPES).index("ends")] = np.array([10, 10, 50, 96], "int32")
    runner, called = Runner(pipeline.built(parts, options)), set()

    def through_c(_callee, name, before, _result, *args):
        if not (before and (spec := specs.get(name))):
            return 0
        positions = itertools.chain(sorted(spec.arguments()), range(spec.argument_count, len(args)))
        pointers = [ctypes.c_void_p(args[at].data_ptr()) for at in positions]
        sizes = [
            ctypes.c_int64(args[at].shape[axis] // by) for at, axis, by in spec.symbol_sources()
        ]
        status = library[f"all_{name}"](*pointers, *sizes, runner.device.index, None)
        assert status == 0, library.all_last_error()
        called.add(name)
        return 1

    wanted = runner(*inputs)
    runner(
        *(np.zeros_like(array) for array in inputs)
    )  # or the pool's memory would be right already
    runner.vm.set_instrument(through_c)
    for got, right in zip(runner(*inputs), wanted, strict=True):
        np.testing.assert_array_equal(got, right)
    assert called == set(specs)
