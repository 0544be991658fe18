"""A build is stored as the library that it runs from."""

import numpy as np
import pytest
import tvm
from tvm.support import cc

import byoc
from byoc.caching import libraries
from byoc.compiler.signature import read_signature
from byoc.runner import Runner
from tests.support.cases import CASES


@pytest.mark.parametrize("target", ["cpu", "sm_80"])
def test_a_build_is_linked_once_and_loads_again(target, build_cache, monkeypatch):
    executable, links, link = byoc.compile(CASES["2d"].module(), target), [], cc.create_shared

    def noted(output, files, **options):
        links.append(files)
        link(output, files, **options)

    monkeypatch.setattr(cc, "create_shared", noted)
    with libraries.linked(executable) as library:
        tvm.relax.VirtualMachine(executable, tvm.cpu())
        stored = libraries.stored(library(), [])
    vm = tvm.relax.VirtualMachine(libraries.loaded(stored), tvm.cpu())
    assert (read_signature(vm).target, len(links)) == (target, 1)
    assert links[0][-1].endswith("imports.s"), "as C source, each MB of constants takes a second"


def test_constants_survive_any_name_of_a_folder(build_cache, tmp_path, monkeypatch):
    (folder := tmp_path / 'a "folder" \\ é').mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(folder))
    table, x = (
        np.arange(1000, dtype="float32"),
        tvm.relax.Var("x", tvm.relax.TensorType([1000], "float32")),
    )
    builder = tvm.relax.BlockBuilder()
    with builder.function("main", [x]):
        builder.emit_func_output(builder.emit(x * tvm.relax.const(table)))
    with libraries.linked(byoc.compile(builder.get(), "cpu")) as library:
        stored = libraries.stored(library(), [])
    np.testing.assert_array_equal(Runner(libraries.loaded(stored))(table)[0], table * table)
