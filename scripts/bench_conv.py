"""Times convolutions of every kind beside cuDNN's best: python -m scripts.bench_conv

Ours always adds a bias and applies a ReLU. It is held against PyTorch's fastest way to convolve
alone, and against its fastest with both, over the two layouts and cuDNN's own search. Each
contender has its tensors in its own layout, and runs as a CUDA graph after the L2 cache was
emptied. They take turns, and the median counts. Values are checked first.
"""

import argparse
import functools
import re
import statistics
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import tvm
import tvm_ffi
from tabulate import tabulate
from tvm import relax
from tvm.relax import op

import byoc
from scripts.lib.cold_timing import cold_microseconds

ROUNDS, LAUNCHES = 7, 4
TOLERANCE = 2e-3
Contender = Callable[[torch.Tensor], torch.Tensor]


class Work(NamedTuple):
    """`image` is (images, sizes...). Channels and filters count those of all groups."""

    image: tuple[int, ...]
    channels: int
    filters: int
    taps: int | tuple[int, ...]
    stride: int | tuple[int, ...] = 1
    padding: int | tuple[int, ...] = 0
    groups: int = 1
    transposed: bool = False
    dilation: int = 1

    @property
    def space(self) -> str:
        return "DHW"[1 - len(self.image) :]

    def each(self, value: int | tuple[int, ...]) -> tuple[int, ...]:
        return value if isinstance(value, tuple) else (value,) * len(self.space)

    @property
    def filter_shape(self) -> tuple[int, ...]:
        whole, parted = (self.channels, self.filters)[:: 1 if self.transposed else -1]
        return whole, parted // self.groups, *self.each(self.taps)


def depthwise(image: tuple[int, ...], channels: int, taps: int, stride: int = 1) -> Work:
    return Work(image, channels, channels, taps, stride, taps // 2, channels)


def grouped(side: int, channels: int, width: int, stride: int = 1) -> Work:
    return Work((32, side, side), channels, channels, 3, stride, 1, channels // width)


WORKS = {
    "1-D Whisper 1": Work((4, 3000), 80, 768, 3, 1, 1),
    "1-D Whisper 2": Work((4, 3000), 768, 768, 3, 2, 1),
    "1-D wav2vec2 1": Work((4, 160000), 1, 512, 10, 5),
    "1-D wav2vec2 positions": Work((4, 499), 768, 768, 128, 1, 64, 16),
    "depthwise ConvNeXt 56": depthwise((32, 56, 56), 96, 7),
    "depthwise ConvNeXt 14": depthwise((32, 14, 14), 384, 7),
    "depthwise ConvNeXt 7": depthwise((32, 7, 7), 768, 7),
    "depthwise MobileNet 56": depthwise((32, 56, 56), 144, 3),
    "depthwise MobileNet 112 halved": depthwise((32, 112, 112), 96, 3, 2),
    "depthwise MobileNet 14": depthwise((32, 14, 14), 576, 3),
    "depthwise EfficientNet 28": depthwise((32, 28, 28), 240, 5),
    "depthwise Conformer": depthwise((16, 500), 512, 31),
    "depthwise Mamba": Work((4, 2048), 1536, 1536, 4, 1, 3, 1536),
    "depthwise X3D": depthwise((4, 16, 28, 28), 108, 3),
    "grouped ResNeXt 4": grouped(56, 128, 4),
    "grouped ResNeXt 8": grouped(28, 256, 8),
    "grouped ResNeXt 16 halved": grouped(28, 512, 16, 2),
    "grouped ResNeXt 32": grouped(7, 1024, 32),
    "grouped RegNet 24": grouped(14, 576, 24),
    "grouped RegNet 56": grouped(14, 896, 56),
    "transposed U-Net": Work((8, 64, 64), 256, 128, 2, 2, transposed=True),
    "transposed DCGAN": Work((64, 16, 16), 256, 128, 4, 2, 1, transposed=True),
    "transposed DCGAN last": Work((64, 32, 32), 64, 3, 4, 2, 1, transposed=True),
    "transposed HiFi-GAN": Work((4, 4096), 256, 128, 16, 8, 4, transposed=True),
    "transposed 3x3": Work((16, 56, 56), 128, 64, 3, 2, 1, transposed=True),
    "transposed to 32": Work((4, 65536), 64, 32, 4, 2, 1, transposed=True),
    "transposed 3-D U-Net": Work((2, 16, 32, 32), 128, 64, 2, 2, transposed=True),
    "3-D ResNet 56": Work((4, 16, 56, 56), 64, 64, 3, 1, 1),
    "3-D ResNet 14": Work((4, 4, 14, 14), 256, 256, 3, 1, 1),
    "3-D ResNet stem": Work((4, 16, 112, 112), 3, 64, (3, 7, 7), (1, 2, 2), (1, 3, 3)),
    "channels 45": Work((32, 56, 56), 45, 64, 3, 1, 1),
    "channels 100 to 50": Work((32, 28, 28), 100, 50, 3, 1, 1),
    "channels 16": Work((32, 112, 112), 16, 16, 3, 1, 1),
    "channels 32 to 128": Work((32, 56, 56), 32, 128, 3, 1, 1),
    "channels 32, vocoder": Work((4, 65536), 32, 32, 7, 1, 9, dilation=3),
    "channels 16, 3-D": Work((2, 32, 64, 64), 16, 16, 3, 1, 1),
    "channels 3, MobileNet stem": Work((32, 224, 224), 3, 32, 3, 2, 1),
}


def module(works: Sequence[Work]) -> tvm.IRModule:
    """A function for each work, named `work0`, `work1`... Filters lie as PyTorch has them."""
    builder = relax.BlockBuilder()
    for number, work in enumerate(works):
        shapes = (*work.image, work.channels), work.filter_shape, (work.filters,)
        x, w, b = params = [
            relax.Var(name, relax.TensorType(shape, "float16"))
            for name, shape in zip("xwb", shapes, strict=True)
        ]
        build = getattr(op.nn, f"conv{len(work.space)}d{'_transpose' * work.transposed}")
        settings = {"dilation": work.dilation, "data_layout": f"N{work.space}C"}
        with builder.function(f"work{number}", params, {"num_input": 1}):
            with builder.dataflow():
                y = build(x, w, work.stride, work.padding, groups=work.groups, **settings)
                result = builder.emit_output(op.nn.relu(y + b))
            builder.emit_func_output(result)
    return builder.get()


def through_library(machine: Any, name: str, *weights: torch.Tensor) -> Contender:
    def stream() -> Any:
        return tvm_ffi.use_raw_stream(tvm.cuda(), torch.cuda.current_stream().cuda_stream)

    with stream():
        prepared = machine[f"{name}_transform_params"](*map(tvm_ffi.from_dlpack, weights))

    def call(x: torch.Tensor) -> torch.Tensor:
        with stream():
            return torch.from_dlpack(machine[f"{name}_prepared"](tvm_ffi.from_dlpack(x), *prepared))

    return call


def peers(work: Work, w: torch.Tensor, b: torch.Tensor) -> dict[str, Contender]:
    """Only an image of two or three axes keeps its channels last, so `w` and they have those."""
    flat = len(work.space) == 1
    stride, padding, dilation = (
        [idle] * flat + list(work.each(value))
        for value, idle in ((work.stride, 1), (work.padding, 0), (work.dilation, 1))
    )
    settings = stride, padding, dilation, work.transposed, [0] * len(stride), work.groups
    found: dict[str, Contender] = {
        "alone": lambda x: torch.convolution(x, w, None, *settings),
        "apart": lambda x: torch.convolution(x, w, b, *settings).relu_(),
    }
    if not work.transposed:
        found["fused"] = lambda x: torch.cudnn_convolution_relu(x, w, b, *settings[:3], work.groups)
    return found


def captured(call: Contender, images: Sequence[torch.Tensor], kept: list) -> torch.cuda.CUDAGraph:
    # This also fills TVM's memory pool, which must not grow during a capture.
    warm = [call(x) for x in images]
    del warm
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    kept += [call, images, [call(x) for x in images]]
    graph.capture_end()
    return graph


def measure(work: Work, library: Callable[..., Contender]) -> dict[str, float]:
    random = functools.partial(torch.randn, device="cuda", dtype=torch.float16)
    images = [random(*work.image, work.channels) for _ in range(LAUNCHES)]
    w, b = random(work.filter_shape), random(work.filters)
    w *= (w.numel() / work.filters) ** -0.5
    ours, kept = library(w, b), []
    got = ours(images[0]).float()
    graphs = {"byoc": captured(ours, images, kept)}
    first = [x.movedim(-1, 1) for x in images]
    if len(work.space) == 1:
        first, w = [x.unsqueeze(2) for x in first], w.unsqueeze(2)
    wanted = peers(work, w, b)["apart"](first[0]).movedim(1, -1).reshape(got.shape).float()
    if not (error := ((got - wanted).norm() / wanted.norm()).item()) < TOLERANCE:
        raise SystemExit(f"byoc is off by {error:.2g} on {work}")
    last = torch.channels_last if w.ndim == 4 else torch.channels_last_3d
    for layout in (last, torch.contiguous_format):
        own = [x.contiguous(memory_format=layout) for x in first]
        for name, call in peers(work, w.contiguous(memory_format=layout), b).items():
            try:
                call(own[0])
            except RuntimeError:
                continue  # cuDNN has no engine for it
            graphs[f"{name} {layout}"] = captured(call, own, kept)
    return cold_microseconds(graphs, LAUNCHES, ROUNDS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a regular expression for the names")
    args = parser.parse_args()
    works = {name: work for name, work in WORKS.items() if re.search(args.only, name)}
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True
    machine = relax.VirtualMachine(byoc.compile(module(list(works.values()))), tvm.cuda())
    torch.cuda.set_stream(torch.cuda.Stream())
    table = []
    for number, (name, work) in enumerate(works.items()):
        times = measure(work, functools.partial(through_library, machine, f"work{number}"))
        ours = times.pop("byoc")
        alone = min(time for way, time in times.items() if way.startswith("alone"))
        both = min(time for way, time in times.items() if not way.startswith("alone"))
        table.append([name, alone, both, ours, alone / ours, both / ours])
    means = [statistics.geometric_mean(row[column] for row in table) for column in (4, 5)]
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}; fp16, microseconds")
    headers = ["work", "alone", "with bias and ReLU", "byoc", "speed, alone", "speed, with both"]
    table.append(["geometric mean", None, None, None, *means])
    print(tabulate(table, headers, "github", floatfmt=("", ".1f", ".1f", ".1f", ".2f", ".2f")))


if __name__ == "__main__":
    main()
