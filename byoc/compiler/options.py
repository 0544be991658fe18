"""What a build is asked for. Every front end and command makes one of these."""

import dataclasses
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import tvm
import tvm_ffi

from ..codegen import gpu
from ..codegen.errors import ByocError
from ..codegen.family import Settings
from ..codegen.tuning.records import Records
from ..patterns.entry import PatternRegistryEntry, as_entries
from ..patterns.registry import Registry, current
from ..patterns.rules import Rules


def resolve_target(target: Any) -> str:
    """`cpu` or architectures, from names, TVM's targets, or None for this machine's GPU."""
    if isinstance(target, str) and len(names := target.replace(",", " ").split()) > 1:
        target = names
    if isinstance(target, list | tuple | set | frozenset | tvm_ffi.Array):
        resolved = set(map(resolve_target, target))
        if not resolved:
            raise ByocError("the list of targets is empty")
        if "cpu" in resolved and len(resolved) > 1:
            raise ByocError("a library is for the cpu or for GPUs; build one of each")
        return "cpu" if "cpu" in resolved else gpu.canonical_target(",".join(resolved))
    if isinstance(target, dict | tvm.target.Target):
        parsed = tvm.target.Target(target)
        target = parsed.attrs["arch"] if parsed.kind.name == "cuda" else parsed.kind.name
    if target is None or target == "cuda":
        if (card := gpu.local_gpu()) is None:
            raise ByocError("this machine has no GPU, so name a target: sm_90a, sm_80 or cpu")
        return card.arch
    return "cpu" if str(target).lower() in ("cpu", "llvm") else gpu.canonical_target(str(target))


@dataclass(frozen=True)
class Options:
    """`byoc.compile` describes the first seven, and `from_torch` the next three.

    Without a `target`, a module can be partitioned but not built. `registry` stays as it was when
    the options were made, also for a model that is built again later.
    """

    target: str | None = None
    patterns: Any = None
    allow_tf32: bool = False
    records: Any = None
    tune: bool = False
    tune_seconds: float | None = None
    allocator: str | None = None
    cuda_graph: bool = False
    fallback: bool = True
    frozen_weights: bool = False
    registry: Registry = field(default_factory=current)

    def __post_init__(self) -> None:
        if self.patterns is not None:
            object.__setattr__(self, "patterns", as_entries(self.patterns))
        if self.records is not None:
            object.__setattr__(self, "records", os.fspath(self.records))

    @classmethod
    def for_pytorch(cls, given: Mapping[str, Any]) -> "Options":
        """A PyTorch model's tensors say where it runs, and PyTorch gives it its memory."""
        names = {f.name for f in dataclasses.fields(cls)} - {"target", "allocator", "registry"}
        if unknown := sorted(set(given) - names):
            raise ByocError(
                f"there is no option {', '.join(unknown)}; there are {', '.join(sorted(names))}"
            )
        return cls(**given)

    @property
    def arch(self) -> str:
        """`cpu`, an architecture, or several as in `sm_80,sm_90a`."""
        return self.target or resolve_target(None)

    def each_settings(self) -> list[Settings]:
        """For generating CUDA: those of each architecture, the oldest first."""
        lookup_for = Records(self.records).lookup_for
        return [Settings(a, self.allow_tf32, lookup_for(a)) for a in gpu.archs_in(self.arch)]

    def settings(self) -> Settings:
        """Of the architecture that this machine's GPU would pick, or else of the newest."""
        *older, newest = self.each_settings()
        picked = (card := gpu.local_gpu()) and card.picks(self.arch) if older else None
        return next((settings for settings in older if settings.arch == picked), newest)

    def _why_left_out(self, entry: PatternRegistryEntry) -> str | None:
        name = entry.backend
        if (backend := self.registry.backends.get(name)) is None:
            if entry.lower or self.patterns is not None:
                return None
            return f"the back end {name} has not said which targets it serves, by register_backend"
        archs = gpu.archs_in(self.target) if self.target else []
        if missing := [arch for arch in archs if not backend.serves(arch)]:
            return f"the back end {name} serves {', '.join(backend.targets)}, not {missing[0]}"
        if len(archs) > 1 and not (entry.lower or backend.entries):
            return f"the back end {name} builds for one architecture at a time"
        return None

    def left_out(self) -> dict[PatternRegistryEntry, str]:
        """The entries that cannot take part, each with its reason."""
        entries = self.registry.entries if self.patterns is None else self.patterns
        return {entry: why for entry in entries if (why := self._why_left_out(entry))}

    def rules(self) -> Rules:
        """Of `patterns`; by default, of each registered entry whose back end serves the target."""
        left_out = self.left_out()
        if self.patterns is None:
            entries = tuple(entry for entry in self.registry.entries if entry not in left_out)
            return Rules(entries, self.registry, self.target)
        for entry, why in left_out.items():
            raise ByocError(f"the entry {entry.name!r} cannot be used: {why}")
        return Rules(self.patterns, self.registry, self.target)
