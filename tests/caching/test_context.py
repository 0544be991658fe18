"""Whatever may change a build changes its key, or else keeps it out of the cache."""

import dataclasses
import functools
import math
import os
import time

import numpy as np
import pytest
import tvm
from tvm.relax.dpl import is_op, wildcard

from byoc.caching import installation
from byoc.caching.context import context_of
from byoc.caching.store import Uncacheable
from byoc.codegen import families
from byoc.codegen.toolchain import compilers
from byoc.compiler import registration
from byoc.compiler.options import Options
from byoc.patterns import (
    Rejection,
    cuda_kernel,
    get_patterns_with_prefix,
    register_backend,
    register_patterns,
    register_veto,
    remove_patterns,
    scope,
)


def key(kind=Options, for_gpu=False, **options):
    return context_of(kind(**options), for_gpu)


def key_after(change, *args):
    with scope():
        change(*args)
        return key()


def function(text, **names):
    """As if another process had defined it."""
    return eval(text, {"__name__": "user", "math": math, "np": np, "os": os, **names})


def test_each_option_counts_and_a_new_one_too():
    values = {
        "target": "cpu", "patterns": get_patterns_with_prefix("cutlass.matmul"), "allow_tf32": True,
        "tune": True, "tune_seconds": 1.0, "allocator": "mine", "cuda_graph": True,
        "fallback": False, "frozen_weights": True,
    }  # fmt: skip
    keys = [key(), *(key(**{name: value}) for name, value in values.items())]
    wider = dataclasses.make_dataclass("Wider", [("new", tuple, ())], bases=(Options,), frozen=True)
    keys += [key(wider), key(wider, new=("sm_80",))]
    assert len(set(keys)) == len(keys) and key() == keys[0]


def test_the_records_count_by_their_content(tmp_path):
    (first := tmp_path / "a").write_text("one")
    (second := tmp_path / "b").write_text("one")
    before, tuning = key(for_gpu=True, records=first), key(for_gpu=True, records=first, tune=True)
    assert key(for_gpu=True, records=second) == before
    first.write_text("two")
    assert key(for_gpu=True, records=first).lasting != before.lasting
    tuned = key(for_gpu=True, records=first, tune=True)
    assert tuned.lasting == tuning.lasting and tuned.records != tuning.records
    assert key(for_gpu=True, records=tmp_path / "missing") != key(for_gpu=True)


def test_versions_and_tvms_settings_count(monkeypatch):
    keys = [key(for_gpu=True)]
    for settings in ({"opt_level": 3}, {"config": {"relax.FuseOps.max_depth": 2}}):
        with tvm.transform.PassContext(**settings):
            keys.append(key(for_gpu=True))
    monkeypatch.setattr(compilers, "identity", lambda: "another nvcc")
    keys.append(key(for_gpu=True))
    monkeypatch.setattr(installation, "_version", lambda _: "0")
    assert len({*keys, key(for_gpu=True)}) == 5


def test_the_source_counts_and_may_not_change_under_a_process(tmp_path, monkeypatch):
    assert any(file.endswith("gemm/hopper.cuh") for file in installation._source_files())

    def key_of_new_process(text):
        (tmp_path / "kernel.cuh").write_text(text)
        monkeypatch.setattr(registration, "IMPORTED_AT", time.time() + 1)
        installation._digest_of.cache_clear()
        return key()

    monkeypatch.setattr(installation, "PACKAGE", tmp_path)
    assert key_of_new_process("a") == key_of_new_process("a") != key_of_new_process("b")
    monkeypatch.setattr(registration, "IMPORTED_AT", time.time() - 60)
    with pytest.raises(Uncacheable, match="has changed since the package was imported"):
        key()


@pytest.mark.parametrize(
    ("text", "one", "other"),
    [
        ("lambda r: r.name == x", "a", "b"),
        ("lambda r: r.name in x", {"a", "b"}, {"a"}),
        ("lambda r: x[r.name]", {"a": [1]}, {"a": [1.0]}),
        ("lambda r, y=x: y", 0, False),
        ("(lambda y: lambda r: y)(x)", 0.0, -0.0),
        ("lambda r: any(x(n) for n in r)", *map(function, ["lambda n: 1", "lambda n: 2"])),
        ("lambda r: x(1) > 0", math.sin, math.cos),
        ("lambda r: np.prod([x]) > math.pi", np.int64(1), np.int64(4)),
        ("lambda r: x", Rejection("this"), Rejection("that")),
        ("lambda r: x(r)", functools.partial(max, 1), functools.partial(max, 2)),
    ],
)  # fmt: skip
def test_all_that_a_veto_reads_counts(text, one, other):
    keys = [key_after(register_veto, function(text, x=x)) for x in (one, one, other)]
    assert keys[0] == keys[1] != keys[2]


@pytest.mark.parametrize(
    "text",
    [
        "lambda r: os.environ.get('X')",
        "lambda r: os.getenv('X')",
        "lambda r: open('x').read()",
        "lambda r: np.random.rand() > 0.5",
        "lambda r: np.load('x.npy')",
        "lambda r: getattr(os, 'environ')",
        "lambda r: __import__('time').time()",
        "lambda r: print(r)",
        "lambda r: settings.limit",
        "lambda r: vectorised(1)",
    ],
)
def test_a_veto_that_reads_anything_else_is_not_cached(text):
    settings, vectorised = type("Settings", (), {"limit": 1})(), np.frompyfunc(os.getenv, 1, 1)
    with pytest.raises(Uncacheable):
        key_after(register_veto, function(text, settings=settings, vectorised=vectorised))


def test_entries_count_with_their_patterns_kernels_and_order():
    def kernel(operator="relax.sin", source="a", reference=np.sin, name="mine.sine"):
        x = wildcard()
        return cuda_kernel(name, is_op(operator)(x), {"x": x}, source=source, reference=reference)

    def entry(side):
        a, b = wildcard(), wildcard()
        check = function("lambda match: x in match.matched", x=(a, b)[side])
        return "cutlass.mine", is_op("relax.matmul")(a, b), {}, check

    kinds = [
        lambda: [kernel()], lambda: [kernel(source="b")], lambda: [kernel("relax.cos")],
        lambda: [kernel(), kernel(name="mine.b")], lambda: [kernel(name="mine.b"), kernel()],
        lambda: [entry(0)], lambda: [entry(1)],
    ]  # fmt: skip
    keys = [key_after(register_patterns, kind()) for kind in kinds]
    assert keys == [key_after(register_patterns, kind()) for kind in kinds]
    keys += [key(), key_after(remove_patterns, "cutlass.reduce")]
    keys += [key_after(register_backend, "mine", [target]) for target in ("cpu", "cuda")]
    assert len(set(keys)) == len(keys)


def test_another_back_end_or_a_replaced_family_is_not_cached(monkeypatch):
    with pytest.raises(Uncacheable, match="built by another back end"):
        key_after(register_patterns, [("other.cos", is_op("relax.cos")(wildcard()))])
    spec, family = next(iter(families.FAMILIES.items()))
    monkeypatch.setitem(families.FAMILIES, spec, dataclasses.replace(family, evaluate=print))
    with pytest.raises(Uncacheable, match="has been replaced"):
        key()
