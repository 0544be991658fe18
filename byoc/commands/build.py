"""`byoc build`. A model that is in the cache needs no compiler, so none is imported yet."""

from argparse import Namespace
from pathlib import Path
from typing import Any

from ..caching.models import ModelBuild
from ..codegen.errors import ByocError
from ..frontends.files.outputs import output_file
from .files import Files


def model_build(args: Namespace, files: Files, arch: str | None, mod: Any = None) -> ModelBuild:
    """`mod` is the model, if it has been loaded."""

    def load() -> Any:
        from .model import loaded

        return loaded(args, files) if mod is None else mod

    def make(mod: Any) -> Any:
        from .model import built

        return built(mod, args, arch)

    return ModelBuild(args, arch, load, make, files.reading)


def build(args: Namespace, writes_weights: bool = True) -> None:
    output = Path(args.output)
    if output.suffix != ".so":
        raise ByocError(f"{output}: TVM loads a library only from a file whose name ends in .so")
    files, weights, mod = Files(args, args.output, args.weights), args.weights, None
    if weights is not None:
        from ..frontends.files.loading import require_named_weights
        from ..weights.checkpoints import check_replaceable, write_safetensors
        from .model import loaded_with_tensors

        require_named_weights(Path(args.model))
        check_replaceable(Path(weights))
        mod, tensors = loaded_with_tensors(args, files)
    executable = model_build(args, files, args.arch, mod).to_export()
    with output_file(output) as partial:
        executable.export_library(str(partial))
        if weights is not None and writes_weights:
            with output_file(Path(weights)) as partial_weights:
                write_safetensors(partial_weights, tensors)
            print(weights)
    print(output)
