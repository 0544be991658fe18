"""Finds the count of each key, spelled `sum(keys[None, :] == arange(bins)[:, None], 1)`."""

from collections.abc import Iterator
from typing import NamedTuple

from ...codegen.expr.sizes import ONE
from ...codegen.routing.spec import MOST_KEYS
from ..graph.nodes import Node, listed
from ..graph.views import RESHAPES
from .users import INDICES, Takes, is_reshape, only_user


class Counts(NamedTuple):
    steps: list[Node]  # from the keys to the counts
    bins: list[Node]  # the `arange` and its views
    ends: Node | None  # their cumulative sum

    @property
    def is_rounded(self) -> bool:
        sum_at = [step.op for step in self.steps].index("sum")
        return any(step.dtype == "float32" for step in self.steps[sum_at:])


def _keeps_keys(node: Node) -> bool:
    return node.dtype in (*INDICES, "float32") if node.op == "astype" else is_reshape(node)


def _run(first: Node, takes: Takes, *ops: str) -> list[Node]:
    run = [first]
    while (user := only_user(run[-1], takes, *ops)) and _keeps_keys(user):
        run.append(user)
    return run


def _bins(node: Node, low: int, takes: Takes) -> list[Node]:
    chain = [node]
    while _keeps_keys(chain[-1]):
        chain.append(chain[-1].args[0])
    arange = chain[-1]
    counts = arange.op == "arange" and [arg.scalar() for arg in arange.args[::2]] == [low, 1]
    return chain if counts and arange.dtype in INDICES and all(map(takes, chain)) else []


def _counts(keys: Node, front: list[Node], equal: Node, low: int, takes: Takes) -> Counts | None:
    bins = _bins(equal.args[equal.args[0] is keys], low, takes)
    hits = only_user(equal, takes, "astype")
    total = hits and only_user(hits, takes, "sum")
    if not (bins and hits and total and total.dtype in INDICES and len(total.shape or ()) == 1):
        return None
    (count,), shape = bins[-1].shape or (ONE,), equal.shape or ()
    if len(shape) != 2 or count.symbols or count.factor > MOST_KEYS or total.attrs.keepdims:
        return None
    axis = int(listed(total.attrs.axis)[0]) % 2
    of_keys, of_bins = ((ONE, *(node.shape or ()))[-2:] for node in (keys, bins[0]))
    if (of_keys[1 - axis], of_bins[axis], of_bins[1 - axis]) != (ONE, ONE, count):
        return None
    steps = [*front, equal, hits, *_run(total, takes, "astype")]
    scans = (user for user in steps[-1].users if user.op == "cumsum" and takes(user))
    ends = (n for n in scans if not n.attrs.exclusive and {n.dtype, steps[-1].dtype} <= {*INDICES})
    return Counts(steps, bins, next(ends, None))


def counts_of(keys: Node, low: int, takes: Takes) -> Iterator[Counts]:
    """With bins that start at `low`."""
    for user in filter(takes, keys.users):
        front = _run(user, takes, "astype", *RESHAPES) if _keeps_keys(user) else []
        equal = only_user(front[-1], takes, "equal") if front else user
        if not equal or equal.op != "equal":
            continue
        if found := _counts([keys, *front][-1], front, equal, low, takes):
            yield found
