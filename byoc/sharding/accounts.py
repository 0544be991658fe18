"""Adds up what a rank's bodies hold and exchange, for the report and for the ranks' check."""

import hashlib
import math
import zlib
from typing import Any

from tvm import DataType, sym

from ..compiler.signature import spelled
from ..patterns.graph.nodes import Node
from . import rules
from .bodies import Body
from .emission import Emitter
from .plans import Plan
from .report import CollectiveRow, Sharding, WeightRow
from .selections import bytes_of, key_of, shape_of


def _spelled(size: Any) -> int | str:
    return size if isinstance(size, int) else spelled(sym.Analyzer().simplify(size))


def _first_use(body: Body, weight: Node) -> Node:
    """The first binding that does more than prepare it."""
    node = weight
    while (users := body.users(node)) and (node is weight or node in body.made):
        node = users[0]
    return node


def _reason(body: Body, plan: Plan, weight: Node, user: Node, is_split: bool) -> str:
    if rules.is_state(user):
        return "a cache, by its heads" if is_split else "a state that no pair of matmuls splits"
    if user in body.products and weight in body.products[user].stored:
        is_lost = (user in plan.terms or user in plan.inside) and not is_split
        return (
            "every column or row of it is needed on this rank" if is_lost else plan.verdicts[user]
        )
    if is_split:
        return "as its user is"
    if user.op in ("matmul", "take"):
        return f"it is no matrix of fixed sizes and summable type by which this {user.op} splits"
    return f"{user.op} is not split"


class Accounts:
    def __init__(self, rank: int, count: int) -> None:
        self.report = Sharding(rank, count)
        self._counted: set[object] = set()
        self._model = hashlib.blake2b(digest_size=6)  # the VM's immediates have 56 bits

    def model(self) -> int:
        """A number for the weights and the plans, which is the same on every rank."""
        return int.from_bytes(self._model.digest(), "little")

    def _is_new(self, key: object) -> bool:
        is_new = key not in self._counted
        self._counted.add(key)
        return is_new

    def _mark(self, body: Body, plan: Plan) -> None:
        constants = (node.value.value.numpy() for node in body.stored if node.op == "constant")
        self._model.update(b"%d" % sum(zlib.crc32(data.tobytes()) for data in constants))
        for node in (node for node in body.nodes if node in plan.terms or node in plan.pieces):
            pieces = plan.pieces.get(node) or [{0: kept} for kept in plan.terms[node]]
            self._model.update(b"".join(kept for p in pieces for _, kept in key_of(p)))

    def add(self, function: str, body: Body, plan: Plan, emitter: Emitter) -> None:
        report = self.report
        self._mark(body, plan)
        for weight, pieces in emitter.reads.items():
            parts = {key: bytes_of(weight, piece) for key, piece in pieces.items()}
            report.bytes += bytes_of(weight) * self._is_new(weight.key)
            report.held += sum(n for key, n in parts.items() if self._is_new((weight.key, key)))
            if sum(size.at(2) > 1 for size in shape_of(weight)) > 1:
                user, held, total = _first_use(body, weight), sum(parts.values()), bytes_of(weight)
                reason = _reason(body, plan, weight, user, held < total)
                shape = list(map(_spelled, weight.ty.shape.values))
                row = WeightRow(function, user.name, shape, str(weight.dtype), total, held, reason)
                report.weights.append(row)
        for node, (kind, sizes, _) in emitter.exchanges:
            size = math.prod(sizes, start=DataType(node.dtype).itemsize)
            sent = (1 + (kind == "all_reduce")) * (1 - 1 / report.count)
            shape, note = list(map(_spelled, sizes)), plan.notes.get(node, "")
            report.collectives.append(
                CollectiveRow(
                    function, node.name, kind, shape, str(node.dtype), _spelled(size), sent, note
                )
            )
