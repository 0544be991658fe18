"""Walks an ONNX graph, and hands each node to its converter or expands its function body."""

import functools
from collections import ChainMap, defaultdict
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from ...codegen.errors import ByocError, Unsupported
from ..building import is_tensor
from ..failures import first_line
from ..sizes import is_static
from .folding import folded
from .site import Site
from .table import NEWEST_OPSET, Converter, converter_of
from .values import NOTHING, Symbolic, constant, described, type_of

Opsets = Mapping[str, int]
_AROUND_SOFTMAX = ("Add", "Cast", "Div", "Mul", "Reshape", "Softmax", "Sub", "Where")
# Relax has no such types, so these are stored in wider ones where that cannot show.
PACKED = {onnx.TensorProto.INT4: "int8", onnx.TensorProto.UINT4: "uint8"}


def opsets_of(imports: Sequence[Any]) -> dict[str, int]:
    return {"" if entry.domain == "ai.onnx" else entry.domain: entry.version for entry in imports}


def _operator(node: Any) -> str:
    return node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"


def _refusal(node: Any, reason: object) -> str:
    return f"{_operator(node)} (node {node.name or ', '.join(node.output)}): {reason}"


def _schema(node: Any, opsets: Opsets) -> Any:
    standard = _operator(node) == node.op_type and onnx.defs.has(node.op_type, opsets.get("", 0))
    return onnx.defs.get_schema(node.op_type, opsets[""]) if standard else None


def _converter(node: Any, opsets: Opsets) -> Converter | None:
    """None if the operator's function body stands in for it."""
    schema = _schema(node, opsets)
    if schema and schema.since_version > NEWEST_OPSET:
        raise Unsupported(f"its version {schema.since_version} is not supported")
    domain = "" if _operator(node) == node.op_type else node.domain
    version = schema.since_version if schema else opsets.get(domain, 1)
    if converter := converter_of(_operator(node), version):
        return converter
    if schema and (schema.has_function or schema.has_context_dependent_function):
        if unknown := [a.name for a in node.attribute if a.name not in schema.attributes]:
            raise Unsupported(f"its attribute {unknown[0]} is not supported")
        return None
    raise Unsupported("it is not supported")


def _attributes(node: Any) -> dict[str, Any]:
    def decoded(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(decoded, value))
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    # `consumed_inputs` was a hint on memory, in the first opsets.
    given = (attribute for attribute in node.attribute if attribute.name != "consumed_inputs")
    return {a.name: decoded(onnx.helper.get_attribute_value(a)) for a in given}


def subgraphs(node: Any) -> list[Any]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def _reads(node: Any) -> Iterator[str]:
    yield from filter(None, node.input)
    for graph in subgraphs(node):
        yield from _outer_names(graph)


def _outer_names(graph: Any) -> list[str]:
    own = {value.name for value in (*graph.input, *graph.initializer)}
    own.update(name for node in graph.node for name in node.output)
    read = [name for node in graph.node for name in _reads(node)] + [y.name for y in graph.output]
    return [name for name in dict.fromkeys(read) if name not in own]


def _live(nodes: Sequence[Any], outputs: Sequence[str]) -> tuple[list[Any], dict[str, set[str]]]:
    """The nodes that the outputs depend on, and the operators that read each name."""
    readers: dict[str, set[str]] = {name: {"output"} for name in outputs}
    live = []
    for node in reversed(nodes):
        if any(name in readers for name in node.output):
            live.append(node)
            for name in _reads(node):
                readers.setdefault(name, set()).add(node.op_type)
    return live[::-1], readers


def live_nodes(graph: Any) -> list[Any]:
    return _live(graph.node, [output.name for output in graph.output])[0]


def _scores(nodes: Sequence[Any]) -> set[str]:
    """The names that lie between an attention's two matrix products."""
    after, softened, found = set[str](), set[str](), set[str]()
    for node in nodes:
        passes = node.op_type in _AROUND_SOFTMAX
        if node.op_type == "MatMul" or (passes and after.intersection(node.input)):
            after.update(node.output)
        if passes and (node.op_type == "Softmax" or softened.intersection(node.input)):
            softened.update(after.intersection(node.output))
    for node in reversed(nodes):
        if node.op_type == "MatMul":
            found.update(softened.intersection(node.input[:1]))
        elif found.intersection(node.output):
            found.update(after.intersection(node.input))
    return found


def check_operators(graph: Any, opsets: Opsets) -> None:
    """Names every operator that is missing, or has a form that its converter does not take."""
    if opsets.get("", 0) > onnx.defs.onnx_opset_version():
        raise Unsupported(f"the onnx package does not know its opset {opsets['']}; upgrade that")
    refused: dict[tuple[str, str], list[Any]] = defaultdict(list)
    graphs = [graph]
    for each in graphs:
        for node in live_nodes(each):
            graphs += subgraphs(node)
            try:
                if converter := _converter(node, opsets):
                    converter.check(node.input, _attributes(node))
            except Unsupported as reason:
                refused[_operator(node), str(reason)].append(node)
    _refuse([_refusal(nodes[0], reason) for (_, reason), nodes in sorted(refused.items())])


def _refuse(refusals: Sequence[str]) -> None:
    if refusals:
        plural = "s" * (len(refusals) > 1)
        raise Unsupported(f"cannot import the operator{plural} {'; '.join(refusals)}")


@dataclass(frozen=True)
class Graph:
    """A graph, and the values that it reads from those around it."""

    proto: Any
    opsets: Opsets
    captured: Mapping[str, Any]

    def __call__(self, site: Site, inputs: Sequence[Any]) -> list[Any]:
        stored = {tensor.name: tensor for tensor in self.proto.initializer}
        names = [value.name for value in self.proto.input if value.name not in stored]
        if len(names) != len(inputs):
            raise Unsupported(f"its graph takes {len(names)} inputs, and gets {len(inputs)}")
        values = ChainMap(dict(zip(names, inputs, strict=True)), stored, dict(self.captured))
        outputs = [output.name for output in self.proto.output]
        return _Walk(site, self.opsets, values).run(self.proto.node, outputs)


class _Walk:
    def __init__(self, site: Site, opsets: Opsets, values: MutableMapping[str, Any]) -> None:
        self._site, self._opsets, self._values = site, opsets, values
        self._readers: dict[str, set[str]] = {}

    def run(self, nodes: Sequence[Any], outputs: Sequence[str]) -> list[Any]:
        live, self._readers = _live(nodes, outputs)
        scores = _scores(live)
        refusals: dict[tuple[str, str], str] = {}
        lost: set[str] = set()
        for node in live:
            if lost and not lost.isdisjoint(_reads(node)):
                lost.update(node.output)
                continue
            try:
                self._bind(node, self._convert(node, scores))
            except ByocError as reason:
                refusals.setdefault((_operator(node), str(reason)), _refusal(node, reason))
                lost.update(node.output)
        _refuse(list(refusals.values()))
        return [self._value(name) if name else None for name in outputs]

    def _value(self, name: str) -> Any:
        if name not in self._values:
            raise Unsupported(f"nothing gives the value {name} before it is read")
        if isinstance(stored := self._values[name], onnx.TensorProto):
            only_scaled = self._readers.get(name) == {"DequantizeLinear"}
            dtype = PACKED.get(stored.data_type) if only_scaled else None
            try:
                self._values[name] = constant(onnx.numpy_helper.to_array(stored), dtype)
            except (ValueError, TypeError) as error:
                raise Unsupported(f"the data of {name} does not fit its shape and type") from error
        return self._values[name]

    def _bind(self, node: Any, results: Sequence[Any]) -> None:
        for at, name in enumerate(node.output):
            if name and name in self._readers:
                if at >= len(results) or results[at] is None:
                    raise Unsupported(f"its output {at} ({name}) is not supported")
                self._values[name] = results[at]

    def _convert(self, node: Any, scores: set[str]) -> list[Any]:
        site, attrs = self._site, _attributes(node)
        inputs = [self._value(name) if name else None for name in node.input]
        wanted = [bool(name) and name in self._readers for name in node.output]
        if (converter := _converter(node, self._opsets)) is None:
            return self._expand(node, inputs, wanted)
        converter.check(node.input, attrs)
        for name, value in attrs.items():
            if isinstance(value, onnx.GraphProto):
                captured = {outer: self._value(outer) for outer in _outer_names(value)}
                attrs[name] = Graph(value, self._opsets, captured)
        site.opset, site.wanted = self._opsets.get("", 0), wanted
        site.scores = [x for name, x in zip(node.input, inputs, strict=True) if name in scores]
        site.scores = list(filter(is_tensor, site.scores))
        try:
            is_standard = _operator(node) == node.op_type
            convert = functools.partial(converter, site, node.input, attrs=attrs)
            result = folded(site, node, inputs, attrs, convert) if is_standard else None
            result = convert(inputs) if result is None else result
            results = result if isinstance(result, tuple) else (result,)
            return [
                self._emitted(y) if read else None for y, read in zip(results, wanted, strict=False)
            ]
        except ByocError:
            raise
        except Exception as error:
            # TVM's own message would speak of Relax, which the user has not written.
            given = [*map(described, inputs), *(f"{k} = {v}" for k, v in _attributes(node).items())]
            raise Unsupported(f"it cannot be computed from {', '.join(given)[:400]}") from error

    def _emitted(self, value: Any) -> Any:
        if isinstance(value, list):
            return list(map(self._emitted, value))
        is_built = value is None or value is NOTHING or isinstance(value, Symbolic)
        return value if is_built else self._site.shaped(value)

    def _expand(self, node: Any, inputs: Sequence[Any], wanted: Sequence[bool]) -> list[Any]:
        schema = _schema(node, self._opsets)
        body = _function_body(schema, node, self._opsets[""], inputs)
        defaults = (a.default_value for a in schema.attributes.values() if a.default_value.name)
        given = {attribute.name: attribute for attribute in (*defaults, *node.attribute)}
        for inner in body.node:
            for attribute in [a for a in inner.attribute if a.ref_attr_name]:
                if (name := attribute.name) and attribute.ref_attr_name in given:
                    attribute.CopyFrom(given[attribute.ref_attr_name])
                    attribute.name = name
                else:
                    inner.attribute.remove(attribute)
        values = dict.fromkeys(body.input) | dict(zip(body.input, inputs, strict=False))
        for inner in body.node:
            inner.input[:] = [
                "" if values.get(name, name) is None else name for name in inner.input
            ]
        outputs = [name if read else "" for name, read in zip(body.output, wanted, strict=False)]
        opsets = {**self._opsets, **opsets_of(body.opset_import)}
        return _Walk(self._site, opsets, values).run(body.node, outputs)


def _type_proto(value: Any) -> Any:
    if isinstance(value, list):
        return onnx.helper.make_sequence_type_proto(_type_proto(value[0] if value else None))
    if value is None or value is NOTHING:
        return onnx.TypeProto()
    dtype, shape = type_of(value)
    number = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return onnx.helper.make_tensor_type_proto(number, [s if is_static(s) else None for s in shape])


def _function_body(schema: Any, node: Any, opset: int, inputs: Sequence[Any]) -> Any:
    plain = schema.has_function
    versions = (
        schema.function_opset_versions
        if plain
        else schema.context_dependent_function_opset_versions
    )
    version = max((v for v in versions if v <= opset), default=min(versions))
    if plain:
        body = schema.get_function_with_opset_version(version)
    else:
        types = [_type_proto(value).SerializeToString() for value in inputs]
        try:
            body = schema.get_context_dependent_function_with_opset_version(
                version, node.SerializeToString(), types
            )
        except (ValueError, RuntimeError) as error:
            raise Unsupported(f"ONNX cannot expand it: {first_line(error)}") from error
    return onnx.FunctionProto.FromString(body)
