"""What a library asks of a file of weights, and the steps that turn those into its arguments."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from .stored import Stored

# On a function whose parameters behind `num_input` come from a file: its table, as JSON.
ATTRIBUTE = "byoc.weights"


@dataclass(frozen=True)
class Entry:
    """One tensor. Tied weights have several names, and a file needs only one of them.

    `magnitude` bounds its largest finite element, unless that is zero. `crc32` is of its bytes.
    """

    names: list[str]
    dtype: str | None
    shape: list[int | str] | None
    magnitude: list[float] | None = None
    crc32: int | None = None

    @staticmethod
    def of_structure(name: str, tensor: Stored) -> "Entry":
        return Entry([name], tensor.dtype, list(tensor.shape), crc32=tensor.crc32())


@dataclass(frozen=True)
class Step:
    """`function` takes the weights that `reads` numbers, and returns a tuple. `gives` has the place
    of each of its fields among the prepared tensors. Without a function, they are the weights."""

    function: str | None
    reads: list[int]
    gives: list[int]


@dataclass(frozen=True)
class Table:
    """The values of `structure` are built in. A file may lack those, and must not differ."""

    weights: list[Entry]
    structure: list[Entry] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)

    @staticmethod
    def from_json(content: Mapping[str, Any]) -> "Table":
        weights, structure = ([Entry(**e) for e in content[k]] for k in ("weights", "structure"))
        return Table(weights, structure, [Step(**step) for step in content["steps"]])

    @staticmethod
    def of(function: Any) -> "Table | None":
        text = function.attrs.get(ATTRIBUTE)
        return None if text is None else Table.from_json(json.loads(str(text)))

    def put_on(self, function: Any) -> Any:
        count = len(function.params) - len(self.weights)
        return function.with_attrs({ATTRIBUTE: json.dumps(asdict(self)), "num_input": count})
