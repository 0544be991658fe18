"""Estimates how long a launch takes, well enough to rank the candidates.

The Hopper model follows one block through its waves. scripts/fit_cost_model.py fits its rates to
measurements of random problems.
"""

from typing import Any, NamedTuple

import numpy as np

from .kernels import Choice, choices_for, kernels_for
from .launches import SM_COUNT, Launches, describe
from .spec import GemmSpec


class Rates(NamedTuple):
    """Times are in microseconds, for each KiB or each 1,024 elements where a size applies."""

    launch: float = 1.668
    launch_beside: float = 0.3617
    order_long: float = 0.05273
    order_m: float = 0.009186
    launch_cluster: float = 0.06676
    fill: float = 0.001537
    mma: float = 0.01885
    mma_busy: float = 0.0232
    mma_fp8: float = 0.5282
    exact_mma: float = 1.6
    exact_gap: float = 0.23
    shared: float = 0.002859
    step: float = 0.1683
    latency: float = 1.086
    link: float = 0.007651
    l2: float = 0.008964
    multicast: float = 0.1107
    multicast_step: float = 0.009292
    energy_l2: float = 0.0001619
    energy_shared: float = 0.0007315
    heat_time: float = 517.5
    heat_l2: float = 7.192e-05
    heat_mma: float = 0.006089
    heat_idle: float = 0.007014
    sharpness: float = 12.01
    memory: float = 0.0002596
    memory_again: float = 0.6718
    memory_sharpness: float = 5.511
    finish: float = 0.2781
    store: float = 0.03059
    store_narrow: float = 0.01006
    store_swapped: float = 0.1724
    instruction: float = 0.0002285
    instruction_alone: float = 0.006912
    operand: float = 0.02528
    operand_late: float = 0.09344
    hidden_slowdown: float = 2.298
    hidden_share: float = 0.1333
    split: float = 0.4796
    split_sum: float = 0.03029


def _slowest(power: float, *times: Any) -> Any:
    """A maximum with round corners: limits that are close get in each other's way."""
    return sum(time**power for time in times) ** (1 / power)


def _stage_time(x: Launches, r: Rates, blocks: Any, shared_lines: Any) -> Any:
    load = blocks / SM_COUNT
    # FP8 sums are promoted after each stage, and only other warp groups can hide that.
    slowdown = r.mma_busy * load + r.mma_fp8 * x.fp8 / x.teams**2
    mma = r.mma * x.tile_m * x.width / 1024 * (1 + slowdown)
    # Exact fp32 takes three products, and each warp group pauses to take its rows apart.
    mma += x.exact * (r.exact_mma * mma + r.exact_gap)
    stage = x.lines / 8
    # Each instruction reads 64 lines of one operand and the whole of the other.
    read = np.where(x.swapped, x.width * (64 + x.tile_m), x.tile_m * (64 + x.width)) / 512
    fetched = np.maximum(stage - r.multicast * shared_lines / 8, 0)
    limits = mma, r.shared * read, r.link * stage, r.l2 * fetched * load
    time = _slowest(r.sharpness, *limits, r.step, r.latency / (x.stages - 1))
    traffic = load * (r.energy_l2 * fetched + r.energy_shared * read)
    # A long kernel meets the power limit, where only the energy of its work counts.
    heat = np.tanh(x.full_waves * x.depth * mma / r.heat_time)
    energy = load * (r.heat_l2 * fetched + r.heat_mma * x.inside * x.tile_m * x.width / 1024)
    time += heat * (energy - np.tanh(r.heat_idle) * time)
    return time + traffic + r.multicast_step * (shared_lines > 0)


def _epilogue_time(x: Launches, r: Rates) -> Any:
    each = x.out_bytes / 2 * (r.store + r.store_narrow * x.extra_stores)
    each += r.store_swapped * x.swapped
    each += x.instructions * (r.instruction + r.instruction_alone / x.teams)
    registers = x.tile_m * x.width / 128 / np.minimum(x.teams, 2)
    each += x.full_operands * (r.operand + r.operand_late * (registers > 128))
    return r.finish + each * x.tile_m * x.tile_n / 1024


def hopper_microseconds(x: Launches, r: Rates) -> Any:
    epilogue = _epilogue_time(x, r)
    is_split, has_last = x.last_split > 1, x.last_blocks > 0
    full = x.depth * _stage_time(x, r, SM_COUNT, x.shared_lines)
    last_stage = _stage_time(x, r, x.last_blocks, x.shared_lines * ~is_split)
    last = np.ceil(x.depth / x.last_split) * last_stage * has_last
    waves = x.full_waves + has_last
    # One warp group's epilogue runs, more slowly, beside the other's MMAs.
    beside = r.hidden_slowdown * epilogue
    exposed = np.maximum(beside - full, 0) / 2 + r.hidden_share * epilogue
    between = np.where(x.pingpong, exposed, epilogue) * np.maximum(waves - 1, 0)
    blocks = np.where(x.full_waves > 0, SM_COUNT, x.last_blocks)
    memory = r.memory * (x.moved + r.memory_again * x.moved_again)
    body = _slowest(r.memory_sharpness, x.full_waves * full + last + between, memory)
    # Neighbours should share the larger operand, and write the same rows.
    order = 1 + (r.order_long * x.fast_is_long + r.order_m * x.fast_is_m) * memory / body
    summing = r.split * (x.received > 0) + r.split_sum * x.received
    # With half of the card free, the next kernel starts there.
    start = r.launch - r.launch_beside * (2 * blocks <= SM_COUNT)
    start += r.launch_cluster * (x.cluster > 1) + r.fill * (x.tile_m + x.width) / 8
    return start + body * order + summing + epilogue


def _multistage_microseconds(x: Launches) -> Any:
    """Not fitted: mma.sync has about half of WGMMA's rate."""
    stage = np.maximum(x.tile_m * x.width / 1024 * 0.035, (x.tile_m + x.width) / 8 * 0.018)
    return 3 + (x.full_waves + (x.last_blocks > 0)) * (x.depth + 3) * stage


def estimates(problem: GemmSpec, choices: list[Choice]) -> Any:
    """The microseconds of each choice; all of them use TMA, or none."""
    launches = describe(problem, choices)
    if choices[0].kernel.uses_tma:
        return hopper_microseconds(launches, Rates())
    return _multistage_microseconds(launches)


def estimate(problem: GemmSpec, choice: Choice) -> float:
    return float(estimates(problem, [choice])[0])


def ranked_choices(problem: GemmSpec, tma: bool) -> list[Choice]:
    """Every candidate, the most promising first."""
    choices = [c for kernel in kernels_for(problem, tma) for c in choices_for(problem, kernel)]
    return [choices[number] for number in np.argsort(estimates(problem, choices), kind="stable")]
