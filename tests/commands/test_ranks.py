"""`--ranks` in one process. tests/runtime/test_sharded.py has the launchers."""

import json
from pathlib import Path

import pytest

MODEL = Path(__file__).parents[2] / "examples" / "mlp.py"


def test_explain_is_about_one_rank(run):
    status, out, _ = run("explain", MODEL, "--ranks", 4, "--rank", 3, "--json")
    report = json.loads(out)
    assert (status, report["sharding"]["rank"]) == (0, 3)
    assert "nccl.matmul_all_reduce" in [region["pattern"] for region in report["regions"]]
    out = run("explain", MODEL, "--ranks", 2)[1]
    assert "rank 0 of 2 holds 528384 of 1056768 bytes" in out
    assert "tokens*512" in out


def test_codegen_writes_a_folder_for_each_rank(run, tmp_path):
    assert run("codegen", MODEL, "--ranks", 2, "--arch", "sm_90a", "-o", tmp_path)[0] == 0
    for rank in range(2):
        folder = tmp_path / f"rank{rank}-of-2"
        assert "float16[344, 256]" in (folder / "mlp_kernels.h").read_text()  # half of the gate
        assert "all_reduce" in (folder / "model.txt").read_text()


def test_one_ranks_library_does_not_run_alone(run, tmp_path):
    built = run("build", MODEL, "--ranks", 2, "--rank", 1, "--arch", "cpu", "-o", tmp_path / "m.so")
    (library,) = tmp_path.iterdir()
    assert (built[0], library.name) == (0, "m.rank1-of-2.so")
    status, _, error = run("run", library, "--size", "tokens=2")
    assert status == 1
    assert "the library for rank 1 of 2 runs as rank 0 of 1" in error


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["run", "--ranks", 2], "start it with mpiexec -n 2"),
        (["explain", "--ranks", 0], "1 to 4096 ranks"),
        (["explain", "--ranks", 2, "--rank", 2], "rank 2 is not one of 2"),
        (["explain", "--rank", 1], "--rank needs --ranks"),
    ],
)
def test_refusals(run, arguments, cause):
    status, _, error = run(*arguments, MODEL)
    assert status == 1
    assert cause in error
