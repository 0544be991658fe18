"""The spec of a GEMM whose weights are expressions of packed tensors."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

from ...errors import Cause, Unsupported
from ...expr.sizes import ONE, Size, product
from ...floor import Demand
from ...pointwise.spec import Program
from ...spec import Spec, Tensor, map_sizes
from ..spec import GemmSpec

_MAX_PACKED = 24  # as in gemm/packed/params.h
_LARGEST_INDEX = (1 << 31) - (1 << 16)


@dataclass(frozen=True)
class PackedSpec(Spec):
    """`gemm` takes these tensors, and behind them an (N, K) matrix for each weight.

    Each of those is what the last step of one of `decodes` stores, over the axes N and K.
    """

    FIRST_FORMAT: ClassVar[int] = 2
    gemm: GemmSpec
    decodes: tuple[Program, ...]

    @property
    def dense(self) -> tuple[Tensor, ...]:
        return self.gemm.tensors[len(self.tensors) :]

    @property
    def packed(self) -> list[int]:
        """The tensors that the weights are made of."""
        read = (p.access(step).tensor for p in self.decodes for step in p.numbers_of("load"))
        return [tensor for tensor in dict.fromkeys(read) if tensor is not None]

    @property
    def most_few_rows(self) -> int:
        return 16

    @property
    def few_rows(self) -> int:
        """Up to so many rows, the weights go from registers straight to the tensor cores."""
        gemm = self.gemm
        aligned = gemm.k.factor % 8 == gemm.a.leading.factor % 8 == 0
        most = self.most_few_rows
        suits = aligned and gemm.a.k_major and gemm.batch == ONE
        return most if suits and (gemm.m.symbols or gemm.m.factor <= most) else 0

    @property
    def takes_many_rows(self) -> bool:
        """Whether some calls decode the weights into the stages of the dense GEMM."""
        return bool(self.gemm.m.symbols) or not self.few_rows

    def with_tf32(self) -> "PackedSpec":
        return replace(self, gemm=self.gemm.with_tf32())

    def validate(self, spans: Sequence[Size]) -> None:
        """`spans` bound the indices that are not a tensor's own."""

        def refuse(_: Size) -> Size:
            raise Unsupported("a packed weight needs static sizes", Cause.SYMBOLIC_SIZE)

        tensors = (*self.dense, *(self.tensors[number] for number in self.packed))
        counts = (*spans, *(product(tensor.shape) for tensor in tensors))
        map_sizes((self.decodes, counts), refuse)
        if max(count.factor for count in counts) > _LARGEST_INDEX:
            raise Unsupported("a packed weight has under 2^31 - 2^16 elements", Cause.TOO_LARGE)
        if len(self.packed) > _MAX_PACKED:
            raise Unsupported(f"packed weights are made of at most {_MAX_PACKED} tensors")

    def demand(self, symbols: Sequence[int] = ()) -> Demand:
        return self.gemm.demand(symbols)._replace(bytes=super().demand(symbols).bytes)

    def describe(self) -> str:
        stored = sum(self.tensors[number].byte_count() for number in self.packed)
        bits = 8 * stored / sum(product(tensor.shape).factor for tensor in self.dense)
        return f"{self.gemm.describe()}; weights of {bits:.3g} bits"
