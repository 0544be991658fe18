"""The peak memory of building and of loading a model whose weights lie outside its library.

`byoc build` and `byoc run` are processes of their own, on the CPU back end, whose memory is all the
host's. The same model with tiny layers shows what Python and its packages take. The status is 1 if
a peak is over 1.3 times the weights. It needs no GPU, and twice the weights' size on the disk.
"""

import argparse
import multiprocessing
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tabulate import tabulate

_LIMIT = 1.3
_WIDTH, _TINY_WIDTH = 4096, 16
_LAYER_BYTES = 2 * _WIDTH**2


def _write_pt2(file: Path, layers: int, width: int, kind: str) -> None:
    import torch

    def layer() -> torch.nn.Module:
        if kind == "conv":
            return torch.nn.Conv2d(width // 4, width // 4, 4, 4, 3, bias=False, dtype=torch.half)
        return torch.nn.Linear(width, width, bias=False, dtype=torch.half)

    model = torch.nn.Sequential(*(layer() for _ in range(layers)))
    example = torch.ones((2, width // 4, 2, 2) if kind == "conv" else (2, width), dtype=torch.half)
    shapes = [{0: torch.export.Dim.DYNAMIC}]
    torch.export.save(torch.export.export(model, (example,), dynamic_shapes=shapes), file)


def _write_onnx(file: Path, layers: int, width: int, kind: str) -> None:
    import numpy as np
    from onnx import TensorProto, helper

    values = np.random.default_rng(0).standard_normal(width**2, np.float32) / width**0.5
    data, is_conv, channels = values.astype("float16").tobytes(), kind == "conv", width // 4
    shape = ["batch", channels, 2, 2] if is_conv else ["batch", width]
    ends = [helper.make_tensor_value_info(f"x{n}", TensorProto.FLOAT16, shape) for n in (0, layers)]
    graph = helper.make_graph([], "layers", ends[:1], ends[1:])
    operator, attrs = ("Conv", {"strides": [4, 4], "pads": [3] * 4}) if is_conv else ("MatMul", {})
    with file.with_suffix(".data").open("wb") as stream:
        for at in range(layers):
            span = {
                "location": Path(stream.name).name,
                "offset": stream.tell(),
                "length": len(data),
            }
            stream.write(data)
            graph.initializer.add(
                name=f"w{at}",
                dims=[channels, channels, 4, 4] if is_conv else [width, width],
                data_type=TensorProto.FLOAT16,
                data_location=TensorProto.EXTERNAL,
                external_data=[{"key": key, "value": str(value)} for key, value in span.items()],
            )
            graph.node.append(
                helper.make_node(operator, [f"x{at}", f"w{at}"], [f"x{at + 1}"], **attrs)
            )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)])
    file.write_bytes(model.SerializeToString())


def _measured(*command: str | Path) -> tuple[int, float]:
    """The peak resident bytes, and the CPU seconds."""
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise SystemExit(f"this failed: {' '.join(map(str, command))}")
    return usage.ru_maxrss << 10, usage.ru_utime + usage.ru_stime


def _stages(
    suffix: str, layers: int, width: int, args: argparse.Namespace
) -> dict[str, tuple[int, float]]:
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        model, library, weights = (Path(folder, f"m.{s}") for s in (suffix, "so", "safetensors"))
        # A child's peak starts at its parent's size, so this process stays small.
        writer = multiprocessing.Process(
            target=_write_pt2 if suffix == "pt2" else _write_onnx,
            args=(model, layers, width, args.layers),
        )
        writer.start()
        writer.join()
        byoc, outside = (sys.executable, "-m", "byoc"), ("--weights", weights)
        dtype = ("--dtype", args.dtype) if args.dtype else ()
        sizes = f"batch,{width // 4},2,2" if args.layers == "conv" else f"batch,{width}"
        options = ("--shape", f"{'input' if suffix == 'pt2' else 'x0'}={sizes}", *dtype)
        build = _measured(*byoc, "build", model, "--arch=cpu", "-o", library, *outside, *options)
        return {"build": build, "run": _measured(*byoc, "run", library, *outside, "--size=batch=1")}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gib", type=float, nargs="+", default=[1, 4], help="of weights")
    parser.add_argument("--formats", nargs="+", choices=("pt2", "onnx"), default=["pt2", "onnx"])
    parser.add_argument(
        "--layers",
        choices=("linear", "conv"),
        default="linear",
        help="a convolution's filter is rearranged when it is loaded",
    )
    parser.add_argument("--dtype", choices=("bfloat16",), help="convert the weights when loading")
    parser.add_argument("--folder", help="for the files (default: the temporary folder)")
    args = parser.parse_args()
    rows = []
    for suffix in args.formats:
        bare = _stages(suffix, 1, _TINY_WIDTH, args)
        for gib in args.gib:
            layers = max(1, round(gib * 2**30 / _LAYER_BYTES))
            size = layers * _LAYER_BYTES
            for stage, (peak, seconds) in _stages(suffix, layers, _WIDTH, args).items():
                more = (peak - bare[stage][0]) / size
                rows.append([suffix, size / 2**30, stage, peak / 2**30, peak / size, more, seconds])
    headers = ["file", "GiB", "stage", "peak GiB", "peak/weights", "beyond a tiny model's", "CPU s"]
    print(tabulate(rows, headers, floatfmt=".2f"))
    return int(any(row[4] > _LIMIT for row in rows))


if __name__ == "__main__":
    sys.exit(main())
