"""Joins a torchrun launch, and times calls that all its ranks make."""

import os
import time
from collections.abc import Callable

import numpy as np
import torch
import torch.distributed as dist

from byoc.runtime import Channel

Contenders = dict[str, Callable[[], object]]


def has_own_cards() -> bool:
    return int(os.environ["LOCAL_WORLD_SIZE"]) <= torch.cuda.device_count()


def join_launch(kind: str = "cuda") -> Channel:
    """Starts torch.distributed on this rank's card or CPU, and gives its ranks' channel."""
    if "LOCAL_RANK" not in os.environ:
        raise SystemExit("run this with torchrun")
    if kind == "cpu":
        dist.init_process_group("gloo")
        say(f"{dist.get_world_size()} ranks on the CPU, PyTorch {torch.__version__}")
        return Channel.from_torch()
    if not torch.cuda.is_available():
        raise SystemExit("run this on a machine with a GPU")
    cards = torch.cuda.device_count()
    if not has_own_cards():
        os.environ.update(NCCL_HOSTID=f"rank{os.environ['RANK']}", NCCL_NET="Socket")
        os.environ.update(NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1", NCCL_RAS_ENABLE="0")
    device = int(os.environ["LOCAL_RANK"]) % cards
    torch.cuda.set_device(device)
    dist.init_process_group("nccl")
    nccl = ".".join(map(str, torch.cuda.nccl.version()))
    say(f"{dist.get_world_size()} ranks, {cards} x {torch.cuda.get_device_name()} here")
    say(f"PyTorch {torch.__version__}, NCCL {nccl}")
    return Channel.from_torch(device=device)


def say(text: str) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)


def race(
    channel: Channel, contenders: Contenders, rounds: int, kind: str = "cuda"
) -> dict[str, tuple[float, float]]:
    """Median microseconds until each call returns, and until the card is done; interleaved."""
    samples: dict[str, list[tuple[float, float]]] = {name: [] for name in contenders}
    token = torch.zeros(1, device=kind)
    for _ in range(2 + rounds):
        for name, call in contenders.items():
            channel.all_reduce(token).wait()
            start = time.perf_counter()
            call()
            returned = time.perf_counter()
            torch.get_device_module(kind).synchronize()
            samples[name].append((returned - start, time.perf_counter() - start))
    medians = {name: np.median(times[2:], axis=0) * 1e6 for name, times in samples.items()}
    return {name: (host, total) for name, (host, total) in medians.items()}
