"""Generated source: what one region contributes, and the library that regions make together."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from .errors import ByocError
from .expr.dtypes import numpy_type
from .expr.sizes import product
from .spec import Spec, Tensor
from .toolchain import batches, cache, compilers
from .toolchain.parallel import run_jobs

HOST_FILE = "regions.cc"
_LARGEST_CONSTANT = 16 << 20


def dtype_constant(dtype: str) -> str:
    return f"byoc::dtype::{'bool8' if dtype == 'bool' else dtype}"


def _scratch_statements(spec: Spec) -> list[str]:
    def size(tensor: Tensor) -> str:
        return f"size_t({numpy_type(tensor.dtype).itemsize}) * ({product(tensor.shape)})"

    lines = [
        f"auto* t{number} = scratch.allocate({size(tensor)});"
        for number, tensor in enumerate(spec.workspaces(), len(spec.tensors))
    ]
    lines += [
        f"scratch.start_as(t{output}, t{source}, {size(spec.tensors[output])});"
        for output, source in spec.in_place().items()
    ]
    return ["byoc::Scratch scratch(call);", *lines] if lines else []


@dataclass(frozen=True)
class DeviceCode:
    """One CUDA file, and the host object of the same name that uses its fatbin.

    A file whose `entries` name its kernels can be compiled together with others.
    """

    name: str
    source: str
    declaration: str
    entries: Sequence[str] = ()


def device_jobs(kernels: Collection[DeviceCode], arch: str) -> list[compilers.Job]:
    """Those that succeed have run already."""
    batches.fill_cache(((kernel.source, kernel.entries) for kernel in kernels), arch)
    return [compilers.device_job(kernel.source, arch) for kernel in kernels]


@dataclass(frozen=True)
class RegionCode:
    """`body` runs after the checks, with tensors in `t0`, `t1`... and symbols in `s0`, `s1`...

    The workspaces are numbered on from the tensors. An output in place holds its input's values.
    `spare` is null unless the caller gave it.
    """

    body: Sequence[str]
    header: str
    kernels: Sequence[DeviceCode] = ()
    other_headers: Sequence[str] = ()


@dataclass
class Library:
    """The source of some regions. Equal kernels appear once."""

    arch: str
    kernels: dict[str, DeviceCode] = field(default_factory=dict)
    headers: set[str] = field(default_factory=set)
    entries: dict[str, str] = field(default_factory=dict)

    def add(self, symbol: str, spec: Spec, code: RegionCode) -> None:
        if not re.fullmatch(r"\w+", symbol, re.ASCII):
            raise ByocError(f"the region name {symbol!r} is not a C identifier")
        count, spare = spec.argument_count, spec.spare_bytes()
        lines = [f"call.expect_arguments({count}{', true' * bool(spare)});"]
        for number, (argument, axis, divisor) in enumerate(spec.symbol_sources()):
            division = f" / {divisor}" if divisor != 1 else ""
            lines.append(f"const int64_t s{number} = call.dim({argument}, {axis}){division};")
        # Constants come last: the arguments say which device they belong on.
        for number, tensor in sorted(enumerate(spec.tensors), key=lambda t: t[1].argument is None):
            lines.append(f"auto* t{number} = {self._address(tensor)};")
        if spare:
            lines.append(f"auto* spare = call.spare({count}, {spare});")
        if scratch := _scratch_statements(spec):
            self.headers.add("byoc/host/scratch.h")
        body = "".join(f"  {line}\n" for line in [*lines, *scratch, *code.body])
        # A line's end, or a backslash before one, would make code of a user's text, or hide some.
        comment = re.sub(r"[^ -~]|\\", " ", spec.describe())
        self.entries[symbol] = f"// {comment}\nBYOC_REGION({symbol}) {{\n{body}}}\n"
        self.headers.update([code.header, *code.other_headers])
        self.kernels.update((kernel.name, kernel) for kernel in code.kernels)

    def _address(self, tensor: Tensor) -> str:
        if tensor.data is None:
            shape = ", ".join(map(str, tensor.shape))
            return f"call.data({tensor.argument}, {dtype_constant(tensor.dtype)}, {{{shape}}})"
        if len(tensor.data) > _LARGEST_CONSTANT:
            raise ByocError(
                f"a region holds a constant of {len(tensor.data) >> 20} MiB, and the limit is "
                f"{_LARGEST_CONSTANT >> 20} MiB; partition with bind_constants=False"
            )
        name = f"constant_{cache.digest(tensor.data)[:12]}"
        escaped = "\\x" + tensor.data.hex(" ").replace(" ", "\\x") if tensor.data else ""
        self.kernels[name] = DeviceCode(
            name,
            f'extern "C" {{ __device__ __align__(16) char data[] = "{escaped}"; }}\n',
            f'byoc::Constant {name}({name}_image, "{self.arch}");',
        )
        return f"{name}.data(call)"

    def host_source(self) -> str:
        includes = "".join(f'#include "{header}"\n' for header in sorted(self.headers))
        declarations = [
            f'BYOC_EMBED({name}_image, "{name}.fatbin");\nstatic {kernel.declaration}\n'
            for name, kernel in sorted(self.kernels.items())
        ]
        title = f"// Generated by tvm-byoc for {self.arch}.\n"
        return "\n".join([title + includes, *declarations, *self.entries.values()])

    def files(self) -> dict[str, str]:
        """Every source file by name, with the package's headers that they include."""
        files = {f"{name}.cu": kernel.source for name, kernel in self.kernels.items()}
        files[HOST_FILE] = self.host_source()
        return files | compilers.local_headers("\n".join(files.values()))

    def link_job(self, shared: bool = False) -> compilers.Job:
        """Compile the kernels; the job puts them in one object file, or in a shared library."""
        jobs = device_jobs(self.kernels.values(), self.arch)
        names = [f"{name}.fatbin" for name in self.kernels]
        images = dict(sorted(zip(names, run_jobs(jobs), strict=True)))
        return compilers.host_job(self.host_source(), embedded=images, shared=shared)
