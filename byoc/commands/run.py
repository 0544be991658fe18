"""`byoc run`."""

import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

import numpy as np
import tvm
from tabulate import tabulate

from ..codegen import gpu
from ..codegen.errors import ByocError
from ..runner import Runner
from .files import check_output, output_file
from .inputs import arrays_for


def _library(args: Namespace) -> Any:
    path = Path(args.model)
    path.stat()
    if args.shape or args.dtype or args.check:
        raise ByocError(f"{path} is already built; --shape, --dtype and --check need a model")
    try:
        return tvm.runtime.load_module(str(path.absolute()))
    except (RuntimeError, ValueError) as error:
        why = str(error).strip().splitlines()[-1]
        if "cuda" in why:
            why = "it was built for a GPU, and TVM finds none here; see `byoc doctor`"
        raise ByocError(f"{path}: cannot load the library: {why}") from error


def run(args: Namespace) -> None:
    if args.output:
        check_output(Path(args.output))
    if Path(args.model).suffix.lower() == ".so":
        runner = Runner(_library(args))
    else:
        from .model import compiled, loaded

        mod = loaded(args)
        runner = Runner(compiled(mod, args, args.arch or (None if gpu.local_gpu() else "cpu")))
    inputs = arrays_for(runner.parameters(args.function), args.input, dict(args.size), args.seed)
    print(f"running on {runner.place}", file=sys.stderr)
    try:
        if args.check:
            from ..checking import run_checked

            results, calls = run_checked(mod, runner, inputs, args.function, args.allow_tf32)
            print(f"{calls} calls of regions, and the result, agree with TVM", file=sys.stderr)
        else:
            results = runner(*inputs, function=args.function)
    except (RuntimeError, ValueError, TypeError) as error:
        raise ByocError(f"{args.function} failed: {str(error).strip()}") from error
    rows = []
    for number, result in enumerate(results):
        values = result.astype(np.float64)
        summary = (values.min(), values.mean(), values.max()) if values.size else ()
        rows.append([f"output{number}", str(result.dtype), str(result.shape), *summary])
    print(tabulate(rows, ["result", "dtype", "shape", "min", "mean", "max"]))
    if args.output:
        with output_file(Path(args.output)) as partial, partial.open("wb") as file:
            np.savez(file, allow_pickle=False, **{f"output{i}": r for i, r in enumerate(results)})
