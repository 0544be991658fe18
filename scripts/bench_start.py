"""Times a new process until its first result: python -m scripts.bench_start bert resnet

The clock starts once PyTorch is imported and the model is made, so it counts the import of the
compiler. `tracing` is Dynamo or torch.export alone, which no back end can skip. `off` has the cache
of builds switched off, and `cold` fills it. A command is timed as a whole. The times are CPU
seconds, with those of compilers, or with --device cuda seconds of the wall clock.
"""

import argparse
import itertools
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from tabulate import tabulate

WAYS = ("torch.compile", "from_torch", "inductor", "build", "run")
_ALONE = {"torch.compile": "dynamo", "from_torch": "export"}


def now(device: str) -> float:
    if device == "cuda":
        return time.perf_counter()
    return time.process_time() + sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def without_work(graph: Any, _examples: Any) -> Any:
    """A back end whose results are unwritten memory."""
    import torch

    def like(node: Any) -> Any:
        value = node.meta["example_value"]
        return torch.empty(value.shape, dtype=value.dtype, device=value.device)

    return lambda *_: list(map(like, graph.graph.output_node().args[0]))


def start(way: str, name: str, args: argparse.Namespace) -> float:
    """In a process of its own."""
    import torch

    from examples.models import benchmarks

    model, inputs = benchmarks.seeded(name, args.size, args.tiny, args.device)
    if way == "save":
        torch.export.save(torch.export.export(model, inputs), args.file)
        return 0
    wait = torch.cuda.synchronize if args.device == "cuda" else lambda: None
    wait()
    begun = now(args.device)
    with torch.set_grad_enabled(args.gradients):
        if way == "export":
            torch.export.export(model, inputs, strict=False)
        elif way == "dynamo":
            torch.compile(model, backend=without_work)(*inputs)
        elif way == "from_torch":
            import byoc

            byoc.from_torch(model, inputs)(*inputs)
        else:
            torch.compile(model, backend="inductor" if way == "inductor" else "byoc")(*inputs)
    wait()
    return now(args.device) - begun


def seconds(way: str, name: str, folder: Path, args: argparse.Namespace, **settings: str) -> float:
    caches = ("BYOC_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
    environment = os.environ | {variable: str(folder / variable) for variable in caches} | settings
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    if args.device == "cpu":
        environment["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # or its workers' time would not count
    file = folder.parent / "model.pt2"
    if way in ("build", "run"):
        output = ["-o", folder.parent / "model.so"] if way == "build" else []
        command: list[Any] = ["byoc", way, file, "--arch", args.device, *output]
    else:
        command = ["scripts.bench_start", *sys.argv[1:], "--start", way, name, "--file", file]
    begun = now(args.device)
    done = subprocess.run(
        [sys.executable, "-m", *command], env=environment, capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(f"{name}, {way}: {done.stderr}")
    whole = now(args.device) - begun
    return whole if way in ("build", "run") else json.loads(done.stdout.splitlines()[-1])


def row(way: str, name: str, args: argparse.Namespace) -> list[Any]:
    with tempfile.TemporaryDirectory(prefix="byoc-") as scratch:
        folder, other = Path(scratch, "caches"), Path(scratch, "unused")
        if way in ("build", "run"):
            seconds("save", name, other, args)
        alone = seconds(_ALONE[way], name, other, args) if way in _ALONE else None
        off = None if way == "inductor" else seconds(way, name, other, args, BYOC_BUILD_CACHE="0")
        cold, warm = (seconds(way, name, folder, args, BYOC_BUILD_CACHE="1") for _ in range(2))
    return [name, way, alone, off, cold, warm, warm / cold]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", help="as for bench_models")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=WAYS[:3])
    parser.add_argument("--size", choices=("latency", "throughput"), default="latency")
    parser.add_argument("--tiny", action="store_true", help="a few narrow layers")
    parser.add_argument("--gradients", action="store_true", help="call it without no_grad")
    parser.add_argument("--start", nargs=2, help=argparse.SUPPRESS)
    parser.add_argument("--file", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.start:
        print(json.dumps(start(*args.start, args)))
        return
    rows = []
    for name, way in itertools.product(args.models, args.ways):
        rows.append(row(way, name, args))
        print(tabulate(rows[-1:], tablefmt="plain", floatfmt=".2f"), file=sys.stderr)
    headers = ["model", "way", "tracing", "off", "cold", "warm", "warm / cold"]
    print(tabulate(rows, headers, "github", floatfmt=".2f"))


if __name__ == "__main__":
    main()
