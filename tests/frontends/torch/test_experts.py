"""Mixtures of experts, and the operators that they are made of."""

import pytest

import byoc
from tests.support.devices import both_devices
from tests.support.pytorch import assert_same, compiled, left_to_pytorch, randn, regions, torch

transformers = pytest.importorskip("transformers")
pytest.importorskip("transformers.integrations.moe")  # which defines the fallback

SIZES = {
    "vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1,
    "num_attention_heads": 2, "num_key_value_heads": 1, "num_experts_per_tok": 2,
}  # fmt: skip
QWEN = {"num_experts": 40, "moe_intermediate_size": 24}
MODELS = {
    "Mixtral": {"num_local_experts": 4},
    "Qwen2Moe": {**QWEN, "shared_expert_intermediate_size": 16},
    "Qwen3Moe": {**QWEN, "head_dim": 16, "norm_topk_prob": True},
    "DeepseekV3": {
        "n_routed_experts": 12, "n_group": 3, "topk_group": 2, "moe_intermediate_size": 24,
        "first_k_dense_replace": 0, "num_key_value_heads": 2, "kv_lora_rank": 16, "q_lora_rank": 16,
    },
}  # fmt: skip


def language_model(name, way="grouped_mm"):
    settings = {"use_cache": False, "experts_implementation": way}
    config = getattr(transformers, f"{name}Config")(**SIZES | MODELS[name], **settings)
    model = getattr(transformers, f"{name}ForCausalLM")(config).eval().requires_grad_(False)
    for weight in model.model.layers[0].mlp.parameters():
        weight.normal_(std=0.2)  # so that the experts' share of the result shows
    return model


def assert_all_is_ours(model, *inputs):
    report = byoc.explain(model, inputs=inputs)
    assert not report.in_pytorch
    up, _down = (row for row in report.regions if row.pattern == "cutlass.matmul_grouped")
    assert "multiply" in up.operators  # of the gate
    assert not {"argsort", "cumsum"} & {row.operator for row in report.left_behind}
    return report


@pytest.mark.parametrize(("name", "dynamic"), [(name, name == "Qwen3Moe") for name in MODELS])
def test_a_whole_model(name, dynamic):
    model = language_model(name)
    fast = compiled(model, dynamic)
    for shape in [(2, 7), (3, 20)][: 1 + dynamic]:
        ids = torch.randint(0, 64, shape)
        assert_same(fast(ids).logits, model(ids).logits)
    assert_all_is_ours(fast, ids)


@both_devices
@pytest.mark.parametrize("way", ["grouped_mm", "batched_mm"])
def test_a_layer_in_bf16(way, device):
    layer = language_model("Qwen3Moe", way).model.layers[0].mlp.to(device, torch.bfloat16)
    # Whole numbers, so that no rounding changes the choice of experts.
    layer.gate.weight.copy_(torch.eye(40, 32))
    x = torch.rand(1, 50, 32).argsort().to(device, torch.bfloat16) / 8
    fast = compiled(layer)
    assert_same(fast(x), layer(x), rtol=0.03, atol=0.15)
    names = [row.pattern.removeprefix("cutlass.") for row in assert_all_is_ours(fast, x).regions]
    if way == "grouped_mm":
        assert names == ["matmul", "top_k", "counting_sort", *["matmul_grouped"] * 2, "reduce"]


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_the_fallback_gives_zeros_behind_the_last_group(dtype, transposed):
    def product(x, w, ends):
        return torch.ops.transformers.grouped_mm_fallback(x, w.mT if transposed else w, ends)

    inputs = randn(9, 6), randn(4, 6, 6), torch.tensor([2, 2, 3, 7], dtype=dtype)
    inputs[0][8] = torch.nan
    assert_same(compiled(product)(*inputs), product(*inputs))
    assert regions(compiled(product), *inputs) == ["cutlass.matmul_grouped"]


def test_groups_of_the_depth_are_left_to_pytorch():
    def product(a, b, ends):
        return torch._grouped_mm(a, b.T, ends)

    a, ends = randn(8, 16, dtype=torch.bfloat16), torch.tensor([8, 16], dtype=torch.int32)
    assert left_to_pytorch(compiled(product), a, a + 1, ends) == ["aten._grouped_mm.default"]


def test_ends_that_are_constants():
    def product(x, w):
        ends = torch.tensor([2, 2, 9], dtype=torch.int32)
        return torch.ops.transformers.grouped_mm_fallback(x, w, ends)

    inputs = randn(9, 6), randn(3, 6, 5)
    assert_same(compiled(product)(*inputs), product(*inputs))
    assert regions(compiled(product), *inputs) == ["cutlass.matmul_grouped"]


@both_devices
def test_only_small_sorts_are_ours(device):
    def top(x):
        return x.topk(3)

    x = torch.rand(5, 70).argsort().to(device, torch.float32)
    assert_same(tuple(compiled(top)(x)), tuple(top(x)))
    assert not left_to_pytorch(compiled(top), x)
    assert left_to_pytorch(compiled(top, False), randn(2, 600, device=device))


@pytest.mark.parametrize("bins", [7, 8])
def test_a_histogram_of_integers(bins):
    def count(x):
        return torch.histc(x.float(), bins, 0, 6)

    x = torch.randint(-2, 10, (200,))
    assert_same(compiled(count)(x), count(x))


@pytest.mark.parametrize(("bins", "low", "high"), [(8, 0, 7), (5, -1.5, 2.25), (1, 0, 1)])
def test_a_histogram(bins, low, high):
    def count(x):
        return torch.histc(x, bins, low, high)

    x = torch.cat([3 * randn(200), torch.arange(-3, 10), torch.tensor([low, high, torch.inf])])
    assert_same(compiled(count)(x), count(x))
    assert not left_to_pytorch(compiled(count), x)
