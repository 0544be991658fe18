"""Checks seeded random graphs: python -m scripts.check_graphs [--target cpu] [--count 10000]

Each graph's partition must be well formed and stable, and its values those of a float64 reference,
within what rounding may do to that graph. Memory is poisoned first. A line names each failed seed.
"""

import argparse
import sys
import traceback
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context

from tqdm import tqdm

from tests.support import verdicts
from tests.support.generator import RandomGraph


def outcome(target: str, seed: int) -> int | str:
    """The number of results that were compared within a telling bound, or what went wrong."""
    try:
        if target == "tvm":
            return verdicts.check_plain_tvm(RandomGraph(seed, collectives=False))
        if target == "schedules":
            return verdicts.check_gpu_schedules(RandomGraph(seed, collectives=False))
        return verdicts.check(RandomGraph(seed, collectives=target == "cpu"), target)
    except Exception as error:
        return " ".join(traceback.format_exception_only(error)[-1].split())[:200]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="cpu", help="cpu, sm_90a..., schedules or tvm")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=10_000)
    parser.add_argument("--jobs", type=int, default=1)
    args = parser.parse_args()
    seeds = range(args.first, args.first + args.count)
    failed = telling = 0
    with ProcessPoolExecutor(args.jobs, get_context("spawn")) as pool:
        outcomes = pool.map(partial(outcome, args.target), seeds)
        for seed, result in zip(tqdm(seeds, unit="graph", disable=None), outcomes, strict=True):
            if isinstance(result, str):
                failed += 1
                tqdm.write(f"seed {seed}: {result}")
            else:
                telling += result > 0
    print(f"{len(seeds)} graphs: {failed} failed, {telling} agree within a telling bound")
    sys.exit(failed > 0)


if __name__ == "__main__":
    main()
