"""Modules from `byoc.shard` on real ranks, and `byoc run --ranks` under each launcher."""

from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from byoc.commands.cli import main
from tests.support import outside

ROOT = Path(__file__).resolve().parents[2]
MODEL, COMMAND = ROOT / "examples" / "mlp.py", ROOT / "tests" / "runtime" / "ranks" / "command.py"
CHECKS = ("check_decoding", "check_scattered_norms", "check_the_wrong_rank")


def test_over_mpi(launch):
    outcome = launch("sharded.py", 2, "host")
    for check in CHECKS:
        outcome.require(check)


@pytest.mark.gpu
@pytest.mark.parametrize("count", [2, 4])
def test_over_nccl_and_as_one_cuda_graph(launch, torchrun_environment, count):
    outcome = launch("sharded.py", count, "device", environment=torchrun_environment)
    for check in (*CHECKS, "check_a_step_as_one_graph"):
        outcome.require(check)
    assert outcome.statuses == [0] * count, outcome.output


def as_srun(torchrun):
    """Its variables, and a store in place of an MPI that srun could start."""
    names = {"RANK": "SLURM_PROCID", "WORLD_SIZE": "SLURM_STEP_NUM_TASKS"}
    return lambda *place: {names.get(name, name): v for name, v in torchrun(*place).items()}


@pytest.mark.parametrize(
    ("launcher", "is_built", "arch"),
    [
        ("mpiexec", True, "cpu"),
        ("torchrun", False, "cpu"),
        ("srun", True, "cpu"),
        pytest.param("torchrun", True, None, marks=pytest.mark.gpu),
    ],
)
def test_byoc_run(launch, request, tmp_path, launcher, is_built, arch):
    target, model = ["--arch", arch] * bool(arch), tmp_path / "mlp.so" if is_built else MODEL
    options = ["--size", "tokens=5", *target, "-o"]
    assert main(["run", str(MODEL), *options, str(tmp_path / "whole.npz")]) == 0
    if is_built:
        assert main(["build", str(MODEL), "--ranks", "2", *target, "-o", str(model)]) == 0
    environment = None if launcher == "mpiexec" else request.getfixturevalue("torchrun_environment")
    environment = as_srun(environment) if launcher == "srun" else environment
    arguments = "run", model, "--ranks", "2", *options, tmp_path / "ranks.npz"
    outcome = launch(COMMAND, 2, *arguments, environment=environment)
    assert set(outcome.statuses) == {0}, outcome.output
    assert outcome.output.count("output0") == 1
    got, wanted = (np.load(tmp_path / f"{name}.npz")["output0"] for name in ("ranks", "whole"))
    np.testing.assert_allclose(got, wanted, atol=0.02 * wanted.max())


def test_srun_without_mpi_or_a_store_is_told_of_both(launch):
    def plain_srun(rank, count):
        return {"SLURM_PROCID": str(rank), "SLURM_STEP_NUM_TASKS": str(count)}

    arguments = "run", MODEL, "--ranks", "2", "--arch", "cpu", "--size", "tokens=5"
    outcome = launch(COMMAND, 2, *arguments, environment=plain_srun)
    assert outcome.statuses == [1, 1], outcome.output
    assert outcome.output.count("--mpi=pmi2") == outcome.output.count("MASTER_ADDR") == 2


def test_ranks_cut_their_pieces_from_one_file_of_weights(launch, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    options = "--ranks 2 --arch cpu -o m.so --weights w.safetensors"
    assert main(["build", str(outside.saved(tmp_path)), *options.split()]) == 0
    assert capsys.readouterr().out.count("w.safetensors") == 1
    np.save("x.npy", outside.X)
    save_file(outside.tensors(1), "other.safetensors")
    arguments = "--weights", tmp_path / "other.safetensors", "--input", f"x={tmp_path / 'x.npy'}"
    outcome = launch(
        COMMAND, 2, "run", tmp_path / "m.so", "--ranks", "2", *arguments, "-o", tmp_path / "y.npz"
    )
    assert set(outcome.statuses) == {0}, outcome.output
    outside.assert_result(np.load("y.npz")["output0"], outside.tensors(1))
