"""`byoc bench`."""

from argparse import Namespace
from pathlib import Path

from tvm import IRModule, relax

from ..codegen import gpu
from ..codegen.errors import ByocError
from ..compiler import pipeline
from ..compiler.signature import Parameter, parameters_of
from ..frontends.files.outputs import output_file
from ..page import explain_html
from ..runner import Runner
from ..timing.stopwatch import Stopwatch
from .files import Files
from .inputs import arrays_for
from .model import gpu_options, loaded


def _parameters(mod: IRModule, name: str) -> list[Parameter]:
    names = [
        str(var.name_hint)
        for var, function in mod.functions_items()
        if isinstance(function, relax.Function) and "Codegen" not in function.attrs
    ]
    if name not in names:
        raise ByocError(f"there is no function {name}; there are {', '.join(sorted(names))}")
    return parameters_of(mod[name])


def bench(args: Namespace) -> None:
    mod = loaded(args, Files(args, args.html))
    inputs = arrays_for(_parameters(mod, args.function), args.input, args.size, args.seed)
    if gpu.local_gpu() is None:
        raise ByocError("timing kernels needs a GPU, and this machine has none")
    options = gpu_options(args)
    stopwatch, parts = Stopwatch(options.arch, alone=True), pipeline.partitioned(mod, options)
    runner = Runner(pipeline.built(parts, options))
    runner.vm.set_instrument(stopwatch.instrument(parts, options))
    try:
        runner(*inputs, function=args.function)
    except (RuntimeError, ValueError, TypeError, IndexError, AssertionError) as error:
        raise ByocError(f"{args.function} failed: {str(error).strip()}") from error
    print(timings := stopwatch.timings())
    if args.html is not None:
        page = explain_html(mod, Path(args.model).name, options.arch, timings=timings)
        with output_file(Path(args.html)) as partial:
            partial.write_text(page, encoding="utf-8")
