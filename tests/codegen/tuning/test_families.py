"""Each family's part in tuning, from its problems to the source of a tuned build."""

import ast
from dataclasses import dataclass
from pathlib import Path

import pytest
import tvm_ffi

from byoc import ByocError
from byoc.codegen import families
from byoc.codegen.attention.kernels import Kernel
from byoc.codegen.cpp import plain_kernel
from byoc.codegen.expr.sizes import Size
from byoc.codegen.family import Family, Settings, Tuning
from byoc.codegen.gpu import HOPPER, local_gpu
from byoc.codegen.problems import at_sizes
from byoc.codegen.source import RegionCode
from byoc.codegen.spec import Spec, Tensor
from byoc.codegen.tuning import harness, tuner
from byoc.codegen.tuning.records import Measurement, tuning_of
from tests.support.attention import Case
from tests.support.cases import nn
from tests.support.graphs import module, only_spec
from tests.support.tunable import NAMES, conv, graph


def source(spec, tuned=None, arch=HOPPER):
    return families.generate({"f": spec}, Settings(arch, tuned=tuned))


def problems(spec, arch=HOPPER):
    return tuner.problems_of([spec], Settings(arch))


def candidates(problem, arch=HOPPER):
    return tuning_of(problem).candidates(problem, arch)


class SecondWins:
    """In the supervisor's place."""

    def measure(self, task):
        yield [Measurement(number, 1.0 if number == 1 else 2.0) for number in task.candidates[:3]]

    def close(self):
        pass


@pytest.fixture
def tune(pretended_card, records):
    return lambda specs, arch=HOPPER: tuner.tune_specs(
        specs, Settings(arch), records, None, SecondWins()
    )


@pytest.mark.parametrize("arch", [HOPPER, "sm_80"])
@pytest.mark.parametrize("name", NAMES)
def test_a_build_takes_the_fastest_candidate(tune, records, name, arch):
    spec = only_spec(graph(name))
    untuned = source(spec, arch=arch).entries
    assert source(spec, records.lookup_for(arch), arch).entries == untuned
    tune([spec], arch)
    tuned = records.lookup_for(arch)
    seconds = {problem: candidates(problem, arch)[1] for problem in problems(spec, arch)}
    assert {type(problem) for problem in seconds} == {type(spec)}
    assert {problem: tuned(problem) for problem in seconds} == seconds
    assert source(spec, tuned, arch).entries == source(spec, seconds.get, arch).entries != untuned


@pytest.mark.parametrize("name", NAMES)
def test_each_candidate_is_other_code_and_the_first_is_the_untuned(name):
    for problem in problems(only_spec(graph(name))):
        codes = harness.codes(problem, candidates(problem), HOPPER)
        bodies = [tuple(code.body) for number, code in codes.items() if number >= 0]
        assert len(set(bodies)) == len(bodies) > 1
        assert (
            list(bodies[0]) == families.FAMILIES[type(problem)].emit(problem, Settings(HOPPER)).body
        )


def test_a_convolution_is_measured_on_its_own_kernels():
    (problem,) = problems(only_spec(graph("conv")))
    codes = harness.codes(problem, candidates(problem), HOPPER).values()
    assert all("::Im2col;" in kernel.source for code in codes for kernel in code.kernels)
    assert problem.tensors[problem.a.tensor].sizes() == (3 * 15 * 13 * 72,)


def test_a_convolutions_own_record_goes_before_its_gemms(records):
    spec = only_spec(graph("conv"))
    (problem,) = problems(spec)
    own, plain = candidates(problem)[1:3]
    records.add(problem, HOPPER, "card", [Measurement(own, 2.0)])
    records.add(spec.concrete(), HOPPER, "card", [Measurement(plain, 1.0)])
    assert source(spec, records.lookup_for(HOPPER)).entries == source(spec, lambda _: own).entries


def test_a_convolution_without_tma_passes_over_a_gemms_tma_kernel(records):
    spec = only_spec(module(conv, (2, 17, 19, 8), (1024, 3, 3, 8)))
    records.add(spec.concrete(), HOPPER, "card", [Measurement(candidates(spec.concrete())[0], 1.0)])
    (name,) = source(spec, records.lookup_for(HOPPER)).kernels
    assert name.startswith("conv_multistage")


def test_an_image_of_open_size_is_measured_as_a_square():
    spec = only_spec(module(lambda x, w: conv(x, w, strides=2), ("n", "h", "w", 64), (8, 3, 3, 64)))
    windows = [problem.window for problem in problems(spec)]
    assert [(w.y.outputs.factor, w.x.outputs.factor) for w in windows] == [
        (side, side) for side in (128, 64, 32, 16, 8, 4)
    ]
    for window in windows:
        window.y.check(())
        window.x.check(())


def test_attention_of_open_length_has_a_kernel_for_each_bucket():
    spec = only_spec(Case(queries="s", keys="s").module())
    short = Kernel(True, 64, 64, 2, 3)
    (entry,) = source(spec, lambda p: short if p.queries == Size(64) else None).entries.values()
    launches = [line.split("_")[:3] for line in entry.splitlines() if ".launch(" in line]
    assert launches == [
        ["  if (s0 <= 64) return attention", "hopper", "64x64"],
        ["  attention", "hopper", "128x128"],
    ]


@pytest.mark.parametrize(
    ("name", "damaged"),
    [
        ("causal attention", Kernel(True, 256, 64, 2, 3)),
        ("fp32 attention", Kernel(True, 64, 64, 2, 3)),
        ("norm", (8, 0, False)),
        ("norm", "1);"),
    ],
)
def test_a_record_cannot_make_a_kernel_that_the_family_does_not_offer(records, name, damaged):
    (problem,) = problems(only_spec(graph(name)))
    good = Measurement(candidates(problem)[1], 2.0)
    records.add(problem, HOPPER, "card", [good, Measurement(damaged, 1.0)])
    assert records.lookup_for(HOPPER)(problem) == good.choice


def test_what_leaves_no_choice_is_not_measured(tune, records):
    def norm(rows, width):
        return only_spec(module(lambda x, g: nn.rms_norm(x, g, axes=-1), (rows, width), (width,)))

    before = records.path.read_bytes()
    empty = [at_sizes(spec, [0]) for spec in (norm("n", 768), only_spec(Case(keys="t").module()))]
    tune([norm(4, 8), norm(4, "n"), *empty])
    assert records.path.read_bytes() == before


@pytest.mark.parametrize("name", ["fp32 conv", "fp32 attention", "odd norm"])
def test_a_harness_compiles(name):
    (problem,) = problems(only_spec(graph(name)))
    ((path, failures),) = harness.build({problem: candidates(problem)[-1:]}, HOPPER).values()
    assert not failures
    assert tvm_ffi.load_module(str(path)).implements_function(harness.ENTRY)


def test_the_tuner_imports_no_family():
    codegen = Path(families.__file__).parent
    folders = {file.parent.name for file in codegen.glob("*/family.py")}
    nodes = [n for f in codegen.glob("tuning/*.py") for n in ast.walk(ast.parse(f.read_text()))]
    imported = {(n.module or "").split(".")[0] for n in nodes if isinstance(n, ast.ImportFrom)}
    assert "gemm" in folders and "families" in imported
    assert not folders & imported


@dataclass(frozen=True)
class DoubleSpec(Spec):
    def describe(self):
        return "twice"


class DoubleTuning(Tuning):
    def candidates(self, problem, arch):
        return [256, 0, 1024]


def emit_double(spec, settings):
    threads, (count,) = DoubleTuning().choice(spec, settings), spec.tensors[0].shape
    name = f"twice_{threads}"
    text = f"""#include "byoc/common/dependent_launch.cuh"
        static_assert({threads} > 0);
        extern "C" __global__ void {name}(const float* x, float* y, int64_t count) {{
          byoc::wait_for_earlier_kernels();
          const int64_t i = blockIdx.x * int64_t{{{threads}}} + threadIdx.x;
          if (i < count) y[i] = 2 * x[i];
        }}"""
    body = [
        f"int64_t count = {count};",
        "void* arguments[] = {&t0, &t1, &count};",
        f"{name}.launch(call, count / {threads} + 1, {threads}, 1, arguments);",
    ]
    return RegionCode(body, "byoc/host/plain_launch.h", [plain_kernel(name, text, settings.arch)])


@pytest.fixture
def double(monkeypatch):
    """A spec of a family from outside, whose second candidate does not compile."""
    family = Family(emit_double, print, (), DoubleTuning())
    monkeypatch.setitem(families.FAMILIES, DoubleSpec, family)
    return DoubleSpec(tuple(Tensor("float32", (Size(1, (0,)),), n) for n in range(2)), 2)


def test_a_family_from_outside_takes_part(tune, records, double):
    tune([double])
    assert [problem.tensors[0].sizes() for problem in problems(double)] == [(2 << 20,)]
    assert list(source(double).kernels) == ["twice_256"]
    assert list(source(double, records.lookup_for(HOPPER)).kernels) == ["twice_0"]


def test_a_candidate_that_does_not_compile_is_left_out(double):
    (problem,) = problems(double)
    ((_, failures),) = harness.build({problem: candidates(problem)}, HOPPER).values()
    assert list(failures) == [1]
    assert "static assertion failed" in failures[1]


def test_an_emitter_that_ignores_the_choice_is_named(double, monkeypatch):
    deaf = Family(lambda spec, _: emit_double(spec, Settings(HOPPER)), print, (), DoubleTuning())
    monkeypatch.setitem(families.FAMILIES, DoubleSpec, deaf)
    with pytest.raises(ByocError, match="cannot tune DoubleSpec: its family's emit calls neither"):
        harness.codes(problems(double)[0], [1024], HOPPER)


@pytest.mark.gpu
def test_a_family_from_outside_is_measured(records, double):
    with pytest.warns(UserWarning, match="dropped 0 for twice: nvcc failed"):
        tuner.tune_specs([double], Settings(local_gpu().arch), records)
    results = records.measured(problems(double)[0], local_gpu().arch, None)
    assert {r.choice for r in results if r.microseconds} == {256, 1024}
