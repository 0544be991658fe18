"""The generated structs through which kernels read a spec's weights."""

import functools
import math

from ...cpp import struct
from ...pointwise.spec import Program
from .decoder import Decoder
from .runs import Run
from .spec import PackedSpec

_LONGEST_RUN_BYTES, _SHORTEST_RUN = 64, 8
_MOST_WORDS = 7  # of a run; a thread holds those of several


@functools.lru_cache(maxsize=256)
def _decoder(program: Program, length: int, packed: tuple[int, ...]) -> tuple[bool, list[str]]:
    """Whether a run of that length is light enough to be unrolled, and its struct's members."""
    decoder = Decoder(Run(program, length), packed)
    return decoder.words <= _MOST_WORDS and not decoder.checks, decoder.members()


def _is_light(spec: PackedSpec, length: int) -> bool:
    return all(_decoder(program, length, tuple(spec.packed))[0] for program in spec.decodes)


def run_length(spec: PackedSpec) -> int:
    length = math.gcd(_LONGEST_RUN_BYTES // spec.gemm.element_bytes, spec.gemm.k.factor)
    while length > _SHORTEST_RUN and not _is_light(spec, length):
        length //= 2
    return length


def has_longest_runs(spec: PackedSpec) -> bool:
    """Those are of light decoders alone."""
    return run_length(spec) * spec.gemm.element_bytes == _LONGEST_RUN_BYTES


def definitions(spec: PackedSpec) -> list[str]:
    length = run_length(spec)
    members = (_decoder(program, length, tuple(spec.packed))[1] for program in spec.decodes)
    structs = (struct(f"Weight{number}", lines) for number, lines in enumerate(members))
    return ["using namespace byoc::packed;\n", *structs]


def names(spec: PackedSpec) -> str:
    return ", ".join(f"Weight{number}" for number in range(len(spec.decodes)))
