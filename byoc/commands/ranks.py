"""`--ranks N`: the commands, done for one rank of a sharded model or for each in turn."""

import importlib
import io
from argparse import Namespace
from contextlib import AbstractContextManager, ExitStack, nullcontext, redirect_stdout
from pathlib import Path
from typing import Any

from ..codegen import gpu
from ..codegen.errors import ByocError


def _command(args: Namespace, **changes: Any) -> Any:
    module = importlib.import_module(f".{args.module}", __package__)
    return getattr(module, args.command)(Namespace(**vars(args) | changes))


def _chosen(args: Namespace) -> list[int]:
    from ..sharding.modules import checked_ranks

    checked_ranks(args.rank or 0, args.ranks)
    return list(range(args.ranks)) if args.rank is None else [args.rank]


def _library(path: str, rank: int, count: int) -> str:
    file = Path(path)
    return str(file.parent / f"{file.stem}.rank{rank}-of-{count}{file.suffix}")


def explain(args: Namespace) -> None:
    _command(args, rank=_chosen(args)[0])


def codegen(args: Namespace) -> None:
    for rank in _chosen(args):
        _command(args, rank=rank, output=str(Path(args.output, f"rank{rank}-of-{args.ranks}")))


def build(args: Namespace) -> None:
    """With --weights, the ranks share one file, from which each cuts its pieces."""
    from .build import build

    for rank in (ranks := _chosen(args)):
        own = vars(args) | {"rank": rank, "output": _library(args.output, rank, args.ranks)}
        build(Namespace(**own), writes_weights=rank == ranks[-1])


def _own_card(local_rank: int) -> AbstractContextManager[None]:
    if gpu.local_gpu() is None:
        return nullcontext()
    from cuda.bindings import driver

    return gpu.using_card(local_rank % gpu.checked(driver.cuDeviceGetCount()))


def run(args: Namespace) -> None:
    """Each process of the launcher is one rank. All have the result, and the first gives it."""
    from ..runtime.environment import detect_launch

    launch, model = detect_launch(), args.model
    if launch.count != args.ranks:
        found = f"{launch.launcher} started {launch.count}" if launch.launcher else "this is one"
        raise ByocError(
            f"--ranks {args.ranks} needs as many processes, and {found}; start it with "
            f"mpiexec -n {args.ranks}, torchrun or srun"
        )
    if args.check and args.ranks > 1:
        raise ByocError("--check cannot follow collectives; check the model without --ranks")
    if Path(model).suffix.lower() == ".so":
        model = _library(model, launch.rank, launch.count)
    with ExitStack() as stack:
        if args.arch != "cpu":
            own = launch.rank if launch.local_rank is None else launch.local_rank
            stack.enter_context(_own_card(own))
        if launch.rank:
            stack.enter_context(redirect_stdout(io.StringIO()))
        _command(args, rank=launch.rank, model=model, output=None if launch.rank else args.output)
