"""The Makefile of a folder, and the script that runs the compilers for it.

Make can hold no path with a space or a `$`, so it gets only our own names, relative to the folder.
"""

import shlex
from collections.abc import Mapping, Sequence

from ..errors import ToolchainError
from ..source import MARK
from ..toolchain import compilers

SCRIPT, CUTLASS_FOLDER = "compile.sh", "byoc/cutlass"


def _listed(name: str, paths: Sequence[str]) -> str:
    return " \\\n    ".join([f"{name} =", *paths]) + "\n"


def makefile(
    library: str, host: str, kernels: Mapping[str, Sequence[str]], others: Sequence[str]
) -> str:
    """`kernels` has each architecture's, without their suffix; `others` are the included files."""
    rules = [
        _listed(arch.upper(), [f"{path}.fatbin" for path in paths])
        + f"$({arch.upper()}): %.fatbin: %.cu $(INCLUDED)\n"
        + f"\tsh {SCRIPT} kernel $< $@ {shlex.join(compilers.device_flags(arch))} $(NVCCFLAGS)\n"
        for arch, paths in kernels.items()
        if paths
    ]
    fatbins = " ".join(f"$({arch.upper()})" for arch in kernels)
    flags = shlex.join([*compilers.HOST_FLAGS, "-shared", "-pthread"])
    return "\n".join(
        [
            f"# {MARK}. `make -j` builds {library}; {SCRIPT} finds the compilers.",
            ".DELETE_ON_ERROR:\n.PHONY: all clean\n",
            f"all: {library}\n",
            _listed("INCLUDED", ["Makefile", SCRIPT, *others]),
            *rules,
            f"{library}: {host} $(INCLUDED) {fatbins}",
            f"\tsh {SCRIPT} library $< $@ {flags} $(CXXFLAGS) $(LDFLAGS) -ldl\n",
            f"clean:\n\trm -f {library} {fatbins}\n",
        ]
    )


def script() -> str:
    try:
        here = str(compilers.find_nvcc().path.absolute())
    except ToolchainError:
        here = ""
    major, minor = compilers.OLDEST_NVCC
    oldest = major * 100 + minor
    return f"""\
# {MARK}. Usage: sh {SCRIPT} kernel|library SOURCE OUTPUT FLAGS...
set -eu
kind=$1 source=$2 output=$3
shift 3

fail() {{
  printf '%s\\n' "$1" >&2
  exit 1
}}

# Sets `found` to the first of these programs that exists, as an absolute path.
find_program() {{
  for place do
    if found=$(command -v -- "$place") && [ -f "$found" ] && [ -x "$found" ]; then
      case $found in /*) ;; *) found=$PWD/$found ;; esac
      return
    fi
  done
  return 1
}}

if [ -n "${{BYOC_NVCC:-}}" ]; then
  find_program "$BYOC_NVCC" || fail "BYOC_NVCC names $BYOC_NVCC, which is no program."
else
  # The first is the one that tvm-byoc found when it wrote this folder.
  find_program {shlex.quote(here)} \\
    "${{CUDA_HOME:+$CUDA_HOME/bin/nvcc}}" nvcc /usr/local/cuda/bin/nvcc ||
    fail "nvcc was not found. Install the CUDA toolkit, or set BYOC_NVCC to its path."
fi
nvcc=$found
version=$("$nvcc" --version | awk -F '[V.]' '/release.* V/ {{ print $(NF-2) * 100 + $(NF-1) }}')
[ "${{version:-0}}" -ge {oldest} ] || fail "$nvcc is not nvcc {major}.{minor} or later."
find_program "${{CXX:-g++}}" || fail "${{CXX:-g++}} was not found. Install g++, or set CXX."
cxx=$found

if [ "$kind" = library ]; then
  # Only nvcc knows its headers' folder: the program on the PATH may be a wrapper.
  cuda=$("$nvcc" --dryrun -E -x cu /dev/null 2>&1 | sed -n 's/^#. INCLUDES="-I\\([^"]*\\)".*/\\1/p')
  exec "$cxx" -I. "-I${{cuda:-/usr/include}}" "$source" -o "$output" "$@"
fi

# nvcc hands its source's whole path to a shell, so it works in a folder with a plain name.
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
trap 'exit 1' HUP INT TERM
cp "$source" "$scratch"
ln -s "$PWD/byoc" "$scratch/byoc"
(cd "$scratch" && "$nvcc" "$@" -ccbin "$cxx" -I. -I{CUTLASS_FOLDER} "${{source##*/}}" -o output)
mv "$scratch/output" "$output"
"""
