"""Ranks that disagree, lag or die, on a GPU and on a simulated one: see ranks/device_faults.py."""

import functools
import os
import re
from pathlib import Path

import pytest

from byoc.codegen.gpu import local_gpu
from byoc.codegen.toolchain import compilers
from byoc.runtime import native

HERE = Path(__file__).parent
SIMULATED, TORCH, VM = (
    "simulated",
    *(pytest.param(c, marks=pytest.mark.gpu) for c in ("torch", "vm")),
)
SURVIVED = (
    "calls_and_replays_mix_when_one_card_lags",
    "a_long_exchange_arrives_whole",
    "a_new_shape_that_differs_leaves_the_channel_working",
    "known_shapes_differ",
    "known_buffers_differ",
    "known_replays_differ",
    "known_groups_differ",
    "known_transfers_differ",
    "a_known_transfer_meets_a_new_one",
    "a_known_shape_meets_a_new_one",
    "a_rank_skips_a_replay",
)
MISMATCH = r"RankMismatchError: .*rank 0 runs .* 4096 float32, but rank 1 runs .* 4094 float32"
FATAL = {
    "fatal_regions_differ": MISMATCH,
    "fatal_graphs_differ": MISMATCH,
    "fatal_a_graph_and_a_call_change_places": MISMATCH,
    "fatal_a_graph_times_out": r"CollectiveTimeoutError: rank 0 waited \d+ s for all_reduce",
    "fatal_nobody_who_reads_has_had_the_error": MISMATCH,
}


@pytest.fixture(scope="module")
def run_on(launch, tmp_path_factory):
    @functools.cache
    def environment_of(card):
        shared = {}
        if card == "simulated":
            source, folder = (
                (HERE / "simulated_card.cc").read_text(),
                tmp_path_factory.mktemp("card"),
            )
            job = compilers.host_job(source, shared=True, include_dirs=[native.SOURCE_DIR])
            (folder / "libcuda.so.1").symlink_to(job.run())
            searched = filter(None, [str(folder), os.environ.get("LD_LIBRARY_PATH")])
            shared["LD_LIBRARY_PATH"] = os.pathsep.join(searched)
            shared["BYOC_NCCL_LIBRARY"] = "libcuda.so.1"
        else:
            native.kernel_image(local_gpu().capability)
        native.library()  # No rank may be late for building it.
        return lambda rank, count: shared | {"BYOC_RANK": str(rank), "BYOC_COUNT": str(count)}

    def run(card, *checks, count=2, program="device_faults.py"):
        return launch(program, count, card, *checks, environment=environment_of(card))

    return run


@pytest.mark.parametrize("card", [SIMULATED, TORCH])
def test_faults_that_reach_the_caller_leave_the_process_running(run_on, card):
    outcome = run_on(card, *SURVIVED, count=3)
    for check in SURVIVED:
        outcome.require(check)
    assert outcome.statuses == [0, 0, 0], outcome.output


@pytest.mark.parametrize("card", [SIMULATED, TORCH])
def test_a_rank_that_dies_is_an_error(run_on, card):
    outcome = run_on(card, "a_rank_dies")
    outcome.require("a_rank_dies", [0])
    assert outcome.statuses == [0, 0], outcome.output


@pytest.mark.parametrize("card", [SIMULATED, TORCH])
def test_named_channels_the_link_and_the_first_version(run_on, card):
    outcome = run_on(card, count=3, program="card_channels.py")
    for check in (
        "check_a_region_finds_its_channel_by_name",
        "check_code_of_the_first_version_still_runs",
        "check_the_link_is_measured_once_and_never_in_a_capture",
    ):
        outcome.require(check)
    assert outcome.statuses == [0, 0, 0], outcome.output


def test_a_closed_channel_keeps_no_descriptor(run_on):
    run_on(SIMULATED, "a_closed_channel_keeps_no_descriptor").require(
        "a_closed_channel_keeps_no_descriptor"
    )


@pytest.mark.gpu
@pytest.mark.parametrize("check", ["a_channel_splits_by_its_id", "a_rank_never_connects"])
def test_connecting_by_an_id(run_on, check):
    outcome = run_on("torch", check)
    outcome.require(check)
    assert outcome.statuses == [0, 0], outcome.output


@pytest.mark.parametrize("check", FATAL)
@pytest.mark.parametrize("card", [SIMULATED, TORCH, VM])
def test_the_process_ends_before_a_failed_result_is_read(run_on, card, check):
    outcome = run_on(card, check)
    assert "has read" not in outcome.output
    for rank in (0, 1):
        assert re.search(f"byoc: ending rank {rank}, .*{FATAL[check]}", outcome.output), (
            outcome.output
        )
    assert outcome.statuses == [1, 1]
