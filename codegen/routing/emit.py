"""Writes the source of a top-k and of a counting sort."""

from ..cpp import braces, constants, epilogue_members, plain_kernel, struct
from ..expr.dtypes import DTYPES
from ..family import Settings
from ..source import RegionCode
from ..spec import Spec
from ..toolchain.cache import digest
from .spec import CountingSortSpec, SortResult, TopKSpec

_HOST_HEADER = "byoc/routing/launch.h"


def _type_of(spec: Spec, tensor: int | None) -> str:
    return "void" if tensor is None else DTYPES[spec.tensors[tensor].dtype].cuda


def top_k(spec: TopKSpec, settings: Settings) -> RegionCode:
    computed = DTYPES[spec.tensors[spec.scores].dtype].computes_as
    config = [
        f"using Score = {_type_of(spec, spec.scores)};",
        f"using Value = {computed};",
        f"using Index = {_type_of(spec, spec.indices)};",
        constants("int", kWidth=spec.width, kTaken=spec.k),
        constants(
            "bool", kDescending=spec.descending, kSoftmax=spec.softmax, kNormalised=spec.normalised
        ),
        *(
            epilogue_members(spec.epilogue, computed, [])
            if spec.epilogue
            else ["using Out = void;"]
        ),
    ]
    body = f'#include "byoc/routing/top_k.cuh"\n\n{struct("Config", config)}'
    name = f"top_k_{digest(body)[:12]}"
    tensors = (
        "nullptr" if t is None else f"t{t}" for t in (spec.scores, spec.values, spec.indices)
    )
    return RegionCode(
        [f"byoc::launch_top_k(call, {name}, {braces([*tensors, spec.rows])});"],
        _HOST_HEADER,
        [plain_kernel(name, f"{body}\nBYOC_TOP_K({name}, Config)\n", settings.arch)],
    )


def _store(spec: CountingSortSpec, result: SortResult) -> str:
    out, detail = f"t{result.tensor}", result.detail
    by_key = f"if (bin < {spec.bins_of(result)}) {out}[bin]"
    return {
        "keys": f"{out}[to] = key;",
        "order": f"{out}[to] = from / {detail};",
        "carried": f"{out}[to] = t{detail}[from];",
        "inverse": f"{out}[from] = to;",
        "counts": f"{by_key} = count;",
        "ends": f"{by_key} = end;",
    }[result.kind]


def counting_sort(spec: CountingSortSpec, settings: Settings) -> RegionCode:
    written = [result.tensor for result in spec.results]
    tensors = [*dict.fromkeys(r.detail for r in spec.results if r.kind == "carried"), *written]

    def method(head: str, by_key: bool) -> list[str]:
        own = (result for result in spec.results if bool(spec.bins_of(result)) == by_key)
        return [f"BYOC_DEVICE void {head} const {{", *(f"  {_store(spec, r)}" for r in own), "}"]

    rounds = any(result.kind == "ends" and result.detail for result in spec.results)
    results = [
        f"using Key = {_type_of(spec, spec.keys)};",
        constants("int", kLow=spec.low, kHigh=spec.high, kBins=spec.bins),
        constants("bool", kDescending=spec.descending, kRoundsCounts=rounds),
        *(f"{'const ' * (t not in written)}{_type_of(spec, t)}* t{t};" for t in tensors),
        *method("place(int from, int to, int key)", by_key=False),
        *method("count(int bin, int count, int end)", by_key=True),
    ]
    body = f'#include "byoc/routing/counting_sort.cuh"\n\n{struct("Results", results)}'
    name = f"counting_sort_{digest(body)[:12]}"
    arguments = f"call, {name}, t{spec.keys}, {spec.count}, {spec.bins}, results"
    return RegionCode(
        [
            f"const void* results[] = {braces(f't{tensor}' for tensor in tensors)};",
            f"byoc::launch_counting_sort({arguments});",
        ],
        _HOST_HEADER,
        [plain_kernel(name, f"{body}\nBYOC_COUNTING_SORT({name}, Results)\n", settings.arch)],
    )
