"""Transformers' ways to spell windows, soft caps, biases and sinks each reach one kernel."""

import pytest

import byoc
from tests.support.devices import both_devices

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

_DECODER = {
    "hidden_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16,
    "num_hidden_layers": 1, "intermediate_size": 32, "vocab_size": 50, "sliding_window": 5,
    "initializer_range": 0.3, "use_cache": False,
}  # fmt: skip
_EXPERTS = {
    "num_local_experts": 2,
    "num_experts_per_tok": 1,
    "experts_implementation": "batched_mm",
}
MODELS = {
    "Gemma3TextModel": ("sdpa", {"head_dim": 256}, "keys from -4 to +0 of each query, bool mask"),
    "Gemma2Model": ("eager", {"attn_logit_softcapping": 0.5}, "tanh on the scores"),
    "GptOssModel": ("eager", _EXPERTS, "keys from -4 to +0 of each query, sinks"),
}


@both_devices
@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_a_model_is_recognised_and_right(name, device):
    implementation, changes, features = MODELS[name]
    model_class = getattr(transformers, name)
    config = model_class.config_class(attn_implementation=implementation, **_DECODER | changes)
    torch.manual_seed(0)
    model = model_class(config).eval().to(device)
    padding = torch.arange(20) >= torch.tensor([[0], [3]])
    inputs = torch.randint(50, (2, 20), device=device), padding.long().to(device)
    built = byoc.from_torch(model, inputs)
    assert features in str(byoc.explain(built))
    torch.testing.assert_close(built(*inputs)[0], model(*inputs)[0], atol=1e-4, rtol=1e-4)


class Einsums(torch.nn.Module):
    def __init__(self, tensors, scores):
        super().__init__()
        self.to_scores = f"{tensors},{tensors.replace('q', 'k')}->{scores}"
        self.to_result = f"{scores},{tensors.replace('q', 'k')}->{tensors}"

    def forward(self, q, k, v, bias):
        weights = (torch.einsum(self.to_scores, q, k) * 0.25 + bias).softmax(-1)
        return torch.einsum(self.to_result, weights, v)


@both_devices
@pytest.mark.parametrize(
    ("tensors", "scores", "sizes", "fuses"),
    [
        ("bhqd", "bhqk", {}, True),
        ("bhqd", "bhqk", {"h": 1}, True),
        ("bqhd", "bhqk", {"b": 1}, True),
        ("bqd", "bqk", {"q": 20}, True),
        ("bqhd", "bqhk", {"h": 1}, True),
        ("bqhd", "bqhk", {"h": 12}, False),
    ],
)
@torch.no_grad()
def test_attention_may_be_spelled_as_einsums(tensors, scores, sizes, fuses, device):
    sizes = {"b": 2, "h": 3, "q": 12, "k": 20, "d": 16} | sizes
    torch.manual_seed(0)
    of_keys = tensors.replace("q", "k")
    shapes = ([sizes[axis] for axis in axes] for axes in (tensors, of_keys, of_keys, scores))
    inputs = tuple(torch.randn(shape, device=device) for shape in shapes)
    model = Einsums(tensors, scores)
    built = byoc.from_torch(model, inputs, fallback=False)
    torch.testing.assert_close(built(*inputs), model(*inputs), atol=1e-4, rtol=1e-4)
    names = [region.pattern for region in byoc.explain(built).regions]
    assert ("cutlass.attention" in names) == fuses
