"""What TVM compiles. These modules skip the partitioner, as if no region could take anything."""

import re

import numpy as np
import pytest
import tvm
from scipy.special import softmax
from tvm import relax
from tvm.relax import op

import byoc
from byoc.codegen.toolchain import compilers
from byoc.compiler.options import resolve_target
from byoc.compiler.signature import with_signature
from byoc.remainder import device_code, pipeline, tvm_kernels
from byoc.remainder.launches import PLAIN_PIPELINE
from byoc.runner import Runner
from tests.support.devices import both_targets
from tests.support.graphs import cuda_of, let, module, operators
from tests.support.reference import assert_close, interpret, random_inputs


def runner(mod, target):
    arch = resolve_target(target)
    return Runner(tvm_kernels.build(with_signature(mod, arch), arch))


def launches(mod):
    kernels = pipeline.to_kernels(mod, tvm_kernels.cuda_target("sm_80"))
    return operators(kernels["main"]).count("call_tir")


def products(*args):
    return tuple(op.nn.relu(op.matmul(a, w)) for a, w in zip(args[::2], args[1::2], strict=True))


# The rows of each operand allow copies of 16, 4 and 8 bytes, and of none.
PAIRS = [(100, 72), (72, 50), (2, 1, "m", 68), (3, 68, 67)]


def test_matmuls_copy_4_8_and_16_bytes_asynchronously():
    source = cuda_of(module(products, *PAIRS))
    ptx = compilers.ptx(device_code.INCLUDE + source, "sm_80")
    copies = re.findall(r"cp\.async\.(c[ag])\.shared\.global \[.*\], (\d+);", ptx)
    assert set(copies) == {("ca", "4"), ("ca", "8"), ("cg", "16")}
    assert "cp.async.wait_group 1" in ptx
    # The helpers' own offset is an `int`, so it is added to the pointer ahead of them.
    calls = re.findall(r"^ +ptx_cp_async.*", source, re.MULTILINE)
    assert calls and all(re.search(r"\(char\*\).*, 0[,)]", call) for call in calls)


def test_asynchronous_copies_can_be_turned_off():
    with tvm.transform.PassContext(config={"tirx.use_async_copy": False}):
        source = cuda_of(module(products, *PAIRS[:2]))
    assert "__shared__" in source and "cp.async" not in source


@both_targets
@pytest.mark.parametrize(
    ("dtype", "shapes"),
    [
        ("float16", [*PAIRS, (70, 4096), (4096, 8)]),
        ("bfloat16", [("m", "k"), ("k", 24), (1, 80), (80, 30)]),
        ("float32", [(1100, 130), (130, 64), ("m", "k"), ("k", "m"), (5, 8), (8, 3)]),
        ("int32", [(65, 40), (40, 33)]),
    ],
)
def test_matmul_values(dtype, shapes, target):
    mod = module(products, *shapes, dtype=dtype)
    run = runner(mod, target)
    for sizes in ({"m": 3, "k": 5}, {"m": 130, "k": 100}):
        arrays = random_inputs(mod, sizes)
        for got, wanted in zip(run(*arrays), interpret(mod, arrays, sizes), strict=True):
            assert_close(got, wanted)


def rotary(x, cos, sin):
    x = let(op.permute_dims(x, [0, 2, 1, 3]))
    low, high = (op.strided_slice(x, [3], [start], [start + 16]) for start in (0, 16))
    return x * cos + op.concat([op.negative(high), low], -1) * sin


ROTARY = module(rotary, (2, "n", 3, 32), ("n", 32), ("n", 32), dtype="bfloat16")


def embedding(tokens, table, places):
    return op.take(table, tokens, 0, mode="nan") + places


def pooled(x):
    return op.nn.max_pool2d(x, 3, 2, 1, layout="NHWC")


@pytest.mark.parametrize(
    "mod",
    [
        ROTARY,
        module(embedding, (2, 5, "int64"), (9, 64), (5, 64), dtype="bfloat16"),
        module(pooled, (2, 9, 9, 16)),
    ],
    ids=["rotary", "embedding", "pooling"],
)
def test_one_kernel_moves_16_bytes_at_a_time(mod):
    assert launches(mod) == 1
    body = cuda_of(mod, "sm_90a").rpartition("__global__")[2]
    assert "*(uint4*)" in body and "for (" not in body


@both_targets
def test_rotary_values(target):
    x, cos, sin = arrays = random_inputs(ROTARY, {"n": 7})
    x = x.astype("float64").transpose(0, 2, 1, 3)
    wanted = x * cos.astype("float64") + np.concatenate([-x[..., 16:], x[..., :16]], -1) * sin
    assert_close(runner(ROTARY, target)(*arrays)[0], wanted)


@both_targets
def test_pooling_values(target):
    mod = module(pooled, (2, 9, 8, 16))
    x = -np.abs(random_inputs(mod, {})[0])
    padded = np.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)], constant_values=-np.inf)
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (1, 2))[:, ::2, ::2]
    np.testing.assert_array_equal(runner(mod, target)(x)[0], windows.max((-2, -1)))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_layers_that_no_region_takes_compile_for_the_gpu(dtype):
    def body(x, w):
        return (
            op.nn.relu(op.nn.conv2d(x, w, groups=2, padding=1)),
            op.nn.conv2d_transpose(x, w, strides=2),
            op.nn.avg_pool2d(x, 5),
            op.nn.gelu(op.nn.softmax(op.maximum(x, relax.const(-np.inf, dtype)))),
        )

    source = cuda_of(module(body, (2, 8, 9, 9), (8, 4, 3, 3), dtype=dtype))
    assert all(name in source for name in ("conv2d", "avg_pool2d", "softmax"))


@both_targets
def test_scans_and_sorts(target):
    def body(x):
        counts = op.cumsum(op.astype(x > relax.const(0.0), "int64"), 0)
        return op.cumsum(x, 1), counts, op.sort(x), op.argsort(x), op.argmax(x, 1)

    mod = module(body, ("n", "m"), dtype="float32")
    run = runner(mod, target)
    for sizes in ({"n": 3, "m": 6}, {"n": 9, "m": 1300}):
        (x,) = random_inputs(mod, sizes)
        wanted = x.astype(float).cumsum(1), (x > 0).cumsum(0), np.sort(x), x.argsort(), x.argmax(1)
        for got, exact in zip(run(x), wanted, strict=True):
            assert_close(got, exact)


def test_no_kernel_allocates_for_itself():
    def body(x, y):
        return op.cumsum(x, 1), op.nn.avg_pool2d(y, 3, 1, 1)

    built = tvm_kernels.build(module(body, ("b", "n", 5), ("n*2", 4, 9, 9)), "sm_80")
    (host,) = (part for part in built.mod.imports if part.kind != "static_library")
    assert "cumsum" in host.inspect_source() and "AllocWorkspace" not in host.inspect_source()


def test_an_empty_grid_is_not_launched():
    # Each block is full, so the kernel has no guard of its own.
    target = tvm_kernels.cuda_target("sm_80")
    kernels = pipeline.to_kernels(module(lambda x: x + x, ("n", 2048)), target)
    kernel = kernels["add"].with_attrs({"global_symbol": "add", "target": target})
    lowered = tvm.tirx.get_tir_pipeline(PLAIN_PIPELINE)[0](tvm.IRModule({"add": kernel}))
    assert re.search(r"if n > .*0.*:\n.*add_kernel", lowered["add"].script())


@both_targets
def test_an_empty_batch(target):
    mod = module(lambda x: (x + x, op.nn.softmax(x), op.sum(x, 0)), ("n", 2048))
    doubled, softened, sums = runner(mod, target)(np.zeros((0, 2048), "float16"))
    assert doubled.shape == softened.shape == (0, 2048) and not sums.any()


def test_names_do_not_become_code():
    text = 'a "b" */ \n<script> é'
    sizes = [tvm.ir.Var(name, "int64") for name in (text, "float")]
    x, builder = relax.Var(text, relax.TensorType(sizes, "float32")), relax.BlockBuilder()
    with builder.function("main", [x]):
        with builder.dataflow():
            y = builder.emit(op.nn.softmax(x), "1 " + text)
            result = builder.emit_output(op.exp(y) + x)
        builder.emit_func_output(result)
    assert "<script>" not in cuda_of(builder.get())
    run, array = runner(builder.get(), "cpu"), np.ones((2, 4), "float32")
    assert run.parameters()[0].name == text
    np.testing.assert_allclose(run(array)[0], np.exp(array / 4) + 1, 1e-6)


def test_every_kernel_that_may_start_early_waits():
    source = cuda_of(module(lambda x: (op.exp(x), op.sum(x, 1)), (4, 64)), "sm_90a")
    kernels = compilers.ptx(device_code.INCLUDE + source, "sm_90a").split(".entry")[1:]
    assert len(kernels) > 1
    for kernel in kernels:
        assert kernel.index("griddepcontrol.wait") < kernel.index("ld.global")
        assert "ld.global.nc" not in kernel


def test_a_reshape_between_regions_or_at_the_end_is_no_kernel():
    def body(x):
        outside = relax.call_dps_packed("outside", [op.reshape(x, (24,))], x.ty)
        return op.expand_dims(outside, 0)

    assert launches(module(body, (4, 6))) == 0


def test_tensors_share_an_arena_only_while_they_are_dead():
    def body(x):
        kept = y = let(op.nn.softmax(x))
        for _ in range(8):
            y = let(relax.call_dps_packed("test.double", [y], y.ty))
            y = let(op.nn.softmax(op.reshape(y, (64, 32))))
            y = let(op.reshape(y, (32, 64)))
        return y + kept

    asked, mod = [], module(body, (32, 64), dtype="float32")

    @tvm.register_global_func("test.allocate", override=True)
    def allocate(shape):
        asked.append(shape[0])
        return tvm.runtime.tensor(np.full(shape[0], 255, "uint8"))

    @tvm.register_global_func("test.double", override=True)
    def double(tensor, result):
        result.copyfrom(2 * tensor.numpy())

    arrays = random_inputs(mod, {})
    (got,) = Runner(byoc.compile(mod, "cpu", allocator="test.allocate"))(*arrays)
    wanted = kept = softmax(arrays[0], -1)
    for _ in range(8):
        wanted = softmax(2 * wanted.reshape(64, 32), -1).reshape(32, 64)
    assert_close(got, wanted + kept)
    assert asked == [3 * got.nbytes, got.nbytes]


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [48, "n"])
def test_a_cuda_graph_keeps_its_memory_to_itself(rows):
    def body(x, w):
        return op.nn.softmax(op.matmul(op.nn.softmax(x), op.exp(w)))

    mod = module(body, (rows, 64), (64, 64), dtype="float32")
    mod["main"] = mod["main"].with_attr("num_input", 1)
    executable, (x, w) = byoc.compile(mod), random_inputs(mod, {"n": 48})
    tensors = [tvm.runtime.tensor(array, tvm.cuda()) for array in (x, w)]
    graph = byoc.CudaGraph(executable, *tensors)
    vm = relax.VirtualMachine(executable, tvm.cuda())
    others = [vm["main"](*tensors) for _ in range(6)]
    tensors[0].copyfrom(2 * x)
    assert_close(graph.replay().numpy(), interpret(mod, [2 * x, w], {})[0])
    for other in others:
        assert_close(other.numpy(), interpret(mod, [x, w], {})[0])


def test_a_cuda_graph_needs_a_gpu():
    with pytest.raises(byoc.ByocError, match="all on one GPU"):
        byoc.CudaGraph(None, tvm.runtime.tensor(np.zeros(1)))


def test_a_kernel_that_tvm_cannot_compile_is_named():
    def body(boxes, scores):
        limits = relax.const(4, "int64"), relax.const(0.5), relax.const(0.0)
        return op.vision.all_class_non_max_suppression(op.exp(boxes), scores, *limits)

    with pytest.raises(byoc.ByocError, match="all_class_non_max_suppression"):
        byoc.compile(module(body, (1, 4, 4), (1, 1, 4), dtype="float32"), "sm_90a")
