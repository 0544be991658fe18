"""The way in from PyTorch.

torch.compile (dynamo) --+
from_torch (model) ------+-> tracing -> support -> plan -> segments, with PyTorch between them
.pt2 files (files) ------+                     \\-> importer -> one Relax function

`stored` keeps what these made, for later processes.
"""
