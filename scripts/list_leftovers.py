"""Lists what no region takes in the benchmark's models: python -m scripts.list_leftovers [MODEL...]

It needs no GPU, and builds nothing. The status is 1 if an operator would run in PyTorch.
"""

import argparse
import sys
from collections import Counter
from typing import Any

import torch

from byoc.compiler import pipeline
from byoc.compiler.options import Options, resolve_target
from byoc.page.estimates import INVISIBLE
from byoc.patterns.graph.nodes import Graph
from scripts.lib.imported_models import imported, model_names


def left_to_tvm(mod: Any, target: str) -> tuple[int, Counter[str], Counter[str]]:
    """The calls of regions, the operators beside them, and the reasons that the report gives."""
    parts, report = pipeline.explained(mod, Options(target))
    nodes = Graph(pipeline.prepared(parts)["main"].body).nodes
    operators = Counter(node.op for node in nodes if node.op not in INVISIBLE)
    reasons = Counter(f"{row.operator}: {row.reason}" for row in report.left_behind)
    return operators.pop("call", 0), operators, reasons


def _listed(operators: Counter[str]) -> str:
    return ", ".join(f"{count} {name}" for name, count in operators.most_common()) or "nothing"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help="as for bench_models")
    parser.add_argument("--tiny", action="store_true", help="the tiny variants, which are quicker")
    parser.add_argument("--target", default="sm_90a", type=resolve_target)
    parser.add_argument("--dtype", choices=("float16", "bfloat16", "float32"), help="convert them")
    args = parser.parse_args()
    everywhere, falls_back = Counter[str](), False
    for name in model_names(parser, args.models):
        summary = imported(name, tiny=args.tiny, dtype=args.dtype and getattr(torch, args.dtype))
        regions, operators, reasons = 0, Counter[str](), Counter[str]()
        for mod, _ in summary.modules:
            calls, left, why = left_to_tvm(mod, args.target)
            regions, operators, reasons = regions + calls, operators + left, reasons + why
        reasons += Counter(f"in PyTorch, {row.operator}: {row.reason}" for row in summary.fallbacks)
        print(f"{name}: {regions} calls of regions; left to TVM: {_listed(operators)}")
        print("".join(f"  {count} {why}\n" for why, count in reasons.items()), end="", flush=True)
        everywhere += operators
        falls_back |= bool(summary.fallbacks)
    print(f"\nleft to TVM in all: {_listed(everywhere)}")
    return falls_back


if __name__ == "__main__":
    sys.exit(main())
