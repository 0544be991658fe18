"""The two back ends of each kind of spec: CUDA source, and NumPy."""

import importlib
from collections.abc import Mapping

from .errors import ByocError
from .expr.scalars import Step
from .expr.sizes import Mode, Size
from .family import Family, Settings
from .source import Library
from .spec import Spec, Tensor, from_json

# Each is a folder here and one in `patterns`. The entries of later ones win, since attention and
# the collectives hold matmuls.
BUILT_IN = (
    "custom", "pointwise", "routing", "rows", "conv", "gemm", "experts", "attention", "collective",
)  # fmt: skip
FAMILIES: dict[type, Family] = {
    spec: family
    for name in BUILT_IN
    for spec, family in importlib.import_module(f".{name}.family", __package__).FAMILIES.items()
}


def _parts(families: Mapping[type, Family]) -> list[type]:
    return [Size, Mode, Tensor, Step, *families, *(p for f in families.values() for p in f.parts)]


def register_family(spec: type[Spec], family: Family) -> None:
    """Give a kind of spec its back ends. A stored spec finds its classes by their names."""
    known = {part.__name__: part for part in _parts(FAMILIES)}
    for part in (spec, *family.parts):
        # Code that runs again defines its classes anew.
        if known.get(part.__name__, part).__module__ != part.__module__:
            raise ByocError(f"another family already has a class named {part.__name__}")
    FAMILIES[spec] = family


def family_of(spec: Spec) -> Family:
    if type(spec) not in FAMILIES:
        raise ByocError(
            f"a {type(spec).__name__} has no back ends; give it some by register_family"
        )
    return FAMILIES[type(spec)]


def generate(specs: Mapping[str, Spec], settings: Settings) -> Library:
    """The source of an entry point for each spec, under its name."""
    library = Library(settings.arch)
    for symbol, spec in specs.items():
        library.add(symbol, spec, family_of(spec).emit(settings.applied_to(spec), settings))
    return library


def spec_from_json(text: str) -> Spec:
    try:
        return from_json(text, _parts(FAMILIES))
    except KeyError as name:
        raise ByocError(
            f"a region has a {name}, which no family has; import the code that registers it, or "
            "name that with --plugin"
        ) from None
