"""The operators that TVM's importer lacks, widens to fp32, or gets wrong."""

from . import torch_elementwise, torch_indexing, torch_layers

CONVERTERS = torch_elementwise.CONVERTERS | torch_indexing.CONVERTERS | torch_layers.CONVERTERS
# TVM's converters of these give other values than PyTorch.
REFUSED = ("_upsample_bilinear2d_aa.default", "grid_sampler_2d.default")
