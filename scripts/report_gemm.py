"""Tables and a plot of bench_gemm's --json: python -m scripts.report_gemm FILE [--plot FILE.png]"""

import argparse
import json
from pathlib import Path
from typing import Any

from scripts.lib.gemm_tables import OURS, print_suite, speed

_PLOT_TOP = 2.0


def plot(results: dict[str, Any], path: Path) -> None:
    from matplotlib import pyplot

    peers = {"plain": "cuBLAS", "fused": "cuBLASLt", "fp8": "torch._scaled_mm"}
    figure, panels = pyplot.subplots(1, 3, figsize=(11, 3.6), sharey=True, layout="constrained")
    for panel, (suite, peer) in zip(panels, peers.items(), strict=True):
        rows = results["suites"][suite]
        modes = [mode for mode in OURS if mode in rows[0]["times"]]
        for mode, marker in zip(modes, "xo", strict=False):
            times = [row["times"][mode] for row in rows]
            speeds = [min(speed(row, mode), _PLOT_TOP) for row in rows]
            panel.scatter(times, speeds, 18, marker=marker, label=mode)
        last = modes[-1]
        best = max(rows, key=lambda row: speed(row, last))
        if speed(best, last) > _PLOT_TOP:
            text = f"{best['work']['label']}: {speed(best, last):.1f}  "
            panel.annotate(text, (best["times"][last], _PLOT_TOP), ha="right", va="center")
        peer += " or torch.compile" * ("torch.compile" in rows[0]["times"])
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
