"""Any piece of any value of a random graph equals that piece of the whole, whatever the plan."""

import numpy as np
import pytest
from tvm import relax

from byoc.patterns.graph.nodes import Graph
from byoc.sharding.bodies import Body
from byoc.sharding.emission import Constants, Emitter
from byoc.sharding.plans import Plan
from byoc.sharding.selections import extent
from tests.support import verdicts
from tests.support.chains import ChainGraph
from tests.support.generator import RandomGraph
from tests.support.imported import ImportedGraph
from tests.support.sharding import Ranks, Sharded, whole

GRAPHS = {
    "regions": lambda seed: RandomGraph(seed, collectives=False),
    "imported": ImportedGraph,
    "chains": ChainGraph,
}


def seeded(graphs, seed):
    graph = GRAPHS[graphs](seed)
    if graph.communicates:
        pytest.skip("it has collectives of its own")
    return graph


def random_plan(body, rng):
    """Two ranks. Some values are gathered from scattered, uneven and overlapping pieces."""
    plan = Plan(2, inside=set(body.nodes))
    for node in body.nodes:
        axes = [axis for axis in range(len(node.shape or ())) if extent(node, axis) > 1]
        if axes and node.op != "match_cast" and rng.random() < (1 if node.escapes else 0.15):
            axis = int(rng.choice(axes))
            size = extent(node, axis)
            order = rng.permutation(size) if rng.random() < 0.3 else np.arange(size)
            end = size // 2 if rng.random() < 0.6 else rng.integers(1, size)
            kept = order[:end], order[max(1, end - rng.integers(2)) :]
            plan.gather(node, [{axis: np.sort(places)} for places in kept], "")
    return plan


@pytest.mark.sweep(graphs=list(GRAPHS), seed=[0, 1, 2])
def test_a_random_plan_keeps_the_values(graphs, seed, record_property):
    graph = seeded(graphs, seed)
    main = graph.mod["main"]
    body = Body(Graph(main.body), [], False)
    plan, runners = random_plan(body, np.random.default_rng(seed)), []
    for rank in range(2):
        emitter, mod = Emitter(body, plan, rank, Constants()), graph.mod.clone()
        own = relax.BlockBuilder().normalize(relax.SeqExpr(emitter.blocks(), emitter.result()))
        mod["main"] = relax.Function(main.params, own, main.ret_ty, attrs=main.attrs)
        relax.analysis.well_formed(mod)
        runners.append(whole(mod))
    record_property(
        "agree within a telling bound", int(verdicts.check_values(graph, Ranks(runners)) > 0)
    )


@pytest.mark.sweep(graphs=["regions", "imported"], seed=[3, 4, 5])
def test_a_sharded_graph_keeps_its_values(graphs, seed, record_property):
    graph = seeded(graphs, seed)
    ranks = Sharded(graph.mod, 2 + seed % 2, scatter_norms=True)
    for mod in ranks.modules:
        relax.analysis.well_formed(mod)
    record_property("have collectives", bool(ranks.kinds))
    record_property("agree within a telling bound", int(verdicts.check_values(graph, ranks) > 0))
