"""All that a build depends on, except the model."""

import dataclasses
import json
import logging
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..codegen import gpu
from ..codegen.toolchain import cache
from . import installation, store
from .store import Uncacheable

_DEFAULT_PASSES = [2, [], [], "{}"]


@dataclass(frozen=True)
class Context:
    """A build may be stored only if `lasting` is the same before and after it.

    That has the tuning `records` too, unless the build itself completes them.
    """

    lasting: str
    records: str | None


def digest(*data: Any) -> str:
    return cache.digest(json.dumps(data))


def registry_in_use() -> Any:
    """None if it is still to be imported, and will then hold only the built-in entries."""
    if "byoc.patterns" not in sys.modules and not installation.has_plugins():
        return None
    from ..patterns.registry import current

    return current()


def _option(value: Any) -> Any:
    if value is None or type(value) in (bool, int, float, str):
        return repr(value)
    from . import entries

    return entries.described(value)


def _registry(registry: Any) -> Any:
    if registry is None:
        return None
    from ..patterns import BUILT_IN

    return None if registry is BUILT_IN else _option(registry)


def _check_families() -> None:
    """A family for a user's own spec is met through the entry that lowers to that."""
    if (families := sys.modules.get("byoc.codegen.families")) is None:
        return
    for name in families.BUILT_IN:
        for spec, family in sys.modules[f"byoc.codegen.{name}.family"].FAMILIES.items():
            if families.FAMILIES[spec] is not family:
                raise Uncacheable(f"the family of {spec.__name__} has been replaced")


def _passes() -> Any:
    """A build keeps the settings of its caller's `PassContext`."""
    if (tvm := sys.modules.get("tvm")) is None:
        return _DEFAULT_PASSES
    passes = tvm.transform.PassContext.current()
    if passes.instruments:
        raise Uncacheable("TVM's passes have instruments")
    names = (list(map(str, listed)) for listed in (passes.required_pass, passes.disabled_pass))
    return [passes.opt_level, *names, tvm.ir.save_json(passes.config) if passes.config else "{}"]


def _records(path: Any) -> str | None:
    from ..codegen.tuning.records import default_path

    if not (file := default_path() if path is None else Path(path)).exists():
        return None
    card = gpu.local_gpu()  # whose records are preferred
    return digest(store.name_of(file), card and card.name)


def context(options: Mapping[str, Any], registry: Any, for_gpu: bool) -> Context:
    """`options` are fields of `Options` by name. Raises Uncacheable."""
    _check_families()
    path = options.get("records")
    records = _records(path) if for_gpu else None
    completes_records = options.get("tune") and options.get("tune_seconds") is None
    lasting = digest(
        store.FORMAT_VERSION,
        installation.described(for_gpu),
        {name: _option(value) for name, value in sorted(options.items()) if name != "records"},
        _registry(registry),
        _passes(),
        # Warnings are stored as they pass, to be given again.
        logging.getLogger("byoc").isEnabledFor(logging.WARNING),
        None if completes_records else [records, path is None or Path(path).is_file()],
    )
    return Context(lasting, records)


def context_of(options: Any, for_gpu: bool) -> Context:
    """Of an `Options`, whatever fields it has."""
    fields = {field.name: getattr(options, field.name) for field in dataclasses.fields(options)}
    registry = fields.pop("registry")
    return context(fields, registry, for_gpu)
