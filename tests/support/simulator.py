"""Runs the CUDA source of plain kernels on the CPU: those whose PTX has a stand-in here.

Within `simulating(SomeSpec)`, a `cpu` build runs each such region's entry point and kernels, as
g++ compiles them, in place of NumPy. A misaligned or stray access ends the process.
"""

import builtins
import ctypes
import functools
import re
import subprocess
import tempfile
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from unittest import mock

from byoc.codegen import families
from byoc.codegen.family import Settings
from byoc.codegen.toolchain import cache, compilers

HEADER = Path(__file__).with_suffix(".h").read_text()
FLAGS = (
    "-std=c++17", "-O0", "-fPIC", "-fvisibility=hidden", "-fno-gnu-unique", "-fwrapv", "-w",
    "-fno-strict-aliasing", "-ffp-contract=off", "-fsanitize=alignment,bounds",
    "-fsanitize-undefined-trap-on-error",
)  # fmt: skip
SIMULATED_HEADERS = ("driver", "entry", "function", "plain_launch")
STAND_INS = {
    r'asm\("max\.NaN.*': "a = a != a || a > b ? a : b;",
    r'asm\("min\.NaN.*': "a = a != a || a < b ? a : b;",
    r'asm\("ex2\.approx.*': "x = exp2f(x);",
    r'asm\("rcp\.approx.*': "y = 1 / y;",
    r'asm volatile\("prefetch.*': "",
    r'asm\("lop3.*0x6a.*': "pair = pair & Keep ^ Flip;",
    r'asm volatile\("mma.sync.aligned.m16n8k16(.*\\\n)+.*': (
        "simulator::half_mma<Element>(sum, top, bottom, b)"
    ),
    r'extern "C" __device__ void __assertfail[^;]*;': "",
    r'extern "C"': "",
    r"extern __shared__ (?:__align__\(\d+\) )?([\w: ]+) (\w+)\[\];": (
        r"auto* \2 = reinterpret_cast<\1*>(simulator::dynamic_shared);"
    ),
    r"#include <cuda.*": "",
    # A scheduler's two sides have one name, and here they meet in one file.
    r"(struct (Grouped|Picked)(?= : \2Params)|BYOC_PACKED_GROUPS\(\w+, byoc::\w+)": r"\1OnDevice",
    r"call\.data\((\d+),.*\);": r"call.data(\1);",
}


class Argument(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("bytes", ctypes.c_int64),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
    )


def _one_file(library):
    """Each kernel has a namespace, since their sources use the same names."""
    seen = {f"byoc/host/{name}.h" for name in SIMULATED_HEADERS}

    def with_headers(text):
        def header(found):
            if found[1] in seen:
                return ""
            seen.add(found[1])
            return with_headers((compilers.INCLUDE_DIR / found[1]).read_text())

        return re.sub(r'^#include "(.*)"', header, text, flags=re.MULTILINE)

    parts = [f'#include "{header}"' for header in sorted(library.headers)]
    for name, kernel in library.kernels.items():
        parts += re.findall(r"#include.*", kernel.source)
        parts.append(f"namespace in_{name} {{\n{re.sub('#include.*', '', kernel.source)}\n}}")
        parts.append(
            re.sub(r'"(\w+)", \w+_image', rf"in_{name}::\1", f"static {kernel.declaration}")
        )
    text = with_headers("\n".join([*parts, *library.entries.values()]))
    for pattern, stand_in in STAND_INS.items():
        text = re.sub(pattern, stand_in, text)
    return text


def _compiler(*arguments):
    done = subprocess.run(
        [compilers.find_cxx(), *FLAGS, *arguments], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[:4000]


@functools.cache
def _precompiled_header():
    folder = tempfile.TemporaryDirectory(prefix="byoc-simulator-")
    (header := Path(folder.name, "simulator.h")).write_text(HEADER)
    _compiler(header, "-o", f"{header}.gch")
    return header, folder


@functools.cache
def _entry_point(spec, arch):
    source = _one_file(families.generate({"region": spec}, Settings(arch)))

    def produce(output):
        header, _ = _precompiled_header()
        (file := header.with_name("region.cc")).write_text(source)
        _compiler("-shared", "-include", header, file, "-o", output)

    path = cache.fetch(cache.digest(source, HEADER, *FLAGS), ".so", produce)
    function = ctypes.CDLL(str(path)).region
    function.restype = ctypes.c_char_p
    return function


def run(spec, arrays, _symbols=(), arch="sm_90a"):
    """`arrays` are those of the spec's tensors. It raises what the entry point or a check does."""
    arguments = (Argument * spec.argument_count)()
    for tensor, array in zip(spec.tensors, arrays, strict=False):
        shape = (ctypes.c_int64 * array.ndim)(*array.shape)
        arguments[tensor.argument] = Argument(array.ctypes.data, array.nbytes, shape)
    if failure := _entry_point(spec, arch)(arguments):
        kind, _, message = failure.decode().partition(": ")
        raise getattr(builtins, kind)(message)


@contextmanager
def simulating(*kinds):
    simulated = {kind: replace(families.FAMILIES[kind], evaluate=run) for kind in kinds}
    with mock.patch.dict(families.FAMILIES, simulated):
        yield
