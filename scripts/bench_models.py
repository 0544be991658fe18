"""Times whole models beside PyTorch and stock TVM: python -m scripts.bench_models [MODEL...]

Weights are seeded, so nothing is downloaded. Every contender gets the same weights, inputs and
mask, and replays as one CUDA graph. They take turns, and the median counts. Each one's result is
compared with PyTorch's in a wider type. Nothing may fall back to PyTorch, and each build starts
from empty caches. `frozen` is byoc with `frozen_weights`. The name `steps` stands for decoding
steps of Llamas, whose floor is the time to read the weights and the cache at peak bandwidth.
"""

import argparse
import copy
import json
import multiprocessing
import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
import tvm
import tvm_ffi
from torch._inductor.runtime.cache_dir_utils import cache_dir
from torch.profiler import ProfilerActivity, profile

import byoc
from byoc.codegen.gpu import local_gpu
from byoc.frontends.torch.files import import_program
from byoc.remainder import device_code
from byoc.remainder.tvm_kernels import cuda_target
from byoc.rewrites import batch_norm
from examples.models import benchmarks
from examples.models.architectures import relative_error
from examples.models.decoding import Step
from scripts.lib.imported_models import model_names
from scripts.lib.model_tables import CONTENDERS, print_kernels, print_table, problems_of
from scripts.lib.timing import autotune_one_at_a_time, median_microseconds

GRACE_SECONDS = 20
PROFILED_REPLAYS = 3


class OutOfTime(BaseException):
    """No Exception, since compilers catch those and go on."""


def stock_passes() -> tuple[Any, Any, Any]:
    """TVM's own for kernels, and the one without which a bf16 mask does not compile."""
    passes, for_host, for_device = tvm.tirx.get_tir_pipeline("default")
    last = tvm.transform.Sequential([for_device(), device_code.with_printable_numbers])
    return passes, for_host, lambda: last


tvm.tirx.register_tir_pipeline("stock", stock_passes)


def kernels_of(replay: Callable[[], Any]) -> list[tuple[str, float]]:
    """Each launch, with the microseconds from the end of the one before, since they overlap."""
    with profile(activities=[ProfilerActivity.CUDA]) as recorded:
        for _ in range(PROFILED_REPLAYS):
            replay()
        torch.cuda.synchronize()
    launches = [event for event in recorded.events() if event.device_type.name == "CUDA"]
    launches.sort(key=lambda event: event.time_range.end)
    times = [(b.name, b.time_range.end - a.time_range.end) for a, b in pairwise(launches)]
    return times[-(len(launches) // PROFILED_REPLAYS) :]


class Case:
    """One model at one size, with its contenders built, checked and captured."""

    def __init__(self, name: str, size: str, args: argparse.Namespace) -> None:
        self.name, self.args = name, args
        start = time.perf_counter()
        self.model, self.inputs = benchmarks.seeded(
            name, size, args.tiny, "cuda", channels_last=args.channels_last
        )
        self.row: dict[str, Any] = {
            "model": name,
            "size": "x".join(map(str, self.inputs[0].shape)),
            "fuses_attention": benchmarks.fuses_attention(name),
        }
        if isinstance(self.model, Step) and (card := local_gpu()):
            self.row["floor"] = self.model.least_bytes() / card.bandwidth
        self.replays: dict[str, Callable[[], Any]] = {}
        self._kept: dict[str, Any] = {}
        result = self.model(*self.inputs)
        wider = torch.float64 if result[0].dtype == torch.float32 else torch.float32
        wide = [x.to(wider) if x.is_floating_point() else x for x in self.inputs]
        self._reference = copy.deepcopy(self.model).to(wider)(*wide)
        self.row["eager"] = {"error": relative_error(result, self._reference)}
        self.row["creation_seconds"] = round(time.perf_counter() - start, 1)
        del result, wide
        torch.cuda.empty_cache()
        for contender in args.contenders:
            start, found = time.perf_counter(), self.row.setdefault(contender, {})
            try:
                signal.setitimer(signal.ITIMER_REAL, max(1e-3, args.deadline - time.time()))
                found |= self._stock_tvm() if contender == "tvm" else self._on_torch(contender)
            except (Exception, OutOfTime) as error:
                found["failure"] = f"{type(error).__name__}: {error}"[:600]
            signal.setitimer(signal.ITIMER_REAL, 0)
            found["build_seconds"] = round(time.perf_counter() - start, 1)
            print(f"{name} {size} {contender}: {found}", file=sys.stderr, flush=True)
        del self._reference
        torch.cuda.empty_cache()

    def _on_torch(self, contender: str) -> dict[str, Any]:
        call, kept_bytes, start = self.model, 0, time.perf_counter()
        if contender in ("byoc", "frozen"):
            before = torch.cuda.memory_allocated()
            options = {"tune": self.args.tune, "records": self.args.records, "fallback": False}
            call = byoc.from_torch(
                call, self.inputs, frozen_weights=contender == "frozen", **options
            )
            call(*self.inputs)
            kept_bytes = torch.cuda.memory_allocated() - before
        elif contender == "compile":
            # Its own graphs copy the inputs first; it is captured below, like the others.
            call = torch.compile(call, mode=self.args.compile_mode, dynamic=False)
        call(*self.inputs)
        # The second of byoc's two finds the kernels of the first.
        is_cold = not self.args.warm and not (contender == "byoc" and "frozen" in self._kept)
        built = {"cold_build_seconds": time.perf_counter() - start} if is_cold else {}
        call(*self.inputs)
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        with profile(activities=[ProfilerActivity.CPU]) as recorded:
            call(*self.inputs)
        given = (*self.model.parameters(), *self.model.buffers(), *self.inputs)
        peak = (
            torch.cuda.max_memory_allocated() - before + kept_bytes + sum(t.nbytes for t in given)
        )
        operators = {event.key.removeprefix("aten::") for event in recorded.key_averages()}
        attention = [name for name in operators if name.startswith("_scaled_dot_product")]

        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            result = call(*self.inputs)
        graph.replay()
        self.replays[contender] = graph.replay
        self._kept[contender] = call, result
        error = relative_error(result, self._reference)
        return {"error": error, "peak_mib": peak / 2**20, "attention": sorted(attention), **built}

    def _stock_tvm(self) -> dict[str, Any]:
        """TVM's default CUDA pipeline. Its own importer takes none of these models in 16 bits."""
        spelled_out = benchmarks.seeded(
            self.name, tiny=self.args.tiny, device="cuda", attention="eager"
        )[0].cpu()
        inputs = [x.contiguous() for x in self.inputs]
        mod = import_program(torch.export.export(spelled_out, tuple(x.cpu() for x in inputs)), {})
        # Its schedules use tensor cores for sm_90, and none for sm_90a.
        target = cuda_target("sm_{}{}".format(*torch.cuda.get_device_capability()))
        executable = tvm.compile(batch_norm.rewrite(mod), target, tir_pipeline="stock")
        graph = byoc.CudaGraph(executable, *map(tvm_ffi.from_dlpack, inputs))
        self.replays["tvm"] = graph.replay
        given = graph.replay()
        result = list(
            map(torch.from_dlpack, [given] if isinstance(given, tvm_ffi.Tensor) else given)
        )
        return {"error": relative_error(result, self._reference)}

    def measure(self) -> dict[str, Any]:
        for contender, microseconds in median_microseconds(self.replays).items():
            self.row[contender]["microseconds"] = microseconds
        for contender in {"byoc", "compile"} & self.replays.keys() if self.args.profile else ():
            try:
                self.row[contender]["kernels"] = kernels_of(self.replays[contender])
            except (RuntimeError, AssertionError) as error:
                print(f"cannot profile: {error}", file=sys.stderr)
        if self.args.floors and "byoc" in self._kept:
            try:
                self.row["floors"] = str(byoc.bench(self._kept["byoc"][0], self.inputs))
            except byoc.ByocError as error:
                print(f"cannot time the kernels: {error}", file=sys.stderr)
        return self.row


def _out_of_time(*_: Any) -> None:
    raise OutOfTime("it was not built within --build-seconds")


def work(pipe: Any, name: str, size: str, args: argparse.Namespace, lock: Path) -> None:
    torch.set_num_threads(2)
    torch.backends.cudnn.allow_tf32 = False  # of the fp32 reference
    torch.backends.cudnn.benchmark = True
    signal.signal(signal.SIGALRM, _out_of_time)
    autotune_one_at_a_time(lock)
    # Processes that share Inductor's cache overwrite each other's timings.
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.path.join(cache_dir(), f"{name}-{size}")
    if not args.warm:
        for variable in ("BYOC_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"):
            os.environ[variable] = tempfile.mkdtemp(dir=lock.parent)
    with torch.no_grad():
        case = Case(name, size, args)
        pipe.send("built")
        pipe.recv()
        pipe.send(case.measure())


def run_group(cases: list[tuple[str, str]], args: argparse.Namespace, lock: Path) -> Iterator[Any]:
    """The cases build side by side. Then each has the GPU to itself."""
    context = multiprocessing.get_context("spawn")
    args.deadline, workers = time.time() + args.build_seconds, {}
    cores = sorted(os.sched_getaffinity(0))
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", str(max(1, len(cores) // len(cases))))
    for number, case in enumerate(cases):
        ours, theirs = context.Pipe()
        workers[case] = ours, context.Process(target=work, args=(theirs, *case, args, lock))
        workers[case][1].start()
        theirs.close()
        if not args.warm:
            # Builds that are compared have the same cores, whatever the other cases do.
            os.sched_setaffinity(workers[case][1].pid, cores[number % len(cores) :: len(cases)])
    built = []
    for case, (pipe, process) in workers.items():
        with suppress(EOFError):
            if pipe.poll(max(0, args.deadline + GRACE_SECONDS - time.time())):
                pipe.recv()
                built.append(case)
        if case not in built:
            process.kill()
            yield {"model": case[0], "size": case[1], "failure": "its process ended or timed out"}
    for case in built:
        pipe, process = workers[case]
        pipe.send("measure")
        try:
            yield pipe.recv()
        except EOFError:
            yield {"model": case[0], "size": case[1], "failure": "its process ended"}
        process.kill()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=", ".join(benchmarks.NAMES))
    parser.add_argument("--sizes", nargs="+", choices=benchmarks.SIZES, default=["throughput"])
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=["byoc", "compile"])
    parser.add_argument("--jobs", type=int, default=1, help="cases to build at the same time")
    parser.add_argument("--build-seconds", type=float, default=3600, help="then drop the unbuilt")
    parser.add_argument("--compile-mode", default="default", help="of torch.compile")
    parser.add_argument("--warm", action="store_true", help="use the caches; compare no builds")
    parser.add_argument("--tune", action="store_true", help="tune first; use it with --jobs 1")
    parser.add_argument("--records", help="byoc's tuning records")
    parser.add_argument("--profile", action="store_true", help="list each kernel's time")
    parser.add_argument("--floors", action="store_true", help="list byoc's beside their floors")
    parser.add_argument("--channels-last", action="store_true", help="of images and filters")
    parser.add_argument("--tiny", action="store_true", help="tiny models, to try the script")
    parser.add_argument("--json", type=Path, help="write the results to this file as they come")
    args = parser.parse_args()
    names = model_names(parser, args.models)
    if (card := local_gpu()) is None:
        parser.error("this needs a GPU")
    print(
        f"{card.name}, PyTorch {torch.__version__} ({args.compile_mode}), in CUDA graphs\n",
        flush=True,
    )
    cases = [(name, size) for name in names for size in args.sizes]
    rows = []
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        for first in range(0, len(cases), args.jobs):
            for row in run_group(cases[first : first + args.jobs], args, Path(folder, "lock")):
                rows.append(row)
                times = {c: row[c].get("microseconds") for c in CONTENDERS if c in row}
                print(row["model"], row["size"], times, file=sys.stderr, flush=True)
                print_kernels(row)
                if args.json:
                    args.json.write_text(json.dumps(rows, indent=1))
    print_table(rows)
    problems = [problem for row in rows for problem in problems_of(row)]
    print(*problems, sep="\n", file=sys.stderr)
    return bool(problems)


if __name__ == "__main__":
    sys.exit(main())
