"""Checks a pretrained model that onnxruntime quantised: python -m scripts.check_quantised

MiniLM is downloaded from Hugging Face, quantised in each of onnxruntime's ways, and built with open
sizes. Its results must be onnxruntime's, and no matmul may stay outside a region.
"""

import argparse
import logging
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from huggingface_hub import hf_hub_download
from onnxruntime.quantization import QuantFormat, quantize_dynamic
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from tabulate import tabulate
from transformers import AutoTokenizer

import byoc
from byoc.runner import Runner
from examples.models.offloading import left_outside

MODEL = "Xenova/all-MiniLM-L6-v2"
SENTENCES = [
    "Weights of four bits stay packed.",
    "The river rose in the night, and took the bridge.",
]


def by_blocks(**settings: object) -> Callable[[str, Path], None]:
    def write(source: str, file: Path) -> None:
        # The quantiser raises a model's opset without converting its operators.
        model = onnx.version_converter.convert_version(onnx.load(source), 21)
        quantiser = MatMulNBitsQuantizer(model, **settings)
        quantiser.process()
        quantiser.model.save_model_to_file(str(file))

    return write


# With the share of the quantisation's own error by which the results may differ. Where activations
# are quantised too, a last bit moves a value to the next step, and later layers spread that.
WAYS = {
    "MatMulNBits, 4 bits": (by_blocks(block_size=128), 1e-3),
    "MatMulNBits, 8 bits, symmetric": (by_blocks(bits=8, block_size=32, is_symmetric=True), 1e-2),
    "DequantizeLinear by blocks": (by_blocks(block_size=64, quant_format=QuantFormat.QDQ), 1e-3),
    "quantize_dynamic": (quantize_dynamic, 0.5),
}


def reference(file: str | Path, inputs: dict[str, np.ndarray]) -> np.ndarray:
    """Without its optimiser, which would quantise the activations of some matmuls."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(file, options).run(None, inputs)[0]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="cpu")
    target = parser.parse_args().target
    logging.disable(logging.WARNING)
    source = hf_hub_download(MODEL, "onnx/model.onnx")
    tokens = AutoTokenizer.from_pretrained(MODEL)(SENTENCES, padding=True, return_tensors="np")
    inputs = {name: tokens[name] for name in ("input_ids", "attention_mask", "token_type_ids")}
    exact, rows, failed = reference(source, inputs), [], False
    for name, (write, share) in WAYS.items():
        with tempfile.TemporaryDirectory() as folder:
            write(source, file := Path(folder, "model.onnx"))
            wanted, mod = reference(file, inputs), byoc.load(file)
            (built := byoc.compile(mod, target)).export_library(library := f"{folder}/model.so")
            size = Path(library).stat().st_size / file.stat().st_size
        (got,) = Runner(built)(*inputs.values())
        error, own = (np.linalg.norm(x - wanted) / np.linalg.norm(wanted) for x in (got, exact))
        outside = left_outside(mod)
        failed |= bool(outside) or not error <= share * own or size > 1.1
        rows.append([name, " ".join(outside) or "none", error, own, size])
    headers = ["way", "left outside", "error", "the quantisation's", "library, of the file"]
    print(tabulate(rows, headers, "github", floatfmt=("", "", ".1e", ".1e", ".2f")))
    return failed


if __name__ == "__main__":
    sys.exit(main())
