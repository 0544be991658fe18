"""All that the build of a graph depends on in PyTorch: the graph, its sizes, and global modes."""

import operator
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils import _pytree as pytree

from ....caching.store import Uncacheable
from ..layouts import is_dense, memory_order
from ..sizes import SYMBOLIC, expression
from .notation import data_of, size_data, tensor_data

aten = torch.ops.aten
_PLAIN = (torch.Tensor, torch.nn.Parameter, FakeTensor)


def _size(size: Any) -> Any:
    return size if isinstance(size, int) else size_data(expression(size))


def described(value: Any) -> Any:
    """An example value, without its data and without the values that its open sizes have now."""
    if isinstance(value, SYMBOLIC):
        return [type(value).__name__, _size(value)]
    if isinstance(value, list | tuple):
        return list(map(described, value))
    if not isinstance(value, torch.Tensor):
        return data_of(value)
    if type(value) not in _PLAIN or value.layout != torch.strided or value.is_nested:
        raise Uncacheable("the graph has a tensor that is sparse, nested or of a subclass")
    sizes = [*value.shape, *value.stride(), value.storage_offset()]
    is_static = all(isinstance(size, int) for size in sizes)
    # These two are read off the example, with no guard.
    layout = [] if is_static else [memory_order(value), is_dense(value)]
    flags = value.requires_grad, value.is_conj(), value.is_neg()
    return [str(value.dtype), str(value.device), *map(_size, sizes), layout, flags]


def _attribute(node: Any, node_data: Callable[[Any], Any]) -> Any:
    value = operator.attrgetter(node.target)(node.graph.owning_module)
    if isinstance(value, fx.GraphModule):
        return graph_data(value, node_data)
    # Any other tensor may change between calls.
    if torch.is_tensor(value) and {user.target for user in node.users} == {
        aten.lift_fresh_copy.default
    }:
        return tensor_data(value)
    raise Uncacheable(f"the graph reads its attribute {node.target}")


def graph_data(module: Any, node_data: Callable[[Any], Any]) -> list[Any]:
    """`node_data` gives what else counts of a node, or refuses it."""
    numbers: dict[Any, int] = {}
    rows = []
    for node in module.graph.nodes:
        if node.op == "call_module":
            raise Uncacheable(f"the graph calls the module {node.target}")
        if node.op == "get_attr":
            target = _attribute(node, node_data)
        else:
            target = None if node.op == "placeholder" else data_of(node.target)
        arguments = data_of((node.args, node.kwargs), numbers)
        rows.append([node.op, target, arguments, node_data(node)])
        numbers[node] = len(numbers)
    return rows


def cards_of(module: Any, values: Any = ()) -> list[str]:
    """The GPUs that the graph's examples or the `values` are on, each with its capability."""
    nodes = [n for m in module.modules() if isinstance(m, fx.GraphModule) for n in m.graph.nodes]
    examples = [node.meta.get(name) for node in nodes for name in ("val", "example_value")]
    found = {t.device for t in pytree.tree_leaves([examples, values]) if torch.is_tensor(t)}
    return sorted(f"{d} {torch.cuda.get_device_capability(d)}" for d in found if d.type == "cuda")


def modes() -> list[Any]:
    """What PyTorch's operators, their decompositions and our converters may branch on."""
    from torch._functorch import config as functorch_config
    from torch.fx.experimental import _config as sizes_config

    if torch.compiler.config.force_disable_caches:
        raise Uncacheable("torch.compiler.config.force_disable_caches is set")
    backends, cuda = torch.backends, torch.backends.cuda
    return [
        [torch.__version__, torch.version.git_version, backends.cpu.get_cpu_capability()],
        [torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.is_anomaly_enabled()],
        [(torch.is_autocast_enabled(k), str(torch.get_autocast_dtype(k))) for k in ("cpu", "cuda")],
        [torch.is_autocast_cache_enabled(), str(torch.get_default_dtype())],
        [torch.get_deterministic_debug_mode(), torch.utils.deterministic.fill_uninitialized_memory],
        [cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.cudnn_sdp_enabled()],
        [cuda.math_sdp_enabled(), cuda.fp16_bf16_reduction_math_sdp_allowed()],
        [torch._C._get_sdp_priority_order(), backends.mha.get_fastpath_enabled()],
        [backends.cudnn.enabled, backends.cudnn.deterministic, backends.mkldnn.enabled],
        [cuda.matmul.fp32_precision, backends.mkldnn.matmul.fp32_precision],
        [backends.mkldnn.conv.fp32_precision, sys.float_info.min / 2 == 0],  # denormals
        [backends.opt_einsum.is_available(), backends.opt_einsum.enabled],
        [backends.opt_einsum.strategy, torch.autograd.forward_ad._current_level],
        [torch._C._functorch.get_dynamic_layer_stack_depth()],
        [repr(config.save_config_portable()) for config in (functorch_config, sizes_config)],
    ]
