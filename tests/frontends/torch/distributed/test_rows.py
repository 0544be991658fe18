"""Moving the reordering of rows keeps a graph's values. The collectives are local stand-ins."""

import pytest

from tests.support.pytorch import assert_same, randn, torch

from byoc.frontends.torch.distributed import operators, rows  # isort: skip

RANKS, WIDTH = 3, 4
aten, linear = torch.ops.aten, torch.nn.functional.linear


@torch.library.custom_op("rows_test::gather", mutates_args=())
def _gather(x: torch.Tensor) -> torch.Tensor:
    return torch.cat([x + rank for rank in range(RANKS)])


@torch.library.custom_op("rows_test::scatter", mutates_args=())
def _scatter(x: torch.Tensor) -> torch.Tensor:
    return sum(piece * (rank + 1) ** 2 for rank, piece in enumerate(x.chunk(RANKS)))


_gather.register_fake(lambda x: x.new_empty(x.size(0) * RANKS, *x.shape[1:]))
_scatter.register_fake(lambda x: x.new_empty(x.size(0) // RANKS, *x.shape[1:]))
STAND_INS = {
    torch.ops.rows_test.gather.default: operators.all_gather,
    torch.ops.rows_test.scatter.default: operators.reduce_scatter,
}


def gathered(x):
    return torch.cat(_gather(x).split(x.size(0)), 1)


def scattered(y):
    return _scatter(torch.cat(y.split(y.size(1) // RANKS, 1)))


def two_products(x, w, whole):
    y = gathered(x)
    return linear(y, w, w[0]).relu() * linear(y, w.T), whole


def aliased_results(x, w, whole):
    y = linear(gathered(x), w).tanh()
    return y, y.view(-1, WIDTH)


def gathered_is_also_a_result(x, w, whole):
    return (y := gathered(x)), linear(y, w)


def product_is_also_a_result(x, w, whole):
    return (y := linear(whole, w)), scattered(y)


def other_lines(x, w, whole):
    return scattered(linear(gathered(x), w).view(1, -1, WIDTH))


# Each graph, and how many `cat` and `transpose` are left of it.
GRAPHS = {
    "mlp": (lambda x, w, whole: scattered(linear(two_products(x, w, whole)[0], w, w[1])), 0, 0),
    "two products": (two_products, 0, 1),
    "addend for each row": (lambda x, w, whole: linear(gathered(x), w) + whole, 0, 1),
    "addend for each place": (lambda x, w, whole: linear(gathered(x), w) * whole[0], 0, 1),
    "addend for each line": (lambda x, w, whole: linear(gathered(x), w) - whole[:, :1], 0, 1),
    "bias for each row": (
        lambda x, w, whole: torch.addmm(whole.flatten(0, 1), gathered(x).flatten(0, 1), w),
        1,
        0,
    ),
    "rows mix": (lambda x, w, whole: scattered(linear(gathered(x), w).cumsum(1) @ w), 0, 2),
    "two gathers": (lambda x, w, whole: gathered(x) @ w + gathered(-x) @ w, 0, 2),
    "gathered weight": (
        lambda x, w, whole: gathered(x).flatten(0, 1).T @ whole.flatten(0, 1),
        1,
        0,
    ),
    "scaled product": (lambda x, w, whole: scattered(linear(whole, w) * w[0] + 1), 0, 1),
    "residual": (lambda x, w, whole: scattered(linear(whole, w) + whole), 1, 0),
    "no product": (lambda x, w, whole: scattered(gathered(x).sin()), 2, 0),
    "aliased results": (aliased_results, 0, 1),
    "gathered is also a result": (gathered_is_also_a_result, 1, 0),
    "product is also a result": (product_is_also_a_result, 1, 0),
    "other lines": (other_lines, 0, 1),
}


def inputs(lines, length):
    return randn(lines, length, WIDTH), randn(WIDTH, WIDTH), randn(lines, length * RANKS, WIDTH)


def rewritten(function, examples):
    module = torch.fx.experimental.proxy_tensor.make_fx(function, tracing_mode="fake")(*examples)
    module.graph.eliminate_dead_code()
    originals = {node: node.target for node in module.graph.nodes if node.target in STAND_INS}
    for node, target in originals.items():
        node.target = STAND_INS[target]
    rows.without_reordering(module.graph)
    for node, target in originals.items():
        node.target = target
    module.graph.lint()
    module.recompile()
    return module


@pytest.mark.parametrize("lines", [2, 1])
@pytest.mark.parametrize("name", GRAPHS)
def test_values_stay_and_copies_go(name, lines):
    function, *left = GRAPHS[name]
    examples = inputs(lines, 5)
    module = rewritten(function, examples)
    assert_same(module(*examples), function(*examples))
    targets = [node.target for node in module.graph.nodes]
    if lines > 1:
        assert [targets.count(aten.cat.default), targets.count(aten.transpose.int)] == left
    else:  # One line lies in rank order already.
        assert aten.transpose.int not in targets


def test_results_still_share_memory():
    first, second = rewritten(aliased_results, inputs(2, 5))(*inputs(2, 5))
    assert first.data_ptr() == second.data_ptr()
