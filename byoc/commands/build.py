"""`byoc build`. A model that is in the cache needs no compiler, so none is imported yet."""

from argparse import Namespace
from pathlib import Path
from typing import Any

from ..caching.models import ModelBuild
from ..codegen.errors import ByocError
from .files import Files, output_file


def model_build(args: Namespace, files: Files, arch: str | None) -> ModelBuild:
    def load() -> Any:
        from .model import loaded

        return loaded(args, files)

    def make(mod: Any) -> Any:
        from .model import built

        return built(mod, args, arch)

    return ModelBuild(args, arch, load, make, files.reading_model)


def build(args: Namespace) -> None:
    output = Path(args.output)
    if output.suffix != ".so":
        raise ByocError(f"{output}: TVM loads a library only from a file whose name ends in .so")
    executable = model_build(args, Files(args, args.output), args.arch).to_export()
    with output_file(output) as partial:
        executable.export_library(str(partial))
    print(output)
