"""Times built libraries beside PyTorch on this GPU: python -m scripts.bench_gemm [SUITE...]

Every contender runs as a CUDA graph over the same inputs, each launch on tensors of its own and
after the L2 cache was emptied. They take turns, and the median counts. Values are checked first.
"""

import argparse
import itertools
import json
import multiprocessing
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import tvm
import tvm_ffi

import byoc
from byoc.codegen.floor import Floor, floor
from byoc.codegen.gpu import local_gpu
from byoc.codegen.tuning.records import Records
from byoc.compiler import pipeline
from byoc.compiler.options import Options
from scripts.lib.cold_timing import cold_microseconds
from scripts.lib.gemm_tables import print_suite
from scripts.lib.timing import autotune_one_at_a_time
from scripts.lib.workloads import FP8, SUITES, Work, module, suites_in

ROUNDS = 15
GRAPH_MICROSECONDS = 600
Tensors = dict[str, torch.Tensor]


def formula(work: Work, p: Tensors) -> torch.Tensor:
    """In the type of its inputs: the reference in fp32, and what `torch.compile` is given."""
    if work.form == "qkv":
        return F.linear(p["x"], p["w3"])
    y = F.linear(p["x"], p["w"], p.get("bias")) if work.batch == 1 else p["x"] @ p["w"].mT
    if work.dtype == FP8:
        return y * p["x_scale"] * p["w_scale"]
    if "residual" in p:
        return y + p["residual"]
    if work.form == "gated":
        return F.silu(y) * F.linear(p["x"], p["w2"])
    return {"bias gelu": F.gelu, "bias relu": F.relu}.get(work.form, lambda y: y)(y)


def library_call(work: Work, p: Tensors) -> Any:
    """The nearest thing that cuBLAS or cuBLASLt offers."""
    x, w = p["x"], p["w"].mT
    if work.dtype == FP8:
        return torch._scaled_mm(x, w, p["x_scale"], p["w_scale"], out_dtype=torch.bfloat16)
    if work.form == "qkv":
        return [F.linear(x, p[name]) for name in ("w", "w2", "w3")]
    if "residual" in p:
        # In place, which spares cuBLAS a copy, and with the bias added beforehand.
        return p["accumulator"].addmm_(x, w)
    if work.form in ("bias gelu", "bias relu"):
        return torch._addmm_activation(p["bias"], x, w, use_gelu=work.form == "bias gelu")
    return formula(work, p)


def random_tensors(work: Work) -> Tensors:
    p = {}
    for name, shape, dtype in work.parameters():
        values = torch.randn(shape, device="cuda")
        if name.endswith("scale"):
            values = values.abs() + 0.5
        elif name.startswith("w") and dtype != FP8:
            values *= work.k**-0.5
        p[name] = values.to(getattr(torch, dtype))
    if "residual" in p:
        p["accumulator"] = p["residual"] + p.get("bias", 0)
    return p


def floor_of(work: Work) -> Floor:
    (spec,) = pipeline.partitioned(module([work]), Options()).specs().values()
    return floor(spec.demand(), local_gpu())


def through_library(function: Any, work: Work, weight: str = "w") -> Callable[[Tensors], Any]:
    converted: dict[int, list[Any]] = {}
    names = [weight if name == "w" else name for name, _, _ in work.parameters()]

    def call(p: Tensors) -> Any:
        if id(p) not in converted:
            converted[id(p)] = [tvm_ffi.from_dlpack(p[name]) for name in names]
        with tvm_ffi.use_raw_stream(tvm.cuda(), torch.cuda.current_stream().cuda_stream):
            return function(*converted[id(p)])

    return call


def thrice(function: Any, single: Work) -> Callable[[Tensors], Any]:
    """Q, K and V as three of our own launches."""
    calls = {name: through_library(function, single, name) for name in ("w", "w2", "w3")}
    return lambda p: [call(p) for call in calls.values()]


def through_inductor(work: Work) -> Callable[[Tensors], Any]:
    torch.compiler.reset()
    compiled = torch.compile(formula, mode="max-autotune-no-cudagraphs", dynamic=False)
    return lambda p: compiled(work, p)


def fill_inductors_cache(work: Work, lock: Path) -> None:
    autotune_one_at_a_time(lock)
    through_inductor(work)(random_tensors(work))


def measure(work: Work, contenders: dict[str, Callable[[Tensors], Any]]) -> dict[str, float]:
    count = int(min(max(GRAPH_MICROSECONDS / floor_of(work).microseconds, 2), 24))
    copies = [random_tensors(work) for _ in range(count)]
    wanted = formula(work, {name: tensor.float() for name, tensor in copies[0].items()})
    graphs, results = {}, []
    for name, call in contenders.items():
        # This also fills TVM's memory pool, which must not grow during a capture.
        warm = [call(p) for p in copies]
        got = torch.from_dlpack(warm[0][2] if work.form == "qkv" else warm[0])
        error = ((got.float() - wanted).norm() / wanted.norm()).item()
        bound = {"float32": 1e-5, "float16": 2e-3}.get(work.dtype, 1e-2)
        if name == "cuBLAS" and work.form == "bias gelu":
            bound = max(bound, 1e-3)  # cuBLASLt has only the tanh approximation.
        if not error < bound:
            raise SystemExit(f"{name} is off by {error:.2g} on {work}")
        del warm, got
        graphs[name] = torch.cuda.CUDAGraph()
        graphs[name].capture_begin()
        results.append([call(p) for p in copies])
        graphs[name].capture_end()
    return cold_microseconds(graphs, count, ROUNDS)


def built(works: list[Work], path: Path, tune: bool) -> Any:
    records = Records(path.with_suffix(".sqlite"), create=True).path
    byoc.compile(module(works), tune=tune, records=records).export_library(str(path))
    return tvm.relax.VirtualMachine(tvm.runtime.load_module(str(path)), tvm.cuda())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", help=", ".join(SUITES))
    parser.add_argument("--works", type=Path, help="time the GEMMs in a file of list_gemms")
    parser.add_argument("--untuned", action="store_true", help="leave out the tuned build")
    parser.add_argument("--no-inductor", action="store_true", help="leave out torch.compile")
    parser.add_argument("--jobs", type=int, default=1, help="run torch.compile in parallel")
    parser.add_argument("--json", type=Path, help="also write the figures here")
    parser.add_argument("--keep", type=Path, help="a folder for the libraries and tuning records")
    args = parser.parse_args()
    torch.manual_seed(0)
    suites = {name: SUITES[name] for name in args.suites or (() if args.works else SUITES)}
    suites |= suites_in(args.works) if args.works else {}
    works = [(suite, work) for suite, listed in suites.items() for work in listed]
    with tempfile.TemporaryDirectory() as scratch:
        modes = ["untuned"] if args.untuned else ["untuned", "tuned"]
        folder = args.keep or Path(scratch)
        if "fused" in suites and not args.no_inductor and args.jobs > 1:
            with ProcessPoolExecutor(args.jobs, multiprocessing.get_context("spawn")) as pool:
                locks = itertools.repeat(Path(scratch, "lock"))
                list(pool.map(fill_inductors_cache, SUITES["fused"], locks))
        functions = [work for _, work in works]
        functions += [replace(work, form="plain") for work in functions if work.form == "qkv"]
        machines = {m: built(functions, folder / f"{m}.so", m == "tuned") for m in modes}
    rows: dict[str, list[dict[str, Any]]] = {suite: [] for suite in suites}
    torch.cuda.set_stream(torch.cuda.Stream())
    for number, (suite, work) in enumerate(works):
        contenders: dict[str, Any] = {"cuBLAS": lambda p, work=work: library_call(work, p)}
        if suite == "fused" and not args.no_inductor:
            contenders["torch.compile"] = through_inductor(work)
        if work.form == "qkv":
            single = replace(work, form="plain")
            function = machines[modes[-1]][f"work{functions.index(single)}"]
            contenders["three regions"] = thrice(function, single)
        contenders |= {m: through_library(vm[f"work{number}"], work) for m, vm in machines.items()}
        least, bound = floor_of(work)
        times = measure(work, contenders)
        rows[suite].append({"work": vars(work), "floor": least, "bound": bound, "times": times})
        if args.json:
            about = {"card": torch.cuda.get_device_name(), "torch": torch.__version__}
            args.json.write_text(json.dumps({**about, "suites": rows}))
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}; microseconds")
    for suite, found in rows.items():
        print_suite(suite, found)


if __name__ == "__main__":
    main()
