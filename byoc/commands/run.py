"""`byoc run`."""

import sys
from argparse import Namespace
from pathlib import Path

import numpy as np
from tabulate import tabulate

from ..codegen import gpu
from ..codegen.errors import ByocError
from ..frontends.files.outputs import output_file
from ..runner import Runner
from ..weights.checkpoints import read_checkpoint
from ..weights.loading import matched
from .build import model_build
from .files import Files
from .inputs import arrays_for
from .library import is_library, open_library


def _arch_here(arch: str | None) -> str | None:
    """Ahead of the build, which without a GPU could not even be loaded."""
    if gpu.local_gpu():
        return arch
    if arch not in (None, "cpu"):
        from ..compiler.options import resolve_target

        if resolve_target(arch) != "cpu":
            raise ByocError(f"--arch {arch} runs on a GPU, and this machine has no GPU")
    return "cpu"


def run(args: Namespace) -> None:
    files, path = Files(args, args.output), Path(args.model)
    if args.weights is not None:
        with files.reading("the weights"):
            read_checkpoint(args.weights)
    if is_library(path):
        if args.shape or args.dtype or args.check:
            raise ByocError(f"{path} is already built; --shape, --dtype and --check need a model")
        runner = Runner(open_library(path))
    elif not args.check:
        runner = Runner(model_build(args, files, _arch_here(args.arch)).to_run())
    else:
        from ..compiler import pipeline
        from ..compiler.options import resolve_target
        from .model import loaded, options_of

        options = options_of(args, resolve_target(_arch_here(args.arch)))
        mod = loaded(args, files)
        parts = pipeline.partitioned(mod, options)
        runner = Runner(executable := pipeline.built(parts, options))
    if args.weights is not None:
        runner.load_weights(args.weights, args.function)
    elif args.function in runner.signature.tables:
        raise ByocError(f"the weights of {path} lie outside it; give their file with --weights")
    inputs = arrays_for(runner.parameters(args.function), args.input, args.size, args.seed)
    print(f"running on {runner.place}", file=sys.stderr)
    try:
        if args.check:
            from ..compiler.checking import run_checked

            if args.weights is not None:
                # So that the regions of the work on weights are compared too.
                weights = matched(runner.signature.table(args.function), args.weights)
                inputs += [weight.array() for weight in weights]
                runner = Runner(executable)
            results, calls = run_checked(mod, parts, runner, inputs, args.function, args.allow_tf32)
            print(f"{calls} calls of regions, and the result, agree with TVM", file=sys.stderr)
        else:
            results = runner(*inputs, function=args.function)
    except (RuntimeError, ValueError, TypeError, IndexError, AssertionError) as error:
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
