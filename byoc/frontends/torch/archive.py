"""Reads a `.pt2` file without running anything that is in it.

`torch.export.load` unpickles parts of the file, hands its sizes to `eval`, imports the modules that
it names and compiles its names as Python. Here each of those is checked first, or never read.
"""

import ast
import io
import json
import mmap
import operator
import pickle
import re
import struct
import zipfile
from typing import Any

import torch
from torch._export.serde import schema, serialize
from torch.utils import _pytree as pytree
from torch.utils._sympy import functions

from ...codegen.errors import ByocError
from ...weights.stored import PIECE_BYTES

_NAME = re.compile(r"\w*", re.ASCII)
_PATH = re.compile(r"[\w.-]*")
_TARGET = re.compile(
    r"torch\.ops\.\w+\.\w+(\.\w+)?|torch\.sym_\w+|math\.(trunc|floor|ceil)|_operator\.(getitem|"
    r"eq|ne|l[et]|g[et]|neg|pos|add|sub|mul|pow|mod|floordiv|truediv|and_|or_|[lr]shift)",
    re.ASCII,
)
_SIZE_WORDS = """Symbol Integer Float Rational Add Mul Pow Equality Unequality Eq Ne And Or Not
    LessThan GreaterThan StrictLessThan StrictGreaterThan Piecewise ExprCondPair Trunc"""
_SIZE_FUNCTIONS = {*_SIZE_WORDS.split(), *functions.__all__, "Max", "Min", "CeilDiv"}
_SYMBOL = re.compile(r"(s|u|zf|zuf)\d+|true|false|oo|int_oo|[-+.e\d]+", re.ASCII)
_SIZE_SYNTAX = (
    ast.Expression, ast.BinOp, ast.UnaryOp, ast.Compare, ast.operator, ast.unaryop, ast.cmpop,
    ast.keyword, ast.Load,
)  # fmt: skip
# Names of weights, and text that stays text.
_PATH_KEYS = ("parameter_name", "buffer_name", "tensor_constant_name", "fqn")
_TEXT_KEYS = ("as_string", "as_strings", "guards_code")
_UNREAD_KEYS = ("metadata", "treespec_namedtuple_fields")
_LOCAL_HEADER = struct.Struct("<26xHH")  # it ends in the lengths of what follows it


def _refusal(what: str) -> ByocError:
    return ByocError(
        f"it holds {what}, which could run code when it is loaded; if you trust the file, load it "
        "with trust=True, or --trust"
    )


def _is_size(text: str) -> bool:
    try:
        nodes = list(ast.walk(ast.parse(text, mode="eval")))
    except SyntaxError:
        return False

    def is_plain(node: Any) -> bool:
        match node:
            case ast.Call(ast.Name(name)):
                return name in _SIZE_FUNCTIONS or name.startswith("OpaqueUnaryFn_")
            case ast.Name(word) | ast.Constant(str(word)):
                is_function = word in _SIZE_FUNCTIONS or word.startswith("OpaqueUnaryFn_")
                return bool(_SYMBOL.fullmatch(word)) or (is_function and word.isidentifier())
            case ast.Constant(int() | float()):
                return True
        return isinstance(node, _SIZE_SYNTAX)

    return all(map(is_plain, nodes))


def _plain_tree(tree: dict[str, Any]) -> dict[str, Any]:
    """The same leaves, in containers for which nothing is imported."""
    children = list(map(_plain_tree, tree["children_spec"]))
    if tree["type"] is None:
        return {"type": None, "context": None, "children_spec": []}
    keys = json.loads(tree["context"]) if tree["type"] == "builtins.dict" else None
    if isinstance(keys, list) and all(isinstance(key, str | int) for key in keys):
        return {"type": "builtins.dict", "context": json.dumps(keys), "children_spec": children}
    return {"type": "builtins.tuple", "context": "null", "children_spec": children}


def _checked(value: Any, key: str = "") -> Any:
    """The program's JSON, on the CPU, without what is never read. Other text must be a name."""
    if key in _UNREAD_KEYS:
        return {}
    if key in ("device", "as_device"):
        return {"type": "cpu", "index": None}
    if key == "verifiers":
        return [name for name in value if name in ("ATEN", "TRAINING")]
    if key in ("range_constraints", "tensor_values", "sym_int_values", "sym_bool_values"):
        is_key = _is_size if key == "range_constraints" else _NAME.fullmatch
        if strange := next((name for name in value if not is_key(name)), None):
            raise _refusal(f"the name {strange!r}")
        return {name: _checked(item) for name, item in value.items()}
    if isinstance(value, dict):
        return {name: _checked(item, name) for name, item in value.items()}
    if isinstance(value, list):
        return [_checked(item, key) for item in value]
    if not isinstance(value, str) or key in _TEXT_KEYS:
        return value
    if key in ("in_spec", "out_spec"):
        protocol, tree = json.loads(value)
        return json.dumps([protocol, _plain_tree(tree)])
    if key == "torch_version" or value in ("Infinity", "-Infinity", "NaN"):
        return value
    accepts: dict[str, Any] = {
        "expr_str": _is_size,
        "target": _TARGET.fullmatch,
        "as_operator": _TARGET.fullmatch,
    }
    if not accepts.get(key, (_PATH if key in _PATH_KEYS else _NAME).fullmatch)(value):
        raise _refusal(f"{value[:80]!r} as its {key}")
    return value


def _unpickled_tensors(data: bytes) -> Any:
    try:
        return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True) if data else {}
    except pickle.UnpicklingError:
        raise _refusal("a pickled object that is no tensor") from None


class _Archive:
    def __init__(self, archive: zipfile.ZipFile, image: mmap.mmap | None) -> None:
        self._archive, self._image = archive, image
        self._names = {name.partition("/")[2] or name: name for name in archive.namelist()}

    def __contains__(self, name: str) -> bool:
        return name in self._names

    def read(self, name: str) -> bytes:
        if name not in self._names:
            raise ByocError(f"it was not written by torch.export.save: it has no {name}")
        return self._archive.read(self._names[name])

    def _data(self, name: str, alignment: int) -> bytearray | memoryview:
        """A weight that is not compressed is read where it lies in the file's image."""
        if self._image is not None and name in self and name.startswith("data/weights/"):
            member = self._archive.getinfo(self._names[name])
            lengths = _LOCAL_HEADER.unpack_from(self._image, member.header_offset)
            start = member.header_offset + _LOCAL_HEADER.size + sum(lengths)
            if member.compress_type == zipfile.ZIP_STORED and not start % alignment:
                with self._archive.open(member) as stream:
                    while stream.read(PIECE_BYTES):  # at its end, zipfile compares the checksum
                        pass
                    return memoryview(self._image)[start : start + stream.tell()]
        return bytearray(self.read(name))

    def tensors(self, kind: str) -> dict[str, Any]:
        """The `weights` or the `constants`."""
        folder = f"data/{kind}/"
        for name in (f"{folder}model.pt", f"serialized_{kind.replace('weights', 'state_dict')}.pt"):
            if name in self:
                return _unpickled_tensors(self.read(name))
        config = json.loads(self.read(f"{folder}model_{kind}_config.json"))["config"]
        memory: dict[str, Any] = {}
        found = {}
        for name, entry in config.items():
            path, meta = folder + entry["path_name"], entry["tensor_meta"]
            if entry["use_pickle"] and meta is None:
                raise _refusal(f"the pickled object {name}")
            if entry["use_pickle"]:
                found[name] = _unpickled_tensors(self.read(path))
                continue
            dtype = serialize.deserialize_scalar_type(meta["dtype"])
            if path not in memory:
                data = self._data(path, dtype.itemsize)
                memory[path] = (
                    torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype)
                )
            number = operator.itemgetter("as_int")
            layout = (list(map(number, meta[part])) for part in ("sizes", "strides"))
            tensor = memory[path].as_strided(*layout, number(meta["storage_offset"]))
            found[name] = torch.nn.Parameter(tensor, False) if entry["is_param"] else tensor
        return found


def read_program(file: Any, image: mmap.mmap | None = None) -> Any:
    """With the file's `image`, the weights are views of that, and take no memory until read."""
    with zipfile.ZipFile(file) as opened:
        archive, old = _Archive(opened, image), "serialized_exported_program.json"
        content = json.loads(archive.read(old if old in archive else "models/model.json"))
        program = serialize._dict_to_dataclass(schema.ExportedProgram, _checked(content))
        weights, constants = archive.tensors("weights"), archive.tensors("constants")
    if not all(map(torch.is_tensor, pytree.tree_leaves((weights, constants)))):
        raise _refusal("a pickled object that is no tensor")
    return serialize.ExportedProgramDeserializer().deserialize(program, weights, constants)
