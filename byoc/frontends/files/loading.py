"""Reads a model from a file."""

import importlib.util
import json
import linecache
import os
import re
import sys
import types
from collections.abc import Mapping
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import tvm
from tvm import relax
from tvm.script import ir as script_ir
from tvm.script import relax as script_relax
from tvm.script import tirx as script_tirx

from ... import frontends
from ...codegen.errors import ByocError
from ...compiler.blame import TVM_ERRORS
from ...remainder import writes
from ..dtypes import with_float_dtype, with_input_dtypes
from ..failures import first_line
from ..shapes import Shapes, with_shapes
from .kinds import check_file, check_nesting, check_rank, naming

_FRAMEWORKS = {".onnx": "onnx.files", ".pt2": "torch.files"}


def load(
    path: str | os.PathLike[str],
    shapes: Shapes | None = None,
    dtype: str | None = None,
    input_dtypes: Mapping[str, str] | None = None,
    *,
    trust: bool = False,
    share_caches: bool = False,
) -> tvm.IRModule:
    """The module in an `.onnx`, `.pt2`, Relax `.json` or TVMScript `.py` file. The last is run.

    `shapes` fixes open sizes of the inputs that it names. `dtype` converts the whole model to
    another floating-point type, and `input_dtypes` has it take single inputs in other types.
    `trust` lets a `.pt2` file unpickle what is no tensor, which can run code. With
    `share_caches`, an ONNX model writes each present cache into its past, and does not return it.
    """
    file = Path(path)
    with naming(file):
        mod = _read(file, shapes or {}, trust, share_caches)
        writes.check_targets(mod, allow_state=not dtype)
        mod = with_float_dtype(mod, dtype) if dtype else mod
        mod = with_input_dtypes(mod, input_dtypes) if input_dtypes else mod
        writes.check_targets(mod)
        return mod


def _read(file: Path, shapes: Shapes, trust: bool, share_caches: bool) -> tvm.IRModule:
    readers, suffix = {".py": _read_script, ".json": _read_json}, file.suffix.lower()
    check_file(file, [*_FRAMEWORKS, *readers])
    if share_caches and suffix != ".onnx":
        raise ByocError("only an ONNX model has a past and a present cache to share")
    if suffix in _FRAMEWORKS:
        options = {"trust": trust} if suffix == ".pt2" else {"share_caches": share_caches}
        mod = frontends.lazy_module(_FRAMEWORKS[suffix]).import_file(file, shapes, **options)
    else:
        mod = _as_module(readers[suffix](file))
        mod = with_shapes(mod, shapes) if shapes else mod
    for function in mod.functions.values():
        for param in function.params:
            if isinstance(param.ty, relax.TensorType):
                check_rank(str(param.name), param.ty.ndim)
    return mod


def _summary(error: BaseException) -> str:
    return f"{type(error).__name__}: {first_line(error)}"


def _read_json(file: Path) -> Any:
    try:
        content = json.loads(file.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ByocError(f"not valid JSON, or cut short: {error}") from error
    if not isinstance(content, dict) or not isinstance(content.get("nodes"), list):
        raise ByocError("this JSON was not written by tvm.ir.save_json")
    check_nesting(content["nodes"])
    try:
        return tvm.ir.load_json(json.dumps(content, ensure_ascii=False))
    except TVM_ERRORS as error:
        # A failed check states its C++ condition ahead of the cause.
        cause = first_line(error).rpartition(" is false: ")[2]
        raise ByocError(f"TVM cannot read this JSON: {cause}") from error


def _read_script(file: Path) -> Any:
    try:
        text = importlib.util.decode_source(file.read_bytes())
    except (SyntaxError, UnicodeDecodeError) as error:
        raise ByocError(f"Python cannot decode this text; save it as UTF-8 ({error})") from error
    if 'metadata["' in text and not re.search(r"^metadata\b", text, re.MULTILINE):
        raise ByocError("its constants are missing; print it with mod.script(show_meta=True)")
    # TVMScript prints these constants in a form that it cannot read.
    text = re.sub(r'\bR\.const\(("-?(?:inf|nan)")', r"R.const(float(\1)", text)
    # TVMScript reads a decorated class's source back through `inspect`, so it must find this text.
    module = types.ModuleType(f"byoc_model_{id(text):x}")
    module.__file__ = f"{file} (decoded)"
    linecache.cache[module.__file__] = (len(text), None, text.splitlines(True), module.__file__)
    # `mod.script()` prints its imports as comments.
    names = vars(module)
    names.update(tvm=tvm, I=script_ir, R=script_relax, T=script_tirx)
    sys.modules[module.__name__] = module
    try:
        for line in re.findall(
            r"^# (from (?:tvm|typing)[\w.]* import [\w, ]+)$", text, re.MULTILINE
        ):
            exec(line, names)
        # What it prints is no result of the command that loads it.
        with redirect_stdout(sys.stderr):
            exec(compile(text, module.__file__, "exec"), names)
    except (Exception, SystemExit) as error:
        raise ByocError(f"cannot run this TVMScript: {_summary(error)}") from error
    finally:
        del sys.modules[module.__name__]
    for kind in (tvm.IRModule, relax.Function):
        found = {name: value for name, value in names.items() if isinstance(value, kind)}
        for name in ("Module", "mod", "main", *(found if len(found) == 1 else ())):
            if name in found:
                return found[name]
        if found:
            raise ByocError(f"it defines {', '.join(found)}; name the one to use `Module`")
    raise ByocError("it defines no IRModule and no Relax function")


def _as_module(found: Any) -> tvm.IRModule:
    if isinstance(found, relax.Function):
        return tvm.IRModule({"main": found.with_attr("global_symbol", "main")})
    if not isinstance(found, tvm.IRModule):
        raise ByocError(f"it holds a {type(found).__name__}, not a Relax module")
    return found
