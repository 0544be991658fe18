"""Starts the programs in ranks/ as real processes, on loopback, under a time limit."""

import contextlib
import functools
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
LIMIT_SECONDS = 360  # with time for nvcc on a busy host
LOOPBACK = {
    "HYDRA_IFACE": "lo",
    "HYDRA_LAUNCHER": "fork",
    "UCX_TLS": "self,sm",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,vader",
    "OMPI_MCA_btl_vader_single_copy_mechanism": "none",
    "OMPI_MCA_oob_tcp_if_include": "lo",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
    "NCCL_RAS_ENABLE": "0",
}


@dataclass
class Outcome:
    statuses: list
    output: str
    results: list

    def require(self, check, ranks=None):
        for rank in range(len(self.results)) if ranks is None else ranks:
            result = self.results[rank].get(check, f"it did not finish:\n{self.output}")
            assert result == "passed", f"{check} on rank {rank}: {result}"


def _start(command, log, environment):
    folders = [environment["RESULTS_FOLDER"], str(ROOT), os.environ.get("PYTHONPATH")]
    path = os.pathsep.join(filter(None, folders))
    return subprocess.Popen(
        command,
        env=os.environ | LOOPBACK | {"PYTHONPATH": path, "OMP_NUM_THREADS": "1"} | environment,
        stdin=subprocess.DEVNULL,
        stdout=log,
        stderr=log,
        start_new_session=True,
    )


def _finish(processes, seconds):
    deadline = time.monotonic() + seconds
    try:
        return [process.wait(deadline - time.monotonic()) for process in processes]
    except subprocess.TimeoutExpired:
        return ["timed out"]
    finally:
        for process in processes:
            if process.poll() is None:
                process.terminate()  # mpiexec passes this on to ranks in other process groups.
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(3)
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)


@pytest.fixture(scope="session")
def launch(tmp_path_factory):
    """Runs a program under mpiexec, or once for each rank's `environment`. Runs are shared."""

    @functools.cache
    def run(
        program,
        count,
        *arguments,
        environment=None,
        python=(sys.executable,),
        seconds=LIMIT_SECONDS,
    ):
        folder = tmp_path_factory.mktemp("ranks")
        command = [*python, Path(__file__).parent / "ranks" / program, *arguments]
        shared = {"RESULTS_FOLDER": str(folder)}
        with open(folder / "log", "w") as log:
            if "simulated" in arguments or not (environment or "device" in arguments):
                # Other ranks must work without PyTorch, and start much sooner so.
                (folder / "torch.py").write_text("raise ImportError('hidden by the test')")
            if environment:
                started = [
                    _start(command, log, shared | environment(r, count)) for r in range(count)
                ]
            else:
                beside_python = shutil.which("mpiexec", path=Path(sys.executable).parent)
                mpiexec = [beside_python or "mpiexec", "-n", str(count)]
                started = [_start(mpiexec + command, log, shared)]
            statuses = _finish(started, seconds)
        files = [folder / f"{rank}.json" for rank in range(count)]
        results = [json.loads(file.read_text()) if file.exists() else {} for file in files]
        return Outcome(statuses, (folder / "log").read_text(), results)

    return run


@pytest.fixture
def torchrun_environment():
    dist = pytest.importorskip("torch.distributed")
    # Like torchrun, this process serves the store; unlike it, on loopback alone.
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())

    def environment(rank, count):
        return {
            "RANK": str(rank),
            "WORLD_SIZE": str(count),
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(store.port),
            "TORCHELASTIC_USE_AGENT_STORE": "True",
            "NCCL_HOSTID": f"rank{rank}",
            "NCCL_NET": "Socket",
        }

    return environment
