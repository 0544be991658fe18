"""Reads the tensors that an ONNX model keeps in other files."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx

from ...codegen.errors import ByocError


def _tensors(graph: Any) -> Iterator[Any]:
    yield from graph.initializer
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("t"):
                yield attribute.t
            if attribute.HasField("g"):
                yield from _tensors(attribute.g)


def data_file(model: Path, location: str) -> Path:
    """Data lies under the model's folder or, if the model is a link, beside the file behind it.

    In Hugging Face's cache, a model and its data are both links into one folder.
    """
    folder, target = model.absolute().parent.resolve(), model.resolve().parent
    if not Path(location).is_absolute() and ".." not in Path(location).parts:
        named = folder / location
        file = (named if named.exists() else target / location).resolve()
        if file.is_relative_to(folder) or file.parent == target:
            if not file.is_file():
                raise ByocError(f"cannot read its external data: there is no file {named}")
            return file
    raise ByocError(f"its external data {location} lies outside the model's folder")


def external_span(tensor: Any, model: Path) -> tuple[Path, int, int]:
    """The file, offset and length of a tensor's data."""
    entries = {entry.key: entry.value for entry in tensor.external_data}
    try:
        file = data_file(model, entries.get("location", ""))
        # The commands know their inputs by what is opened.
        with file.open("rb") as stream:
            size = stream.seek(0, os.SEEK_END)
        offset = int(entries.get("offset", 0))
        length = int(entries.get("length", size - offset))
    except (ValueError, RuntimeError) as error:
        raise ByocError(f"cannot read the external data of {tensor.name}: {error}") from error
    if not 0 <= offset <= offset + length <= size:
        raise ByocError(f"its external data {entries['location']} is cut short")
    return file, offset, length


def load_external_data(graph: Any, model: Path) -> None:
    for tensor in filter(onnx.external_data_helper.uses_external_data, _tensors(graph)):
        file, offset, length = external_span(tensor, model)
        with file.open("rb") as stream:
            stream.seek(offset)
            tensor.raw_data = stream.read(length)
        tensor.data_location = onnx.TensorProto.DEFAULT
