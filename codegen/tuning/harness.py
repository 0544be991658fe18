"""Builds the libraries through which a worker launches a problem's candidates."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..errors import ByocError
from ..families import family_of
from ..family import Settings
from ..source import Library, RegionCode, device_jobs
from ..spec import Spec
from ..toolchain.parallel import run_jobs, try_jobs
from .records import tuning_of
from .worker import ENTRY, REFERENCE


def _candidate_code(problem: Spec, choice: Any, arch: str) -> RegionCode:
    """What a build would run if this choice were the fastest."""
    asked = []

    def tuned(wanted: Spec) -> Any:
        asked.append(wanted)
        return choice

    code = family_of(problem).emit(problem, Settings(arch, tuned=tuned))
    if not asked:
        raise ByocError(
            f"cannot tune {type(problem).__name__}: its family's emit calls neither "
            "`Tuning.choice` nor `settings.tuned`"
        )
    return code


def codes(problem: Spec, choices: Sequence[Any], arch: str) -> dict[int, RegionCode]:
    """Of the reference, and of each choice by its place in the list."""
    reference = tuning_of(problem).reference(problem, arch)
    found = {REFERENCE: reference or family_of(problem).emit(problem, Settings(arch))}
    return found | {n: _candidate_code(problem, choice, arch) for n, choice in enumerate(choices)}


def entry(problem: Spec, numbered: Mapping[int, RegionCode]) -> tuple[Spec, RegionCode]:
    """One entry serves all, since g++ takes a while for each. Its last argument is the number."""
    body = [f"switch (call.integer({problem.argument_count})) {{"]
    for number, code in numbered.items():
        body += [
            f"  case {number}: return [&] {{",
            *(f"    {line}" for line in code.body),
            "  }();",
        ]
    body += ["}", 'call.fail("ValueError", "no such candidate");']
    header, *others = (h for code in numbered.values() for h in (code.header, *code.other_headers))
    kernels = [kernel for code in numbered.values() for kernel in code.kernels]
    spec = replace(problem, argument_count=problem.argument_count + 1)
    return spec, RegionCode(body, header, kernels, others)


def build(
    candidates: Mapping[Spec, Sequence[Any]], arch: str
) -> dict[Spec, tuple[Path, dict[int, str]]]:
    """For each problem: its library, and the compiler's message for each candidate left out."""
    wanted = {problem: codes(problem, choices, arch) for problem, choices in candidates.items()}
    sources = {k.source: k for each in wanted.values() for c in each.values() for k in c.kernels}
    results = dict(zip(sources, try_jobs(device_jobs(sources.values(), arch)), strict=True))
    failures, jobs = [], []
    for problem, numbered in wanted.items():
        failed = {
            number: str(results[kernel.source])
            for number, code in numbered.items()
            for kernel in code.kernels
            if not isinstance(results[kernel.source], Path)
        }
        if REFERENCE in failed:
            raise ByocError(f"cannot measure {problem.describe()}: {failed[REFERENCE]}")
        sound = {number: code for number, code in numbered.items() if number not in failed}
        failures.append(failed)
        library = Library(arch)
        library.add(ENTRY, *entry(problem, sound))
        jobs.append(library.link_job(shared=True))
    return dict(zip(wanted, zip(run_jobs(jobs), failures, strict=True), strict=True))
