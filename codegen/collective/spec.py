"""The specs of regions that run collectives."""

from dataclasses import dataclass, field

from ..errors import Cause, Unsupported
from ..expr.dtypes import DTYPES
from ..expr.sizes import ONE, Size, product
from ..gemm.spec import GemmSpec
from ..spec import OPTIONAL, Effect, Spec
from .reductions import REDUCIBLE, REDUCING_KINDS, REDUCTIONS

MOVABLE = frozenset({*REDUCIBLE, *DTYPES})


@dataclass(frozen=True)
class Collective:
    """`kind` is one of the runtime's, or `scatter`, which splits the root's tensor along `axis`.

    `peer` is the root or the other end; if `relative`, it counts on from this rank, in a ring.
    `ranks` is the number of ranks that the shapes were made for, if they depend on it. `channel`
    is the name of the channel, unless that is the default one.
    """

    kind: str
    reduction: str | None = None
    peer: int | None = None
    relative: bool = False
    ranks: int | None = None
    axis: int = 0
    channel: str | None = field(default=None, metadata=OPTIONAL)

    @property
    def FIRST_FORMAT(self) -> int:
        return 1 if self.channel is None else 3

    @property
    def splits(self) -> bool:
        """Whether it cuts its tensor into a piece for each rank."""
        return self.kind in ("all_to_all", "reduce_scatter", "scatter")

    def validate(self, dtype: str | None) -> None:
        if dtype not in MOVABLE:
            raise Unsupported(
                f"{self.kind} cannot move {dtype or 'a tensor of unknown dtype'}", Cause.DTYPE
            )
        if self.kind in REDUCING_KINDS:
            if self.reduction not in REDUCTIONS:
                names = ", ".join(REDUCTIONS)
                raise Unsupported(f"{self.kind} takes one of {names}, not {self.reduction!r}")
            if dtype not in REDUCIBLE:
                raise Unsupported(f"{self.kind} cannot reduce {dtype}", Cause.DTYPE)
        if self.ranks is not None and not 0 < self.ranks < 2**31:
            raise Unsupported(f"{self.kind} cannot run among {self.ranks} ranks")
        if self.peer is not None and not -(2**31) * self.relative <= self.peer < 2**31:
            raise Unsupported(f"{self.kind} names rank {self.peer}, which cannot exist")
        name = self.channel
        if name is not None and not (isinstance(name, str) and name and name.isprintable()):
            raise Unsupported(f"a channel's name is printable text, unlike {name!r}")

    def __str__(self) -> str:
        text = f"{self.kind}({self.reduction})" if self.reduction else self.kind
        if self.peer is not None:
            word = {"send": "to", "recv": "from"}.get(self.kind, "with root")
            text += f" {word} rank{self.peer:+}" if self.relative else f" {word} {self.peer}"
        text += "" if self.ranks is None else f" among {self.ranks}"
        return text if self.channel is None else f"{text} on {self.channel}"


@dataclass(frozen=True)
class Member:
    """A collective and its tensors. A recv has no source, and a send's target is empty."""

    collective: Collective
    source: int | None
    target: int

    @property
    def payload(self) -> int:
        return self.target if self.source is None else self.source


@dataclass(frozen=True)
class GroupSpec(Spec):
    """Independent collectives of one channel, which go out as one NCCL group."""

    members: tuple[Member, ...]

    @property
    def channel(self) -> str | None:
        return self.members[0].collective.channel

    def effects(self) -> frozenset[Effect]:
        return frozenset({"communicates"})

    def describe(self) -> str:
        payloads = ((m.collective, self.tensors[m.payload]) for m in self.members)
        return "; ".join(f"{c}: {product(t.shape)} {t.dtype}" for c, t in payloads)


@dataclass(frozen=True)
class OverlapSpec(GemmSpec):
    """A GEMM behind an all-gather of its rows, or ahead of a reduction of its result.

    The sizes are the whole GEMM's. The tensor of a gathered `a`, or of a scattered output, is this
    rank's piece of it.
    """

    collective: Collective = Collective("all_reduce", "sum")

    @property
    def channel(self) -> str | None:
        return self.collective.channel

    def validate(self) -> None:
        """Raise Unsupported unless any range of rows is a GEMM of its own."""
        operands = [operand for output in self.outputs for operand in output.operands]
        if self.batch != ONE or not self.a.k_major or any(len(o.rows) > 1 for o in operands):
            raise Unsupported("the matmul's operands cannot be cut into chunks of rows")
        if self.collective.kind == "all_gather":
            gathered = product(self.tensors[self.a.tensor].shape) * Size(self.collective.ranks or 1)
            if self.m * self.k != gathered or self.a.leading != self.k:
                raise Unsupported("the matmul does not read the gathered tensor row by row")
            if self.a.tensor in [w.tensor for w in self.weights] + [o.tensor for o in operands]:
                raise Unsupported("the gathered tensor is not only the matmul's left operand")

    def effects(self) -> frozenset[Effect]:
        return frozenset({"communicates"})

    def describe(self) -> str:
        steps = [super().describe(), str(self.collective)]
        return ", then ".join(steps[::-1] if self.collective.kind == "all_gather" else steps)
