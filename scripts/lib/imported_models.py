"""The benchmark's models as the PyTorch front end imports them, without a GPU or a build."""

import argparse
from collections.abc import Sequence
from unittest import mock

import torch

import byoc
from byoc.frontends.torch import segment
from byoc.frontends.torch.report import Summary
from examples.models import benchmarks
from examples.models.decoding import STEPS


def model_names(parser: argparse.ArgumentParser, given: Sequence[str]) -> Sequence[str]:
    """All architectures if none is given. `steps` stands for all decoding steps."""
    given = [each for name in given for each in (STEPS if name == "steps" else [name])]
    if unknown := set(given) - {*benchmarks.NAMES, *STEPS}:
        parser.error(f"there is no model {', '.join(sorted(unknown))}")
    return given or benchmarks.NAMES


@torch.no_grad()
def imported(
    name: str, size: str = "throughput", tiny: bool = False, dtype: torch.dtype | None = None
) -> Summary:
    """Its segments, and what would run in PyTorch. The default `dtype` is its benchmark's."""
    module, inputs = benchmarks.hollow(name, size, tiny)
    if dtype is not None:
        module = module.to(dtype)
        inputs = tuple(x.to(dtype) if x.is_floating_point() else x for x in inputs)
    with mock.patch.object(segment, "machine_for"):
        return byoc.from_torch(module, inputs).summary
