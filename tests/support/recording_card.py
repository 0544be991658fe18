"""Runs a program on recording_card.cc in the place of CUDA."""

import functools
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from byoc.codegen.toolchain import cache, compilers

SOURCE = Path(__file__).with_suffix(".cc")
ROOT = Path(__file__).parents[2]
# TVM's runtime without its compiler. tvm_ffi would import PyTorch, which takes seconds.
RUNTIME_ALONE = """
import ctypes, os, sys
sys.modules["torch"], os.environ["TVM_USE_RUNTIME_LIB"] = None, "1"
import tvm
ctypes.CDLL(tvm.__path__[0] + "/lib/libtvm_runtime_cuda.so")
"""


def _compile(output):
    # TVM asks for the runtime's functions under this version.
    (versions := output.with_name("versions")).write_text("libcudart.so.13 { cuda*; };")
    flags = ["-std=c++17", "-shared", "-fPIC", "-Wl,-Bsymbolic", f"-Wl,--version-script={versions}"]
    include = f"-I{compilers.find_nvcc().include_dir}"
    subprocess.run([compilers.find_cxx(), *flags, include, SOURCE, "-o", output], check=True)


@functools.cache
def _folder():
    built = cache.fetch(cache.digest(SOURCE.read_text()), ".so", _compile)
    folder = tempfile.TemporaryDirectory(prefix="byoc-card-")
    for name in ("libcuda.so.1", "libcudart.so.13"):
        Path(folder.name, name).symlink_to(built)
    return folder


def recorded(command, cards=(90,), **environment):
    """Each line that the card and the program print, which are JSON."""
    searched = filter(None, [_folder().name, os.environ.get("LD_LIBRARY_PATH")])
    environment |= {"LD_LIBRARY_PATH": os.pathsep.join(searched), "PYTHONUNBUFFERED": "1"}
    environment |= {"CARDS": " ".join(map(str, cards)), "PYTHONPATH": str(ROOT)}
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, timeout=300)
    assert done.returncode == 0, done.stderr.decode()[-3000:]
    return list(map(json.loads, done.stdout.splitlines()))


def recorded_python(program, *arguments, **settings):
    """The program starts with `tvm` imported."""
    return recorded([sys.executable, "-c", RUNTIME_ALONE + program, *arguments], **settings)


def calls(events, kind):
    return [event for event in events if event.get("call") == kind]
