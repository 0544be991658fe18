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
from ...weights.checkpoints import check_replaceable, write_safetensors
from ...weights.stored import Stored
from ...weights.table import Table
from ..dtypes import with_float_dtype, with_input_dtypes
from ..failures import first_line
from ..shapes import Shapes, with_shapes
from .kinds import check_file, check_nesting, check_rank, naming
from .outputs import check_place, is_same_file, output_file

_FRAMEWORKS = {".onnx": "onnx.files", ".pt2": "torch.files"}


def load(
    path: str | os.PathLike[str],
    shapes: Shapes | None = None,
    dtype: str | None = None,
    input_dtypes: Mapping[str, str] | None = None,
    *,
    trust: bool = False,
    share_caches: bool = False,
    weights_outside: bool = False,
) -> tvm.IRModule:
    """The module in an `.onnx`, `.pt2`, Relax `.json` or TVMScript `.py` file. The last is run.

    `shapes` fixes open sizes of the inputs that it names. `dtype` converts the whole model to
    another floating-point type, and `input_dtypes` has it take single inputs in other types.
    `trust` lets a `.pt2` file unpickle what is no tensor, which can run code. With
    `share_caches`, an ONNX model writes each present cache into its past, and does not return it.
    With `weights_outside`, the weights are parameters that `load_weights` fills from a file.
    """
    options = {"trust": trust, "share_caches": share_caches, "weights_outside": weights_outside}
    return load_with_tensors(Path(path), shapes, dtype, input_dtypes, **options)[0]


def load_with_tensors(
    file: Path,
    shapes: Shapes | None,
    dtype: str | None,
    input_dtypes: Mapping[str, str] | None,
    *,
    trust: bool,
    share_caches: bool,
    weights_outside: bool,
) -> tuple[tvm.IRModule, dict[str, Stored]]:
    """Beside the module, what a file of its weights holds, if they are to lie outside."""
    with naming(file):
        mod, tensors = _read(file, shapes or {}, trust, share_caches, weights_outside)
        writes.check_targets(mod, allow_state=not dtype)
        mod = with_float_dtype(mod, dtype, tensors) if dtype else mod
        mod = with_input_dtypes(mod, input_dtypes) if input_dtypes else mod
        writes.check_targets(mod)
        return mod, tensors


def require_named_weights(file: Path) -> None:
    with naming(file):
        check_file(file, [*_FRAMEWORKS, ".py", ".json"])
        if file.suffix.lower() not in _FRAMEWORKS:
            raise ByocError(
                "a Relax module has no named values to write. Its parameters behind num_input "
                "already lie outside: build it as it is, and give their file when you run it"
            )


def save_weights(
    model: str | os.PathLike[str], path: str | os.PathLike[str], *, trust: bool = False
) -> None:
    """Writes the weights of an `.onnx` or `.pt2` file to `path`, as safetensors.

    It replaces only a file that it has written. `trust` is as for `load`.
    """
    file, output = Path(model), Path(path)
    require_named_weights(file)
    check_place(output)
    check_replaceable(output)
    with naming(file):
        options = {"trust": trust} if file.suffix.lower() == ".pt2" else {}
        reader = frontends.lazy_module(_FRAMEWORKS[file.suffix.lower()])
        tensors = reader.tensors_in_file(file, **options)
    for source in {tensor.file for tensor in tensors.values() if tensor.file}:
        if is_same_file(output, source):
            raise ByocError(f"writing {output} would overwrite a file that the model reads")
    with output_file(output) as partial:
        write_safetensors(partial, tensors)


def _read(
    file: Path, shapes: Shapes, trust: bool, share_caches: bool, weights_outside: bool
) -> tuple[tvm.IRModule, dict[str, Stored]]:
    readers, suffix = {".py": _read_script, ".json": _read_json}, file.suffix.lower()
    check_file(file, [*_FRAMEWORKS, *readers])
    if share_caches and suffix != ".onnx":
        raise ByocError("only an ONNX model has a past and a present cache to share")
    if suffix in _FRAMEWORKS:
        options = {"trust": trust} if suffix == ".pt2" else {"share_caches": share_caches}
        reader = frontends.lazy_module(_FRAMEWORKS[suffix])
        mod, tensors = reader.import_file(file, shapes, weights_outside, **options)
        if weights_outside and Table.of(mod["main"]) is None:
            raise ByocError("it reads no named weight, so there is none to keep outside")
    else:
        mod, tensors = _as_module(readers[suffix](file)), {}
        mod = with_shapes(mod, shapes) if shapes else mod
    for function in mod.functions.values():
        for param in function.params:
            if isinstance(param.ty, relax.TensorType):
                check_rank(str(param.name), param.ty.ndim)
    return mod, tensors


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
