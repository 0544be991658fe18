"""The commands that take a model and do not run it."""

import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

from ..codegen.errors import ByocError
from ..codegen.standalone import folder
from ..compiler import pipeline, standalone
from ..compiler.options import Options, resolve_target
from ..frontends.files.loading import load_with_tensors
from ..frontends.files.outputs import output_file
from ..page import explain_html
from ..sharding.modules import shard
from ..weights.stored import Stored
from .files import Files


def options_of(args: Namespace, target: str | None) -> Options:
    """Each command has the options that it can use, under the same names."""
    names = ("allow_tf32", "records", "tune", "tune_seconds")
    return Options(target, **{name: getattr(args, name) for name in names if name in args})


def gpu_options(args: Namespace) -> Options:
    if (arch := resolve_target(args.arch)) == "cpu":
        raise ByocError(
            f"--arch of {args.command} is about CUDA kernels, and the cpu target has none"
        )
    return options_of(args, arch)


def loaded_with_tensors(args: Namespace, files: Files) -> tuple[Any, dict[str, Stored]]:
    dtypes, rank, ranks = dict(args.dtype), vars(args).get("rank"), vars(args).get("ranks")
    if ranks is None and rank is not None:
        raise ByocError("--rank needs --ranks")
    with files.reading():
        mod, tensors = load_with_tensors(
            *(Path(args.model), args.shape, dtypes.pop(None, None), dtypes),
            trust=args.trust,
            share_caches=args.share_caches,
            weights_outside=vars(args).get("weights") is not None,
        )
    return mod if ranks is None else shard(mod, args.rank, ranks), tensors


def loaded(args: Namespace, files: Files) -> Any:
    return loaded_with_tensors(args, files)[0]


def _write(path: Path, text: str) -> None:
    with output_file(path) as partial:
        partial.write_text(text, encoding="utf-8")
    print(path)


def explain(args: Namespace) -> None:
    target = args.arch and resolve_target(args.arch)
    mod = loaded(args, Files(args, args.html))
    if args.html is not None:
        _write(Path(args.html), explain_html(mod, Path(args.model).name, target))
        return
    _, report = pipeline.explained(mod, options_of(args, target))
    print(report.to_json() if args.json else report)


def codegen(args: Namespace) -> None:
    files = Files(args)
    mod = loaded(args, files)
    name = folder.prefix_from(Path(args.model).stem) if args.name is None else args.name
    if not (generated := standalone.files(mod, gpu_options(args), name)):
        print("byoc: the model has no region; `byoc explain` says why", file=sys.stderr)
        return
    texts = {Path(args.output, name): text for name, text in generated.items()}
    for path, text in texts.items():
        files.add_output(path)
        folder.check_replaceable(path, text)
    for path, text in texts.items():
        _write(path, text)


def built(mod: Any, args: Namespace, arch: str | None) -> Any:
    options = options_of(args, resolve_target(arch))
    return pipeline.built(pipeline.partitioned(mod, options), options)
