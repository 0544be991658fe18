"""The policies of which a GEMM kernel is composed, as the emitter knows them.

include/byoc/gemm/policies.cuh states what a kernel asks of each, and launch.h what the host does.
"""

from dataclasses import dataclass

from ..cpp import fields
from .kernels import Choice, Kernel
from .spec import GemmSpec


@dataclass(frozen=True)
class Scheduler:
    """The C++ type `byoc::<type>`, from scheduler.cuh and launch.h in `folder`."""

    type: str
    folder: str

    def argument(self, choice: Choice) -> str:
        """The C++ that makes one for a launch."""
        raise NotImplementedError


class _Banded(Scheduler):
    def argument(self, choice: Choice) -> str:
        names = ("split", "multicast", "fast_is_m", "band")
        return fields(**{name: getattr(choice, name) for name in names})


@dataclass(frozen=True)
class Source:
    """The C++ type `byoc::<type>` from launch.h in `folder`, and its like for each main loop.

    `argument` is the C++ that gives one to a launch, if it holds anything.
    """

    type: str
    folder: str
    argument: str | None = None

    def headers(self, name: str) -> list[str]:
        return [f"{self.folder}/{name}"]

    def host_type(self) -> str:
        return f"byoc::{self.type}"

    def device_type(self, kernel: Kernel) -> str:
        return f"byoc::{kernel.main_loop}::{self.type}"

    def definitions(self) -> list[str]:
        """What `device_type` needs in front."""
        return []

    def threads(self, kernel: Kernel, spec: GemmSpec) -> int:
        return kernel.threads(spec)


BANDED = _Banded("Banded", "byoc/gemm/banded")
DENSE = Source("Dense", "byoc/gemm/dense")


@dataclass(frozen=True)
class Policies:
    """The names of the kernels begin with `name`."""

    name: str = "gemm"
    scheduler: Scheduler = BANDED
    source: Source = DENSE

    def device_headers(self, main_loop: str) -> list[str]:
        return [
            f"byoc/gemm/{main_loop}.cuh",
            f"{self.scheduler.folder}/scheduler.cuh",
            *self.source.headers(f"{main_loop}.cuh"),
        ]

    def host_headers(self) -> list[str]:
        own = ["byoc/gemm/launch.h", f"{self.scheduler.folder}/launch.h"]
        return [*own, *self.source.headers("launch.h")]


PLAIN = Policies()
