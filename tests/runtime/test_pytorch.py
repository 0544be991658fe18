"""PyTorch's collectives as regions, on real ranks. `--sweep ranks=4` tries another number."""

import functools
import re
from pathlib import Path

import pytest

from tests.support.devices import both_devices

pytest.importorskip("torch.distributed")
ROOT = Path(__file__).parents[2]
MEMORY = {"cpu": "host", "cuda": "device"}
PROGRAM = (Path(__file__).parent / "ranks/dtensor_checks.py").read_text()
CHECKS = re.findall(r"^def (check_\w+)", PROGRAM, re.MULTILINE)


@pytest.fixture
def launch(launch):
    """With time for nvcc to build each graph."""
    return functools.partial(launch, seconds=900)


def numbered(rank, count):
    """The programs start torch.distributed from a file."""
    return {"RANK": str(rank), "WORLD_SIZE": str(count), "BYOC_COLLECTIVE_TIMEOUT": "150"}


@both_devices
@pytest.mark.sweep(ranks=[2])
@pytest.mark.parametrize("check", [check for check in CHECKS if "on_gpu" not in check])
def test_sharded_models_and_direct_calls(launch, check, ranks, device):
    outcome = launch("dtensor_checks.py", ranks, MEMORY[device], environment=numbered)
    outcome.require(check)
    assert outcome.statuses == [0] * ranks, outcome.output


@pytest.mark.gpu
@pytest.mark.parametrize("check", [check for check in CHECKS if "on_gpu" in check])
def test_on_the_gpu_alone(launch, check):
    launch("dtensor_checks.py", 2, "device", environment=numbered).require(check)


def decode(launch, ranks, device, check):
    pytest.importorskip("transformers")
    if "transformers" in check:
        pytest.importorskip("accelerate")
    outcome = launch("decoder_checks.py", ranks, MEMORY[device], check, environment=numbered)
    outcome.require(check)
    assert outcome.statuses == [0] * ranks, outcome.output


@both_devices
@pytest.mark.sweep(ranks=[2], plan=["a_plan_by_heads"])
def test_a_decoder_generates_the_whole_models_tokens(launch, ranks, plan, device):
    """The other plans are `heads_that_do_not_divide` and `transformers_own_plan`."""
    decode(launch, ranks, device, f"check_{plan}")


@pytest.mark.gpu
@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_a_decoding_step_replays_as_one_graph(launch, ranks):
    decode(launch, ranks, "cuda", "check_on_gpu_a_step_is_one_graph")


@both_devices
@pytest.mark.sweep(peer=["aot_eager"])
def test_the_benchmark_counts_what_both_sides_send(launch, torchrun_environment, peer, device):
    def environment(rank, count):
        local = {"LOCAL_RANK": str(rank), "LOCAL_WORLD_SIZE": str(count)}
        return torchrun_environment(rank, count) | local

    settings = ["--width", "64", "--heads", "4", "--steps", "3x1", "--rounds", "1"]
    settings += ["--peer", "inductor"] if device == "cuda" else ["--peer", peer, "--cpu"]
    outcome = launch(ROOT / "scripts/bench_sharded.py", 2, *settings, environment=environment)
    assert outcome.statuses == [0, 0], outcome.output
    # Two all-reduces of 3 rows, of which each of two ranks sends all.
    sent = 2 * 3 * 64 * (2 if device == "cuda" else 4)
    rows = re.findall(rf"^\w.*? +2 +{sent}( +\d+){{3}}$", outcome.output, re.MULTILINE)
    assert len(rows) == (4 if device == "cuda" else 2), outcome.output
