"""How a rank's module came to be, for `explain`. The module carries it as an attribute."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any

from ..codegen.errors import ByocError
from ..compiler.tables import table

ATTRIBUTE = "byoc.sharding"
FORMAT_VERSION = 1


@dataclass(frozen=True)
class WeightRow:
    """`user` is the binding that needs it, and `held` this rank's bytes."""

    function: str
    user: str
    shape: list[int | str]
    dtype: str
    bytes: int
    held: int
    reason: str


@dataclass(frozen=True)
class CollectiveRow:
    """`bytes` are the whole tensor's, as text if they depend on open sizes. In a ring, each rank
    sends the share `sent` of them."""

    function: str
    binding: str
    kind: str
    shape: list[int | str]
    dtype: str
    bytes: int | str
    sent: float
    reason: str


def _type(row: WeightRow | CollectiveRow) -> str:
    return f"{' x '.join(map(str, row.shape))} {row.dtype}".strip()


@dataclass
class Sharding:
    """`weights` leaves out the vectors and scalars, which `bytes` and `held` include."""

    rank: int
    count: int
    bytes: int = 0
    held: int = 0
    weights: list[WeightRow] = field(default_factory=list)
    collectives: list[CollectiveRow] = field(default_factory=list)

    def to_json(self) -> str:
        return json.dumps({"version": FORMAT_VERSION, **asdict(self)})

    @staticmethod
    def of(mod: Any) -> "Sharding | None":
        if ATTRIBUTE not in mod.attrs:
            return None
        content = json.loads(str(mod.attrs[ATTRIBUTE]))
        if (version := content.pop("version")) > FORMAT_VERSION:
            raise ByocError(f"the module was sharded in format {version}; update tvm-byoc")
        weights = [WeightRow(**row) for row in content.pop("weights")]
        collectives = [CollectiveRow(**row) for row in content.pop("collectives")]
        return Sharding(**content, weights=weights, collectives=collectives)

    def __str__(self) -> str:
        parts = [
            f"rank {self.rank} of {self.count} holds {self.held} of {self.bytes} bytes of weights; "
            f"collectives: {len(self.collectives)}"
        ]
        for title, is_split in (("split weight of", True), ("whole weight of", False)):
            if chosen := [row for row in self.weights if (row.held < row.bytes) == is_split]:
                rows = [[r.function, r.user, _type(r), r.bytes, r.held, r.reason] for r in chosen]
                headers = ["function", title, "type", "bytes", "held", "how" if is_split else "why"]
                parts.append(table(headers, rows))
        if self.collectives:
            rows = [
                [r.function, r.binding, r.kind, _type(r), r.bytes, f"{r.sent:.2f}", r.reason]
                for r in self.collectives
            ]
            headers = ["function", "result", "collective", "type", "bytes", "a rank sends", "why"]
            parts.append(table(headers, rows))
        return "\n\n".join(parts)
