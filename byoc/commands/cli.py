"""The `byoc` command: its arguments. Nothing heavy is imported until a command needs it."""

import argparse
import importlib
import os
import re
import sys
import warnings
from collections.abc import Sequence
from typing import Any

from ..codegen.errors import ByocError

_MODEL_HELP = "ONNX (.onnx), torch.export (.pt2), Relax JSON (.json) or TVMScript (.py, is run)"


_DTYPE_NAMES = {
    **dict.fromkeys(("fp16", "f16", "half"), "float16"),
    **dict.fromkeys(("fp32", "f32", "float"), "float32"),
    "bf16": "bfloat16",
}


class _Once(argparse.Action):
    """Stores a value, and refuses a second one that would take its place."""

    def __call__(
        self, _parser: Any, args: argparse.Namespace, value: Any, _flag: Any = None
    ) -> None:
        first = vars(args).setdefault("given", {}).setdefault(self.dest, value)
        if first != value:
            raise argparse.ArgumentError(self, f"given twice, as {first} and {value}; it takes one")
        setattr(args, self.dest, value)


class _Listed(argparse.Action):
    """Joins the values of an option that is given several times, with commas."""

    def __call__(
        self, _parser: Any, args: argparse.Namespace, value: Any, _flag: Any = None
    ) -> None:
        earlier = getattr(args, self.dest)
        setattr(args, self.dest, value if earlier is None else f"{earlier},{value}")


class _OncePerName(argparse.Action):
    """Gathers pairs of a name and a value in a dict, and refuses a second value for a name."""

    def __call__(
        self, _parser: Any, args: argparse.Namespace, pairs: Any, _flag: Any = None
    ) -> None:
        gathered = dict(getattr(args, self.dest))
        for name, value in pairs if isinstance(pairs, list) else [pairs]:
            if (first := gathered.setdefault(name, value)) != value:
                raise argparse.ArgumentError(
                    self, f"given twice for {name or 'the model'}, as {first} and {value}"
                )
        setattr(args, self.dest, gathered)


def _assignment(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (name.strip() and equals and value.strip()):
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=VALUE")
    return name.strip(), value.strip()


def _whole_number(text: str) -> int:
    if not re.fullmatch(r"\d{1,18}", text, re.ASCII):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of up to 18 digits")
    return int(text)


def _seconds(text: str) -> float:
    if not re.fullmatch(r"\d+\.?\d*|\.\d+", text, re.ASCII):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds")
    return float(text)


def _size(text: str) -> tuple[str, int]:
    name, value = _assignment(text)
    return name, _whole_number(value)


def _shapes(text: str) -> list[tuple[str, list[int | str]]]:
    """`ids=1,128`, `ids:1x128`, `ids=(batch, 128)`, `ids=[-1,128]`, or several after each other."""
    before, *parts = re.split(r"(?:^|[,;\s]+)([^=,;\s]+)\s*[=:]", text.strip())
    shapes: list[tuple[str, list[int | str]]] = []
    for name, value in zip(parts[::2], parts[1::2], strict=True):
        value = re.sub(r"(?<=\d)[xX×*](?=[\d-])", ",", value.strip("()[]'\" ;,"))  # noqa: RUF001
        sizes = value.replace(",", " ").split()
        if not all(re.fullmatch(r"\d+|-1|\?|[A-Za-z_]\w*", size, re.ASCII) for size in sizes):
            break
        unnamed = ("-1", "?", "None")
        sizes = [f"{name}_{axis}" if size in unnamed else size for axis, size in enumerate(sizes)]
        shapes.append((name, [_whole_number(size) if size.isdigit() else size for size in sizes]))
    if before or not shapes or 2 * len(shapes) < len(parts):
        raise argparse.ArgumentTypeError(f"{text!r} is not like ids=1,128 or ids=batch,128")
    return shapes


def _dtype(text: str) -> tuple[str | None, str]:
    name, dtype = _assignment(text) if "=" in text else (None, text)
    dtype = dtype.strip().lower().removeprefix("torch.")
    return name, _DTYPE_NAMES.get(dtype, dtype)


def _add_model_options(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--shape",
        type=_shapes,
        action=_OncePerName,
        default={},
        metavar="NAME=N,N,...",
        help="fix an input's open sizes; a word in place of a number leaves one open",
    )
    command.add_argument(
        "--dtype",
        type=_dtype,
        action=_OncePerName,
        default={},
        metavar="[NAME=]DTYPE",
        help="convert the model to float16, bfloat16 or float32, or take one input as DTYPE",
    )
    command.add_argument(
        "--trust", action="store_true", help="let a .pt2 file unpickle objects, which can run code"
    )
    command.add_argument(
        "--share-caches",
        action="store_true",
        help="have an ONNX model write each present cache into its past",
    )


def _add_call_options(command: argparse.ArgumentParser) -> None:
    command.add_argument("--function", default="main", help="the function to call (default: main)")
    command.add_argument(
        "--size",
        type=_size,
        action=_OncePerName,
        default={},
        metavar="NAME=N",
        help="the value of a symbolic size",
    )
    command.add_argument(
        "--input",
        type=_assignment,
        action=_OncePerName,
        default={},
        metavar="NAME=FILE.npy",
        help="a parameter's value; the others get seeded random ones",
    )
    command.add_argument("--seed", type=_whole_number, default=0, help="of the random inputs")


def _add_build_options(command: argparse.ArgumentParser, default_arch: str, tune: bool) -> None:
    command.add_argument(
        "--arch",
        action=_Listed,
        help=f"sm_90a, sm_80, ..., several with commas, or cpu (default: {default_arch})",
    )
    command.add_argument("--allow-tf32", action="store_true", help="let fp32 matmuls use TF32")
    command.add_argument("--records", metavar="FILE", help="tuning records (default: the cache's)")
    if tune:
        command.add_argument(
            "--tune", action="store_true", help="measure kernels on this GPU first"
        )
        command.add_argument(
            "--tune-seconds", type=_seconds, metavar="S", help="stop tuning after this long"
        )


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "byoc", description="CUTLASS kernels and NCCL collectives for Apache TVM models."
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add(
        name: str, summary: str, module: str, model: str | None = _MODEL_HELP
    ) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=summary, description=summary)
        command.set_defaults(module=module)
        command.register("action", None, _Once)
        if model or name == "patterns":
            command.add_argument(
                "--plugin",
                action="append",
                default=[],
                metavar="FILE_OR_MODULE",
                help="run this Python code first, so that it registers its entries",
            )
        if model:
            command.add_argument("model", metavar="MODEL", help=model)
            _add_model_options(command)
        return command

    explain = add("explain", "list the regions, and why the rest stays with TVM", "model")
    form = explain.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print JSON instead of tables")
    form.add_argument("--html", metavar="FILE", help="write a page that draws the partition")
    explain.add_argument(
        "--arch",
        action=_Listed,
        help="whose back ends and kernels count (default: this GPU, if there is one)",
    )

    codegen = add("codegen", "write the regions' source, a C header and a Makefile", "model")
    codegen.add_argument("-o", "--output", metavar="DIR", required=True)
    codegen.add_argument("--name", help="starts the C functions' names (default: the model's)")
    _add_build_options(codegen, "this GPU", tune=False)

    build = add("build", "build a library that TVM's runtime loads", "build")
    build.add_argument("-o", "--output", metavar="FILE.so", required=True)
    build.add_argument(
        "--weights",
        metavar="FILE.safetensors",
        help="write the model's weights to this file, and leave them out of the library",
    )
    _add_build_options(build, "this GPU", tune=True)

    run = add("run", "run a model or a built library", "run", f"{_MODEL_HELP}, or a library (.so)")
    _add_call_options(run)
    run.add_argument(
        "--weights",
        metavar="PATH",
        help="read the weights from a safetensors file, or a sharded checkpoint's index or folder",
    )
    run.add_argument(
        "--check", action="store_true", help="compare each region, then the result, with TVM's"
    )
    run.add_argument("-o", "--output", metavar="FILE.npz", help="save the results")
    _add_build_options(run, "this GPU, or cpu without one", tune=True)

    bench = add("bench", "time each kernel on this GPU, beside its floor", "bench")
    _add_call_options(bench)
    bench.add_argument("--html", metavar="FILE", help="also write the page, with measured shares")
    _add_build_options(bench, "this GPU", tune=True)

    for command in (explain, codegen, build, run):
        command.add_argument(
            "--ranks", type=_whole_number, metavar="N", help="shard the model among N ranks"
        )
    for command in (explain, codegen, build):
        command.add_argument(
            "--rank", type=_whole_number, metavar="R", help="only this one of them"
        )

    add("patterns", "list the registry's entries, the one that wins first", "setup", None)
    cache = add(
        "cache", "show the cache of builds and compiled kernels, or clear it", "setup", None
    )
    cache.add_argument("action", nargs="?", choices=("info", "clear"), default="info")
    add("doctor", "check that everything a build needs is here", "setup", None)
    return parser


def _import_tvm_alone() -> None:
    """TVM imports PyTorch if it can. That takes seconds and 200 MB, and a build runs without."""
    if "torch" not in sys.modules:
        sys.modules["torch"] = None  # type: ignore[assignment]
        try:
            import tvm  # noqa: F401
        finally:
            del sys.modules["torch"]


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print(
                f"byoc: {message}", file=sys.stderr
            )
            if plugins := vars(args).get("plugin"):
                from ..patterns.plugins import load_plugin

                for plugin in plugins:
                    load_plugin(plugin)
            elif argv is None and args.command == "run" and not args.model.lower().endswith(".py"):
                _import_tvm_alone()
            name = args.module if vars(args).get("ranks") is None else "ranks"
            module = importlib.import_module(f".{name}", __package__)
            return getattr(module, args.command)(args) or 0
    except BrokenPipeError:
        # The reader has seen enough; Python must not try to flush again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except KeyboardInterrupt:
        return 130
    except OSError as error:
        message = f"{error.filename}: {error.strerror}" if error.filename else str(error)
    except MemoryError as error:
        message = f"out of memory: {error}"
    except RecursionError:
        message = f"{args.model}: it is nested too deeply"
    except ByocError as error:
        message = str(error)
    print(f"byoc: {' '.join(message.splitlines())}", file=sys.stderr)
    return 1
