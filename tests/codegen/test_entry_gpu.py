"""How entry points behave on a GPU: streams, graphs, limits and special values."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tvm
import tvm_ffi
from tvm import relax

import byoc
from byoc.runner import Runner
from examples.models.encoder import encoder
from tests.support.cases import CASES, after, linear, nn, product
from tests.support.graphs import module
from tests.support.reference import assert_close, assert_right_values, random_inputs

pytestmark = pytest.mark.gpu
both_families = pytest.mark.parametrize("arch", ["sm_90a", "sm_80"])


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def entry_point(mod, arch):
    return byoc.compile(mod, arch)["fused_cutlass_matmul_0"]


@both_families
def test_first_call_is_captured_on_the_callers_stream(torch, arch):
    entry = entry_point(module(product, (200, 136), (136, 264)), arch)
    a, w, out = (torch.zeros(s, device="cuda").half() for s in ((200, 136), (136, 264), (200, 264)))
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    tensors = list(map(tvm_ffi.from_dlpack, (a, w, out)))
    out.fill_(7)
    with (
        torch.cuda.graph(graph, stream=stream),
        tvm_ffi.use_raw_stream(tvm.cuda(), stream.cuda_stream),
    ):
        entry(*tensors)
    assert (out == 7).all()
    for _ in range(2):
        a.normal_(), w.normal_()
        graph.replay()
        assert_close(out.cpu().numpy(), (a.double() @ w.double()).cpu().numpy())


def test_threads_share_a_library(torch):
    entry = entry_point(module(product, ("n", 136), (136, 264)), "sm_90a")
    w = torch.randint(-2, 3, (136, 264), device="cuda").half()

    def is_right(rows):
        with torch.cuda.stream(torch.cuda.Stream()):
            a = torch.randint(-2, 3, (rows, 136), device="cuda").half()
            out = torch.full((rows, 264), float("nan"), device="cuda").half()
            for _ in range(50):
                entry(a, w, out)
            return torch.equal(out, a @ w)

    torch.cuda.synchronize()
    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(is_right, [1, 40, 300, 5000] * 4))


@both_families
def test_output_past_two_to_the_31(torch, arch):
    rows, columns = 66000, 32776
    entry = entry_point(
        module(lambda a, w, r: product(a, w) + r, (rows, 16), (16, columns), (rows, columns)), arch
    )
    shapes = ((rows, 16), (16, columns), (rows, columns))
    a, w, r = (torch.randn(shape, device="cuda", dtype=torch.half) for shape in shapes)
    out = torch.full_like(r, float("nan"))
    entry(*map(tvm_ffi.from_dlpack, (a, w, r, out)))
    assert not out.isnan().any()
    for part in (slice(0, 64), slice(-64, None)):
        wanted = a[part].double() @ w.double() + r[part]
        assert_close(out[part].cpu().numpy(), wanted.cpu().numpy())


def test_misaligned_pointer_is_refused(torch):
    entry = entry_point(module(product, (200, 136), (136, 264)), "sm_80")
    a = torch.zeros(200 * 136 + 1, device="cuda").half()[1:].view(200, 136)
    w, out = (torch.zeros(shape, device="cuda").half() for shape in ((136, 264), (200, 264)))
    with pytest.raises(ValueError, match="argument 0 must start at an address aligned to 16"):
        entry(a, w, out)


def test_library_for_a_later_card_names_the_fix():
    entry = entry_point(module(product, (8, 8), (8, 8)), "sm_121")
    tensor = tvm.runtime.tensor(np.zeros((8, 8), "float16"), tvm.cuda())
    with pytest.raises(RuntimeError, match=r"built for sm_121.*again with --arch sm_"):
        entry(tensor, tensor, tensor)


@both_families
def test_dependent_regions_give_the_same_bits_every_time(arch):
    def chain(x, w):
        for _ in range(12):
            x = linear(x, w)
        return x

    mod = module(chain, (16, 2048), (2048, 2048))
    assert_right_values(mod, arch)
    runner, arrays = Runner(byoc.compile(mod, arch)), random_inputs(mod, {})
    assert len({runner(*arrays)[0].tobytes() for _ in range(20)}) == 1


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("name", ["gelu", "erf"])
def test_fast_forms_are_right_to_one_rounding_for_every_input(dtype, name):
    from scipy import special

    x = np.arange(1 << 16, dtype=np.uint16).view(dtype).reshape(-1, 64)
    function = nn.gelu if name == "gelu" else relax.op.erf
    mod = module(after(function), (1024, 8), (64, 8), x.shape, dtype=dtype)
    (got,) = Runner(byoc.compile(mod))(np.zeros((1024, 8), dtype), np.zeros((64, 8), dtype), x)
    with np.errstate(invalid="ignore"):
        wide = x.astype(np.float64)
    finite = np.isfinite(wide)
    wanted = (
        (lambda v: v * special.ndtr(v))(wide[finite])
        if name == "gelu"
        else special.erf(wide[finite])
    )
    # Below fp32's normal numbers, the hardware's exp2 gives zero.
    unit = np.maximum(
        np.spacing(np.abs(wanted).astype(dtype) / np.array(2, dtype)).astype(np.float64) * 2, 1e-36
    )
    assert (np.abs(got[finite].astype(np.float64) - wanted) / unit).max() < 0.75
    assert np.isnan(got[np.isnan(wide)].astype(np.float32)).all()


@both_families
@pytest.mark.parametrize("body", [linear, product])
def test_fp32_keeps_special_values_and_its_accuracy(body, arch):
    size = 512
    run = Runner(byoc.compile(module(body, *[(size, size)] * 2, dtype="float32"), arch))

    def multiply(a, w):
        return run(a, w.T.copy() if body is linear else w)[0]

    ones, odd = np.ones((2, size, size), "float32")
    odd[3:] = 0
    odd[:6, 0] = np.inf, -np.inf, np.nan, 1.5 * 2.0**127, 2.0**-120, 0
    odd.view("uint32")[5, 0] = 0x7F800001  # a NaN whose high part is an infinity
    wanted = np.broadcast_to(odd[:, :1], odd.shape)
    np.testing.assert_array_equal(multiply(odd, ones), wanted)
    np.testing.assert_array_equal(multiply(ones, odd.T.copy()), wanted.T)

    # Terms of one sign show a sum that is rounded towards zero.
    a, w = np.random.default_rng(0).random((2, size, size), "float32")
    np.testing.assert_allclose(multiply(a, w), a.astype("float64") @ w, rtol=1.5e-6)


@both_families
@pytest.mark.parametrize("name", ["fp32", "fp32_deep"])
def test_tf32_is_opt_in(name, arch):
    mod = CASES[name].module()
    assert_right_values(mod, arch, tolerance=5e-4, allow_tf32=True)
    with pytest.raises(AssertionError):
        assert_right_values(mod, arch, allow_tf32=True)


def test_bound_constants_live_in_the_library():
    weights = np.random.default_rng(0).standard_normal((136, 264)).astype("float16")
    mod = module(lambda a: product(a, relax.const(weights)), (200, 136))
    (a,) = random_inputs(mod, {})
    (got,) = Runner(byoc.compile(byoc.partition_for_cutlass(mod, bind_constants=True)))(a)
    assert_close(got, a.astype(float) @ weights)


def test_a_model_agrees_with_the_cpu_back_end():
    mod = encoder(2, length=40, width=128, heads=4)
    arrays = random_inputs(mod, {})
    (wanted,), (got,) = (Runner(byoc.compile(mod, target))(*arrays) for target in ("cpu", None))
    assert_close(got, wanted.astype(float), 1e-2)


def test_a_tuned_build_gives_right_values_at_every_size(tmp_path):
    case = CASES["symbolic_rows"]
    records = tmp_path / "records.sqlite"
    assert_right_values(case.module(), None, case.sizes, tune=True, records=records)
    written = records.read_bytes()
    byoc.compile(case.module(), tune=True, records=records)
    assert records.read_bytes() == written
