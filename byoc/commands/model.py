"""The commands that take a model and do not run it."""

import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

from .. import build as builder
from .. import partitioner
from ..codegen.errors import ByocError
from ..loading import load
from ..page import explain_html
from .files import check_output, output_file


def gpu_arch(args: Namespace) -> str:
    if (arch := builder.resolve_target(args.arch)) == "cpu":
        raise ByocError(
            f"--arch of {args.command} is about CUDA kernels, and the cpu target has none"
        )
    return arch


def loaded(args: Namespace) -> Any:
    dtypes = dict(args.dtype)
    return load(args.model, dict(args.shape), dtypes.pop(None, None), dtypes)


def compiled(mod: Any, args: Namespace, target: str | None) -> Any:
    return builder.compile(
        mod,
        target,
        args.tune,
        allow_tf32=args.allow_tf32,
        records=args.records,
        tune_seconds=args.tune_seconds,
    )


def _write(path: Path, text: str) -> None:
    with output_file(path) as partial:
        partial.write_text(text, encoding="utf-8")
    print(path)


def explain(args: Namespace) -> None:
    arch = args.arch and gpu_arch(args)
    if args.html is not None:
        _write(Path(args.html), explain_html(loaded(args), Path(args.model).name, arch))
        return
    report = partitioner.explain(loaded(args))
    print(report.to_json() if args.json else report)


def codegen(args: Namespace) -> None:
    library = builder.generate_source(loaded(args), gpu_arch(args), args.allow_tf32, args.records)
    if not library.entries:
        print("byoc: the model has no region; `byoc explain` says why", file=sys.stderr)
        return
    for name, text in library.files().items():
        _write(Path(args.output, name), text)


def build(args: Namespace) -> None:
    output = Path(args.output)
    if output.suffix != ".so":
        raise ByocError(f"{output}: TVM loads a library only from a file whose name ends in .so")
    check_output(output)
    executable = compiled(loaded(args), args, args.arch)
    with output_file(output) as partial:
        executable.export_library(str(partial))
    print(output)
