"""Tables and a plot of bench_gemm's --json: python -m scripts.report_gemm FILE [--plot FILE.png]"""

import argparse
import json
import statistics
from pathlib import Path
from typing import Any

from tabulate import tabulate

OURS = ("untuned", "tuned")
_SHORT_TYPES = {"float16": "fp16", "bfloat16": "bf16", "float8_e4m3fn": "e4m3"}
_PLOT_TOP = 2.0
Row = dict[str, Any]


def speed(row: Row, mode: str) -> float:
    """Over that of the fastest peer."""
    return min(time for name, time in row["times"].items() if name not in OURS) / row["times"][mode]


def _cells(row: Row, modes: list[str]) -> list[str]:
    work = row["work"]
    sizes = [work[name] for name in ("batch", "m", "n", "k")]
    return [
        work["label"] + ("" if work["form"] in ("plain", "qkv") else f", {work['form']}"),
        ", ".join(map(str, sizes)),
        _SHORT_TYPES[work["dtype"]],
        f"{row['floor']:.1f} {row['bound']}",
        *(f"{time:.1f}" for time in row["times"].values()),
        *(f"{speed(row, mode):.2f}" for mode in modes),
    ]


def print_suite(suite: str, rows: list[Row]) -> None:
    modes = [mode for mode in OURS if mode in rows[0]["times"]]
    headers = [suite, "batch, M, N, K", "type", "floor", *rows[0]["times"]]
    headers += [f"{mode} x" for mode in modes]
    print(tabulate([_cells(r, modes) for r in rows], headers, "github", disable_numparse=True))
    for mode in modes:
        speeds = [speed(row, mode) for row in rows]
        mean = statistics.geometric_mean(speeds)
        print(f"{suite}, {mode}: geometric mean {mean:.3f}, worst {min(speeds):.3f}")


def plot(results: dict[str, Any], path: Path) -> None:
    from matplotlib import pyplot

    peers = {"plain": "cuBLAS", "fused": "cuBLASLt or torch.compile", "fp8": "torch._scaled_mm"}
    figure, panels = pyplot.subplots(1, 3, figsize=(11, 3.6), sharey=True, layout="constrained")
    for panel, (suite, peer) in zip(panels, peers.items(), strict=True):
        rows = results["suites"][suite]
        for mode, marker in zip(OURS, "xo", strict=True):
            times = [row["times"][mode] for row in rows]
            speeds = [min(speed(row, mode), _PLOT_TOP) for row in rows]
            panel.scatter(times, speeds, 18, marker=marker, label=mode)
        best = max(rows, key=lambda row: speed(row, "tuned"))
        if speed(best, "tuned") > _PLOT_TOP:
            text = f"{best['work']['label']}: {speed(best, 'tuned'):.1f}  "
            panel.annotate(text, (best["times"]["tuned"], _PLOT_TOP), ha="right", va="center")
        panel.axhline(1, color="grey", linewidth=0.8, zorder=0)
        panel.set(xscale="log", xlabel="our microseconds", title=f"{suite}, beside {peer}")
    panels[0].set_ylabel(f"speed over the peer's, {results['card']}")
    panels[-1].legend(loc="upper right")
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("--plot", type=Path, help="needs matplotlib")
    args = parser.parse_args()
    results = json.loads(args.results.read_text())
    for suite, rows in results["suites"].items():
        if rows:
            print_suite(suite, rows)
    if args.plot:
        plot(results, args.plot)


if __name__ == "__main__":
    main()
