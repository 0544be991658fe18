"""Real ranks: MPI anywhere, NCCL where there is a GPU. The checks themselves are in ranks/."""

import re
import signal
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
HALO_EXAMPLE, LLAMA_EXAMPLE = EXAMPLES / "halo_exchange.py", EXAMPLES / "tensor_parallel_llama.py"


def checks_in(*modules):
    texts = [(Path(__file__).parent / "ranks" / f"{name}.py").read_text() for name in modules]
    return re.findall(r"^def (check_\w+)", "\n".join(texts), re.MULTILINE)


def on_gpu(*values, id):
    return pytest.param(*values, id=id, marks=pytest.mark.gpu)


NCCL_JOBS = [on_gpu("device", count, id=f"nccl{count}") for count in (2, 4)]
JOBS = [pytest.param("host", count, id=f"mpi{count}") for count in (2, 3, 4)] + NCCL_JOBS


@pytest.mark.parametrize("check", checks_in("collective_checks", "buffer_checks", "forest_checks"))
@pytest.mark.parametrize(("memory", "count"), JOBS)
def test_values(launch, memory, count, check):
    launch("values.py", count, memory).require(check)


@pytest.mark.parametrize("check", checks_in("device_checks"))
@pytest.mark.parametrize(("memory", "count"), NCCL_JOBS)
def test_streams_and_graphs(launch, memory, count, check):
    launch("values.py", count, memory).require(check)


@pytest.mark.parametrize(("memory", "count"), JOBS)
def test_exit_is_clean_with_channels_and_graphs_alive(launch, memory, count):
    outcome = launch("values.py", count, memory)
    assert outcome.statuses == [0], outcome.output


def test_mpi_is_called_only_from_threads_that_it_permits(launch):
    launch("funneled.py", 2).require("check_other_threads_are_refused")


def test_an_absent_mpi_rank_is_an_error_that_ends_the_job(launch):
    outcome = launch("host_faults.py", 2)
    outcome.require("check_an_absent_rank", ranks=[0])
    assert outcome.statuses not in ([0], ["timed out"])


def test_values_over_gloo(launch, torchrun_environment):
    outcome = launch("values.py", 3, "host", environment=torchrun_environment)
    for check in checks_in("collective_checks", "buffer_checks", "forest_checks"):
        if "_mpi_" not in check:
            outcome.require(check)
    assert outcome.statuses == [0, 0, 0], outcome.output


@pytest.mark.parametrize("moment", ["between_calls", "within_a_call"])
def test_a_rank_that_is_killed_is_named_over_gloo(launch, torchrun_environment, moment):
    outcome = launch("killed.py", 3, moment, "600", environment=torchrun_environment)
    for rank in (0, 1):
        assert re.search(f"rank {rank} ends: .*, but rank 2 has died", outcome.output), (
            outcome.output
        )
    assert outcome.statuses == [1, 1, -signal.SIGKILL]


def test_a_rank_that_is_killed_is_named_over_mpi(launch):
    if not Path(sys.executable).with_name("mpiexec").exists():
        pytest.skip("only MPICH's launcher can be told to leave the other ranks running")
    # The launcher kills every rank if it reaps a child that a signal ended, whatever its options.
    # A shell turns the signal into a status, and must outlive the launcher's notice of the death.
    shell = ("sh", "-c", 'trap : USR1; "$@"; exit $?', "sh")
    python = ("-disable-auto-cleanup", *shell, sys.executable)
    outcome = launch("killed.py", 3, "within_a_call", "3", python=python)
    # The first rank to exit ends the job.
    assert set(re.findall(r"ends: .*?\. (Rank .*?) is dead", outcome.output)) == {"Rank 2"}
    assert outcome.statuses not in ([0], ["timed out"])


@pytest.mark.parametrize("memory", ["host", on_gpu("device", id="device")])
def test_ranks_launched_as_torchrun_does(launch, torchrun_environment, memory):
    outcome = launch("torch_launch.py", 2, memory, environment=torchrun_environment)
    for check in checks_in("torch_launch"):
        outcome.require(check)
    assert outcome.statuses == [0, 0], outcome.output


def test_a_job_that_torchrun_restarts_on_two_nodes_connects_again(launch, torchrun_environment):
    torchrun = (
        *(sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--max-restarts=1"),
        *("--rdzv-backend=c10d", "--rdzv-conf=is_host=0", "--local-addr=127.0.0.1"),
        f"--rdzv-endpoint=127.0.0.1:{torchrun_environment(0, 2)['MASTER_PORT']}",
    )
    outcome = launch("restarted.py", 2, environment=lambda *_: {}, python=torchrun)
    outcome.require("check_the_second_attempt_connects")
    assert sorted(re.findall(r"restart count (\d)", outcome.output)) == ["0", "1"]
    assert outcome.statuses == [0, 0], outcome.output


def test_the_halo_example_over_mpi(launch):
    outcome = launch(HALO_EXAMPLE, 3)
    assert outcome.output.count("largest difference from one rank: 0.0") == 3, outcome.output
    assert outcome.statuses == [0]


@pytest.mark.gpu
def test_the_halo_example_over_nccl(launch, torchrun_environment):
    outcome = launch(HALO_EXAMPLE, 3, "--gpu", environment=torchrun_environment)
    assert outcome.output.count("largest difference from one rank: 0.0") == 3, outcome.output
    assert outcome.statuses == [0, 0, 0]


GPU_JOBS = [on_gpu("gpu", count, id=f"gpu{count}") for count in (2, 4)]
REGION_JOBS = [pytest.param("host", count, id=f"mpi{count}") for count in (2, 3)] + GPU_JOBS


@pytest.mark.parametrize("check", [c for c in checks_in("regions") if "on_gpu" not in c])
@pytest.mark.parametrize(("memory", "count"), REGION_JOBS)
def test_regions(launch, memory, count, check):
    launch("regions.py", count, memory).require(check)


@pytest.mark.parametrize("check", [c for c in checks_in("regions") if "on_gpu" in c])
@pytest.mark.parametrize(("memory", "count"), GPU_JOBS)
def test_regions_on_the_gpu_alone(launch, memory, count, check):
    launch("regions.py", count, memory).require(check)


@pytest.mark.parametrize(("memory", "count"), REGION_JOBS)
def test_regions_exit_cleanly(launch, memory, count):
    outcome = launch("regions.py", count, memory)
    assert outcome.statuses == [0], outcome.output


def test_the_llama_example_over_mpi(launch):
    outcome = launch(LLAMA_EXAMPLE, 4)
    assert outcome.output.count("equals the whole block") == 2 * 4, outcome.output
    for region in ("matmul_all_reduce", "matmul_reduce_scatter", "all_gather_matmul"):
        assert outcome.output.count(f" nccl.{region} ") == 2, outcome.output
    assert outcome.statuses == [0]


@pytest.mark.parametrize("count", [on_gpu(count, id=f"gpu{count}") for count in (2, 4)])
def test_the_llama_example_over_nccl(launch, torchrun_environment, count):
    outcome = launch(LLAMA_EXAMPLE, count, "--gpu", environment=torchrun_environment)
    assert outcome.output.count("equals the whole block") == 2 * count, outcome.output
    assert outcome.statuses == [0] * count
