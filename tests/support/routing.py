"""Builds a module whose sorts run as NumPy, in the simulator, or on a card."""

from contextlib import nullcontext

import pytest

import byoc
from byoc.codegen.families import spec_from_json
from byoc.codegen.routing.spec import CountingSortSpec, TopKSpec
from byoc.codegen.spec import to_json
from byoc.compiler import pipeline
from byoc.compiler.options import Options
from byoc.patterns import get_patterns_with_prefix
from byoc.runner import Runner
from tests.support.graphs import check_specs, checked_partition
from tests.support.simulator import simulating

KINDS = (TopKSpec, CountingSortSpec)
everywhere = pytest.mark.parametrize(
    "target", ["cpu", "simulator", pytest.param("sm_90a", marks=pytest.mark.gpu)]
)


def runner(mod, target):
    run = Runner(byoc.compile(mod, "cpu" if target == "simulator" else target))

    def call(*arrays):
        with simulating(*KINDS) if target == "simulator" else nullcontext():
            return run(*arrays)

    return call


def without_them(mod):
    """TVM then sorts, and the module is not rewritten for it."""
    entries = get_patterns_with_prefix("cutlass.")
    others = [entry for entry in entries if "argsort" not in entry.operators]
    return Runner(byoc.compile(mod, "cpu", patterns=others))


def checked_specs(mod):
    """Those of all regions, which can be stored and lowered again."""
    checked_partition(mod)
    check_specs(mod)
    specs = list(pipeline.partitioned(mod, Options()).specs().values())
    assert [spec_from_json(to_json(spec)) for spec in specs] == specs
    return specs
