"""Compiles several kernels in one run of nvcc, since reading the headers is most of a run.

Each kernel still gets a fatbin and a cache entry of its own, as if it had been compiled alone.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from ..errors import ToolchainError
from . import compilers, parallel

_OUR_PREAMBLE = re.compile(r'(?:#define CUTE_\w+\n|#include "byoc/[\w/.]+"\n|\n)*')
_DEFINITION = re.compile(r"^(?=\.(?:visible|weak|extern|func)\b)", re.MULTILINE)
_KERNEL = re.compile(r"\.visible \.entry (\w+)")
_MOST_IN_A_BATCH = 24  # which bounds nvcc's memory


@dataclass(frozen=True)
class _File:
    job: compilers.Job
    entries: Sequence[str]
    preamble: list[str]
    body: str

    def company(self) -> str | None:
        """What the files of its batch have in common. A macro of its own would reach them."""
        includes = [line for line in self.preamble if line.startswith("#include")]
        return includes[0] if includes and self.entries and "#" not in self.body else None


def _merged(files: Sequence[_File]) -> str:
    lines = dict.fromkeys(line for file in files for line in file.preamble)
    preamble = sorted(lines, key=lambda line: not line.startswith("#define"))
    bodies = (f"namespace file{number} {{\n{file.body}\n}}" for number, file in enumerate(files))
    return "\n".join([*preamble, *bodies, ""])


def _only(entries: Sequence[str], ptx: str) -> str:
    """Without the other kernels, which ptxas would take as long to read as to assemble these."""
    parts = ((part, _KERNEL.match(part)) for part in _DEFINITION.split(ptx))
    return "".join(part for part, kernel in parts if not kernel or kernel[1] in entries)


def _compile(files: Sequence[_File], arch: str) -> None:
    with suppress(ToolchainError):
        if len(files) == 1:
            files[0].job.run()
            return
        ptx = compilers.ptx(_merged(files), arch)
        for file in files:
            assemble = compilers.assembly_job(_only(file.entries, ptx), file.entries, arch).produce
            replace(file.job, produce=assemble).run()


def fill_cache(sources: Iterable[tuple[str, Sequence[str]]], arch: str) -> None:
    """For the `device_job` of each source, given with its kernels' names if they are known.

    What fails is left to that job, whose error then names the right file.
    """
    companies: dict[str, list[_File]] = defaultdict(list)
    for source, entries in dict(sources).items():
        if not (job := compilers.device_job(source, arch)).cached():
            body = _OUR_PREAMBLE.sub("", source, count=1)
            file = _File(job, entries, source.removesuffix(body).split("\n"), body)
            # A fatbin for other cards holds its PTX, which would be the whole batch's.
            companies[(arch.endswith("a") and file.company()) or job.key].append(file)
    total, batches = sum(map(len, companies.values())), []
    size = min(_MOST_IN_A_BATCH, -(-total // parallel.worker_count()))
    for files in companies.values():
        count = -(-len(files) // size)
        batches += [files[first::count] for first in range(count)]
    batches.sort(key=len, reverse=True)
    parallel.side_by_side([partial(_compile, files, arch) for files in batches])
