"""Runs PyTorch's own operator samples through torch.compile: python -m scripts.check_operators

Each operator of PyTorch's `OpInfo` table is called on a seeded choice of its samples, in several
dtypes, all in one compiled function. Its results must be eager PyTorch's. It prints what is wrong
or fails, and how much we compute ourselves. With --files, each sample is a `.pt2` file instead,
which may be refused by name.
"""

import argparse
import logging
import random
import sys
import tempfile
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree
from tqdm import tqdm

import byoc
from byoc.frontends.failures import first_line
from byoc.runner import Runner

OPERATORS = {info.full_name: info for info in op_db}
DTYPES = ("float32", "int64", "bool", "float16", "bfloat16", "float64", "uint8")
_MOST_SAMPLES_SEEN, _MOST_SECONDS = 200, 240
_PROCESSES = get_context("spawn")
_TOLERANCES = {torch.float64: 1e-7, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}
_UNBUILT = "its segment was not built"


@dataclass
class Outcome:
    """`problems` are ours. `pytorchs` are those that its own `aot_eager` back end has too."""

    name: str
    samples: int = 0
    our_calls: int = 0
    fallbacks: Counter[str] = field(default_factory=Counter)
    problems: list[str] = field(default_factory=list)
    pytorchs: list[str] = field(default_factory=list)


class Sample:
    def __init__(self, info: Any, given: Any, label: str) -> None:
        self.label, self._info = label, info
        leaves, self._structure = pytree.tree_flatten(((given.input, *given.args), given.kwargs))
        self._fixed = [None if torch.is_tensor(leaf) else leaf for leaf in leaves]
        self._is_tensor = list(map(torch.is_tensor, leaves))
        self._tensors = list(filter(torch.is_tensor, leaves))

    def tensors(self, wide: bool = False) -> list[Any]:
        """Copies, since some operators change theirs."""

        def copied(tensor: Any) -> Any:
            if wide and tensor.is_floating_point():
                return tensor.double()
            if tensor.layout != torch.strided:
                return tensor.clone()
            same = tensor.new_empty(0).set_(tensor.untyped_storage().clone())
            return same.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

        return list(map(copied, self._tensors))

    def call(self, tensors: Sequence[Any]) -> Any:
        given = iter(tensors)
        pairs = zip(self._fixed, self._is_tensor)  # noqa: B905
        leaves = [next(given) if is_tensor else leaf for leaf, is_tensor in pairs]
        args, kwargs = pytree.tree_unflatten(leaves, self._structure)
        return self._info.op(*args, **kwargs)


def samples_of(name: str, device: str, dtypes: Sequence[str], count: int) -> Iterator[Sample]:
    info = OPERATORS[name]
    for dtype in dtypes:
        if getattr(torch, dtype) in info.supported_dtypes(device):
            torch.manual_seed(0)
            made = info.sample_inputs(device, getattr(torch, dtype))
            found = list(zip(range(_MOST_SAMPLES_SEEN), made, strict=False))
            for number, given in random.Random(name + dtype).sample(found, min(count, len(found))):
                yield Sample(info, given, f"{name} {dtype} sample {number}")


def _is_close(got: Any, wanted: Any, exact: Any) -> bool:
    """Within a few roundings of eager's result, or about as close as that to the float64 one."""
    if not (wanted.is_floating_point() or wanted.is_complex()):
        return torch.equal(got, wanted)
    tolerance, wide = (
        _TOLERANCES.get(wanted.dtype, 1e-4),
        torch.complex128 if got.is_complex() else torch.float64,
    )
    got, wanted = got.to(wide), wanted.to(wide)
    close = torch.isclose(got, wanted, tolerance, tolerance, equal_nan=True)
    if not close.all() and torch.is_tensor(exact) and exact.shape == got.shape:
        eagers = (wanted - exact).abs().nan_to_num(0, 0).max()
        close |= (got - exact).abs() <= 2 * eagers + tolerance * exact.abs().nan_to_num(0, 0)
    return bool(close.all())


def _names_its_values(x: Any, values: Any, indices: Any) -> bool:
    """Of equal values, a top-k may take any."""
    return any(
        (indices < x.shape[axis]).all()
        and torch.equal(x.gather(axis, indices), values)
        and indices.sort(axis).values.diff(dim=axis).all()
        for axis in range(x.ndim)
    )


def difference(sample: Sample, got: Any, wanted: Any) -> str | None:
    got, wanted = pytree.tree_leaves(got), pytree.tree_leaves(wanted)
    try:
        exact = pytree.tree_leaves(sample.call(sample.tensors(wide=True)))
    except Exception:
        exact = []
    if len(got) != len(wanted):
        return f"it has {len(got)} results, not {len(wanted)}"
    for number, (a, b) in enumerate(zip(got, wanted, strict=True)):
        if not torch.is_tensor(b):
            if repr(a) != repr(b):
                return f"it gives {a}, not {b}"
        elif (a.shape, a.dtype, a.device, a.layout) != (b.shape, b.dtype, b.device, b.layout):
            return f"it gives {a.dtype} {tuple(a.shape)}, not {b.dtype} {tuple(b.shape)}"
        elif "empty" in sample.label:
            continue  # its values are any
        elif sample.label.startswith("topk") and number == 1 and a.ndim:
            if not _names_its_values(sample.tensors()[0], *got):
                return "its indices do not name its values, each once"
        elif not _is_close(a.to_dense(), b.to_dense(), exact[number] if exact else None):
            return f"the values of result {number} differ"
    return None


def _together(samples: Sequence[Sample]) -> Callable[..., Any]:
    return lambda inputs: [sample.call(tensors) for sample, tensors in zip(samples, inputs)]  # noqa: B905


def _problems(samples: Sequence[Sample], backend: str, outcome: Outcome) -> dict[Sample, str]:
    torch._dynamo.reset()
    compiled, results = torch.compile(_together(samples), backend=backend), []
    inputs = [sample.tensors() for sample in samples]
    try:
        torch.manual_seed(0)
        report = byoc.explain(lambda: results.extend(compiled(inputs)), inputs=())
    except Exception as error:
        if not results:
            if len(samples) == 1:
                return {
                    samples[0]: f"it fails: {first_line(getattr(error, 'inner_exception', error))}"
                }
            return {
                s: why for one in samples for s, why in _problems([one], backend, outcome).items()
            }
    else:
        unbuilt = [row.reason for row in report.in_pytorch if row.reason.startswith(_UNBUILT)]
        if unbuilt and len(samples) > 1:
            return {
                s: why for one in samples for s, why in _problems([one], backend, outcome).items()
            }
        outcome.our_calls += report.imported_calls
        outcome.fallbacks.update(f"{row.operator}: {row.reason}" for row in report.in_pytorch)
        if unbuilt:
            return {samples[0]: unbuilt[0]}
    torch.manual_seed(0)
    wanted = _together(samples)([sample.tensors() for sample in samples])
    found = {s: difference(s, *pair) for s, *pair in zip(samples, results, wanted, strict=True)}
    return {sample: why for sample, why in found.items() if why}


class _Alone(torch.nn.Module):
    def __init__(self, sample: Sample) -> None:
        super().__init__()
        self._sample = sample

    def forward(self, *tensors: Any) -> Any:
        return pytree.tree_leaves(self._sample.call(tensors))


def _as_array(tensor: Any) -> Any:
    data = tensor.cpu().reshape(-1).clone().view(torch.uint8).numpy()
    return data.view(str(tensor.dtype).removeprefix("torch.")).reshape(tensor.shape)


def _as_tensor(array: Any) -> Any:
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view("int16")).view(torch.bfloat16)
    return torch.from_numpy(array)


def _problem_of_a_file(sample: Sample, device: str, outcome: Outcome) -> str | None:
    def tensors() -> tuple[Any, ...]:
        return tuple(x.clone(memory_format=torch.contiguous_format) for x in sample.tensors())

    model, is_open = _Alone(sample), not torch._dynamo.config.assume_static_by_default
    with tempfile.TemporaryDirectory(prefix="byoc-") as folder:
        try:
            axes = tuple([torch.export.Dim.AUTO] * x.ndim for x in tensors())
            program = torch.export.export(
                model, tensors(), dynamic_shapes=(axes,) if is_open else None
            )
            torch.export.save(program, file := Path(folder, "sample.pt2"))
        except Exception:
            return None  # there is no such file
        try:
            mod = byoc.load(file)
        except byoc.ByocError as refusal:
            outcome.fallbacks[str(refusal).removeprefix(f"{file}: ")] += 1
            return None
    wanted = model(*tensors())
    if not all(map(torch.is_tensor, wanted)):
        return None
    run = Runner(byoc.compile(mod, "cpu" if device == "cpu" else None))
    outcome.our_calls += 1
    got = [_as_tensor(array).to(device) for array in run(*map(_as_array, tensors()))]
    return difference(sample, got, wanted)


def _check_files(samples: Sequence[Sample], device: str, outcome: Outcome) -> None:
    for sample in samples:
        try:
            why = _problem_of_a_file(sample, device, outcome)
        except Exception as error:
            why = f"it fails: {first_line(error)}"
        outcome.problems += [f"{sample.label}: {why}"] * bool(why)


def _runs_eagerly(sample: Sample) -> bool:
    try:
        sample.call(sample.tensors())
    except Exception:
        return False
    return True


def check(name: str, device: str, dtypes: Sequence[str], count: int, files: bool) -> Outcome:
    outcome = Outcome(name)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        samples = list(filter(_runs_eagerly, samples_of(name, device, dtypes, count)))
        outcome.samples = len(samples)
        if files:
            _check_files(samples, device, outcome)
            return outcome
        for sample, why in _problems(samples, "byoc", outcome).items() if samples else ():
            is_pytorchs = bool(_problems([sample], "aot_eager", Outcome(name)))
            (outcome.pytorchs if is_pytorchs else outcome.problems).append(f"{sample.label}: {why}")
    return outcome


def _serve(pipe: Any, dynamic: bool, *settings: Any) -> None:
    torch._dynamo.config.assume_static_by_default = not dynamic
    torch.set_num_threads(1)
    logging.disable(logging.ERROR)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False), suppress(EOFError):
        while True:
            pipe.send(check(pipe.recv(), *settings))


class Worker(threading.local):
    """For each thread a process, which a crash or a hang may end."""

    def __init__(self, *settings: Any) -> None:
        self._settings, self._process = settings, None

    def check(self, name: str) -> Outcome:
        if self._process is None:
            self._pipe, theirs = _PROCESSES.Pipe()
            arguments = theirs, *self._settings
            self._process = _PROCESSES.Process(target=_serve, args=arguments, daemon=True)
            self._process.start()
            theirs.close()
        self._pipe.send(name)
        try:
            if self._pipe.poll(_MOST_SECONDS):
                return self._pipe.recv()
            problem = f"it takes over {_MOST_SECONDS} seconds"
        except EOFError:
            problem = "it crashes"
        self._process.kill()
        self._process = None
        return Outcome(name, 1, problems=[f"{name}: {problem}"])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="OPERATOR", help="the default is all")
    parser.add_argument("--device", default="cpu", choices=("cpu", "cuda"))
    parser.add_argument("--dtypes", nargs="+", default=DTYPES)
    parser.add_argument("--samples", type=int, default=2, help="of an operator in each dtype")
    parser.add_argument("--dynamic", action="store_true", help="leave every size open")
    parser.add_argument("--files", action="store_true", help="build each sample from a .pt2 file")
    parser.add_argument("--part", default="1/1", help="K/N: every Nth operator, from the Kth on")
    parser.add_argument(
        "--fallbacks", action="store_true", help="list what runs in PyTorch, or is refused"
    )
    parser.add_argument("--jobs", type=int, default=1)
    args = parser.parse_args()
    if unknown := set(args.names) - OPERATORS.keys():
        parser.error(f"there is no operator {', '.join(sorted(unknown))}")
    first, step = map(int, args.part.split("/"))
    names = (args.names or list(OPERATORS))[first - 1 :: step]
    outcomes = []
    with ThreadPoolExecutor(args.jobs) as pool:
        worker = Worker(args.dynamic, args.device, args.dtypes, args.samples, args.files)
        found = pool.map(worker.check, names)
        for outcome in tqdm(found, total=len(names), disable=None):
            outcomes += [outcome] * bool(outcome.samples)
            lines = [
                *outcome.problems,
                *(f"as with aot_eager, {line}" for line in outcome.pytorchs),
            ]
            lines += [f"{outcome.name} leaves {why}" for why in outcome.fallbacks if args.fallbacks]
            for line in lines:
                tqdm.write(line)
    ours, theirs = sum(o.our_calls for o in outcomes), sum(o.fallbacks.total() for o in outcomes)
    problems = sum(len(outcome.problems) for outcome in outcomes)
    counted = "files" if args.files else "traced calls"
    print(
        f"{sum(o.samples for o in outcomes)} samples of {len(outcomes)} operators: {problems} "
        f"wrong or failed, and {sum(len(o.pytorchs) for o in outcomes)} that PyTorch's own "
        f"aot_eager gets wrong too\nwe compute {ours} of {ours + theirs} {counted} "
        f"({ours / max(ours + theirs, 1):.0%}), and all that is traced of "
        f"{sum(bool(o.our_calls and not o.fallbacks) for o in outcomes)} operators"
    )
    return bool(problems or not outcomes)


if __name__ == "__main__":
    sys.exit(main())
