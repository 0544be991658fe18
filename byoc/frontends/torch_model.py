"""`byoc.from_torch`: a built model that runs on PyTorch's tensors, memory and stream."""

import functools
import math
import threading
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
import tvm
import tvm_ffi
from torch.utils import _pytree as pytree
from tvm.runtime.vm import VirtualMachine

from .. import build
from ..codegen import gpu
from ..codegen.errors import ByocError
from ..signature import PREPARED_SUFFIX, TRANSFORM_SUFFIX
from .failures import first_line
from .torch_graphs import Graphs
from .torch_import import Imported, import_program
from .torch_inputs import InputCheck
from .torch_layouts import as_stored

_ALLOCATOR = "byoc.torch.allocate"
_ALIGNMENT = 64  # what TVM's kernels assume
_call = threading.local()


def _shared(tensor: Any) -> Any:
    """The tensor for TVM. Only one that is strided or misaligned is copied."""
    tensor = tensor.detach().resolve_conj().resolve_neg()
    if not tensor.numel():
        # PyTorch calls any strides of an empty tensor contiguous, and TVM only these.
        strides = [math.prod(tensor.shape[axis + 1 :]) for axis in range(tensor.ndim)]
        tensor = tensor.new_empty_strided(tensor.shape, strides)
    elif not tensor.is_contiguous() or tensor.data_ptr() % _ALIGNMENT:
        tensor = tensor.clone(memory_format=torch.contiguous_format)
    return tvm_ffi.from_dlpack(torch.utils.dlpack.to_dlpack(tensor))


@tvm_ffi.register_global_func(_ALLOCATOR, override=True)
def _allocate(shape: Sequence[int]) -> Any:
    """PyTorch's allocator knows streams and graph capture, and TVM's pool does not."""
    memory = torch.empty(max(shape[0], 1), dtype=torch.uint8, device=_call.device)
    _call.allocated.add(memory.data_ptr())
    return tvm_ffi.from_dlpack(torch.utils.dlpack.to_dlpack(memory))


def _state(tensor: Any) -> tuple[int, int]:
    return tensor.data_ptr(), 0 if tensor.is_inference() else tensor._version


def _device_of(tensors: list[Any]) -> Any:
    # PyTorch lets a number on the CPU meet tensors on any device.
    devices = {tensor.device for tensor in tensors if tensor.ndim or tensor.device.type != "cpu"}
    if len(devices) > 1:
        raise ByocError(f"the inputs and weights are on {' and '.join(sorted(map(str, devices)))}")
    device = devices.pop() if devices else torch.device("cpu")
    if device.type not in ("cpu", "cuda"):
        raise ByocError(f"the tensors are on {device}; they must be on a CUDA GPU or the CPU")
    return device


class _WithoutGradient(torch.autograd.Function):
    """Marks results that should have a gradient, which would otherwise be left out silently."""

    @staticmethod
    def forward(_context: Any, run: Any, _source: Any) -> tuple[Any, ...]:
        return tuple(run())

    @staticmethod
    def backward(*_: Any) -> Any:
        raise ByocError("a model built by byoc computes no gradients")


class CompiledModel:
    """Call it as the module was called for the export. It computes no gradients."""

    def __init__(self, exported: Any, cuda_graph: bool = False, **options: Any) -> None:
        self.imported: Imported = import_program(exported)
        self._in_spec, self._out_spec = exported.call_spec
        weights, examples = self.imported.weights, list(self.imported.inputs.values())
        self.device = _device_of([*filter(torch.is_tensor, examples), *weights])
        self._check = InputCheck(self.imported)
        self._weight_types = [(weight.shape, weight.dtype, weight.device) for weight in weights]
        if self.device.type == "cuda":
            major, minor = torch.cuda.get_device_capability(self.device)
            target = gpu.canonical_arch(f"{major}{minor}")
            self._place = gpu.tvm_device(self.device.index)
        elif cuda_graph:
            raise ByocError("cuda_graph needs the module and its inputs on a GPU")
        else:
            target, self._place = "cpu", tvm.cpu()
        executable = build.compile(self.imported.mod, target, allocator=_ALLOCATOR, **options)
        with self._on_device():
            self._vm = VirtualMachine(executable, self._place)
        self._main = self._vm["main" + PREPARED_SUFFIX * bool(weights)]
        self._prepared: list[Any] = []
        self._prepared_from: list[tuple[int, int]] | None = None if weights else []
        self._graphs = Graphs(self._launch, self.device) if cuda_graph else None
        # A virtual machine runs one call at a time.
        self._lock = threading.Lock()
        self._prepare_changed_weights()

    def _on_device(self) -> Any:
        return torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext()

    def _run(self, function: Any, tensors: Sequence[Any], *shared: Any) -> list[Any]:
        _call.device, _call.allocated = self.device, set()
        stream: Any = nullcontext()
        if self.device.type == "cuda":
            stream = tvm_ffi.use_raw_stream(self._place, torch.cuda.current_stream().cuda_stream)
        with stream:
            return list(function(*(_shared(t.to(self.device)) for t in tensors), *shared))

    def refresh_weights(self) -> None:
        """Have the next call redo the work on the weights, after a change made through `.data`."""
        self._prepared_from = None if self.imported.weights else []

    def _prepare_changed_weights(self) -> None:
        weights = self.imported.weights
        if (states := list(map(_state, weights))) == self._prepared_from:
            return
        if [(w.shape, w.dtype, w.device) for w in weights] != self._weight_types:
            raise ByocError("a weight has changed its shape, dtype or device; compile again")
        on_gpu = self.device.type == "cuda"
        with self._on_device():
            if on_gpu and torch.cuda.is_current_stream_capturing():
                raise ByocError("the weights have changed; call the model once before the capture")
            # Any stream may still be reading the old tensors, or come to read the new ones.
            wait = torch.cuda.synchronize if on_gpu else lambda: None
            wait()
            stored = list(map(as_stored, weights, self.imported.orders[-len(weights) :]))
            self._prepared = self._run(self._vm["main" + TRANSFORM_SUFFIX], stored)
            wait()
        self._prepared_from = states
        if self._graphs:
            self._graphs.clear()

    def _launch(self, tensors: Sequence[Any]) -> list[Any]:
        results = []
        for result in self._run(self._main, tensors, *self._prepared):
            tensor = torch.from_dlpack(result.__dlpack__())
            # An input, a weight, a constant or another result must not be handed out as new.
            is_new = tensor.data_ptr() in _call.allocated
            _call.allocated.discard(tensor.data_ptr())
            results.append(tensor if is_new else tensor.clone())
        return results

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        keywords = self._in_spec.child(1).context
        if sorted(kwargs) == sorted(keywords):
            kwargs = {name: kwargs[name] for name in keywords}
        leaves, structure = pytree.tree_flatten((args, kwargs))
        if structure != self._in_spec:
            raise ByocError(
                f"the model was compiled for {self._in_spec.child(0).num_children} positional "
                f"arguments and the keywords {keywords}, nested as in the example"
            )
        tensors = self._check(leaves)
        with self._lock, self._on_device():
            self._prepare_changed_weights()
            stored = list(map(as_stored, tensors, self.imported.orders))
            run = functools.partial(self._graphs or self._launch, stored)
            sources = [*tensors, *self.imported.weights] if torch.is_grad_enabled() else []
            source = next((tensor for tensor in sources if tensor.requires_grad), None)
            results = iter(run() if source is None else _WithoutGradient.apply(run, source))
        outputs = self.imported.outputs
        values = [
            next(results) if torch.is_tensor(o) else self._check.value(o, tensors) for o in outputs
        ]
        return pytree.tree_unflatten(values, self._out_spec)


def export(module: Any, args: Any, kwargs: Any = None, dynamic_shapes: Any = None) -> Any:
    try:
        with torch.no_grad():
            return torch.export.export(
                module, args, kwargs, dynamic_shapes=dynamic_shapes, strict=False
            )
    except Exception as error:
        raise ByocError(f"torch.export cannot trace the module: {first_line(error)}") from error


def compile_module(
    module: Any,
    example_inputs: Any,
    example_kwargs: Any,
    dynamic_shapes: Any,
    **options: Any,
) -> CompiledModel:
    if isinstance(module, torch.export.ExportedProgram):
        return CompiledModel(module, **options)
    if not isinstance(module, torch.nn.Module):
        raise ByocError(f"expected a torch.nn.Module, not a {type(module).__name__}")
    if torch.is_tensor(example_inputs):
        example_inputs = (example_inputs,)
    elif isinstance(example_inputs, Mapping) and example_kwargs is None:
        example_inputs, example_kwargs = (), example_inputs
    # One tensor given for two inputs would be traced as one input.
    args, kwargs = pytree.tree_map_only(
        torch.Tensor, torch.Tensor.detach, (tuple(example_inputs), dict(example_kwargs or {}))
    )
    return CompiledModel(export(module, args, kwargs, dynamic_shapes), **options)
