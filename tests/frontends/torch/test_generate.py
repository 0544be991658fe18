"""Transformers' `generate()`, unchanged, on tiny seeded decoders in fp32."""

import copy
import re
import runpy
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import psutil
import pytest

from byoc.frontends.torch import explaining, tracing
from tests.support.devices import both_devices
from tests.support.pytorch import torch

transformers = pytest.importorskip("transformers")

COMMON = {
    "num_hidden_layers": 2, "hidden_size": 64, "num_attention_heads": 4, "intermediate_size": 96,
    "vocab_size": 120, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None,
    "initializer_range": 0.2,
}  # fmt: skip
GROUPED = {"num_key_value_heads": 2, "head_dim": 16}
WINDOWS = {**GROUPED, "sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]}
FAMILIES = {
    "llama": GROUPED, "mistral": {**GROUPED, "sliding_window": 12}, "qwen2": GROUPED,
    "qwen3": GROUPED, "gemma": GROUPED, "gemma2": WINDOWS, "gemma3_text": WINDOWS, "phi": {},
    "phi3": {"num_key_value_heads": 2}, "gpt2": {}, "gpt_neox": {}, "gptj": {"rotary_dim": 8},
    "opt": {"ffn_dim": 96, "word_embed_proj_dim": 64}, "bloom": {}, "falcon": {}, "olmo2": GROUPED,
    "cohere": GROUPED, "granite": GROUPED, "stablelm": GROUPED, "starcoder2": GROUPED,
    "smollm3": GROUPED,
}  # fmt: skip
pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
HEAVY = ("matmul", "nn.attention")


def decoder(family, device):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **COMMON, **FAMILIES[family])
    return transformers.AutoModelForCausalLM.from_config(config).eval().to(device)


def prompts(device, length=7):
    """The first is padded on the left."""
    tokens = torch.randint(3, 120, (2, length), generator=torch.Generator().manual_seed(length))
    mask = torch.ones_like(tokens)
    mask[0, :2] = 0
    return {"input_ids": tokens.to(device), "attention_mask": mask.to(device), "do_sample": False}


@contextmanager
def builds():
    """The summary of each graph that is built."""
    made, build = [], tracing.compile_graph

    def noting(*args):
        function, summary = build(*args)
        made.append(summary)
        return function, summary

    strictly = torch._dynamo.config.patch(fail_on_recompile_limit_hit=True)
    with mock.patch.object(tracing, "compile_graph", noting), strictly:
        yield made


def with_compiled_forward(model):
    model = copy.deepcopy(model)
    model.forward = torch.compile(model.forward, backend="byoc")
    return model


def assert_all_ours(summaries):
    found = explaining.report_of(summaries)
    assert found.in_pytorch == []
    assert [row for row in found.left_behind if row.operator.startswith(HEAVY)] == []
    assert any(row.pattern == "cutlass.attention" for row in found.regions)


@both_devices
@pytest.mark.sweep(family=["llama", "gemma2"], cache=["static", "dynamic"])
def test_greedy_tokens_equal_eagers(family, cache, device):
    """Past the end of the window, and then a longer prompt and answer with no new build."""
    model = decoder(family, device)
    fast = with_compiled_forward(model)
    settings = {
        "cache_implementation": cache,
        **({"max_cache_len": 48} if cache == "static" else {}),
    }
    with builds() as made:
        for length, count in ((7, 10), (9, 8), (10, 14)):
            before, given = len(made), prompts(device, length) | settings
            wanted = model.generate(**given, max_new_tokens=count, disable_compile=True)
            got = fast.generate(**given, max_new_tokens=count, disable_compile=True)
            assert got.tolist() == wanted.tolist()
    assert len(made) == before
    assert_all_ours(made)


@both_devices
def test_a_compile_config(device):
    model, config = decoder("llama", device), transformers.CompileConfig(backend="byoc")
    config._compile_all_devices = True
    given = prompts(device) | {"cache_implementation": "static", "max_new_tokens": 12}
    wanted = model.generate(**given, disable_compile=True)
    with builds() as made:
        for _ in range(2):
            assert model.generate(**given, compile_config=config).tolist() == wanted.tolist()
    assert len(made) == 1
    assert_all_ours(made)


@both_devices
@pytest.mark.parametrize("cache", ["static", "dynamic"])
def test_beams(cache, device):
    model = decoder("llama", device)
    given = prompts(device) | {"cache_implementation": cache, "disable_compile": True}
    wanted, got = (
        each.generate(**given, max_new_tokens=6, num_beams=3)
        for each in (model, with_compiled_forward(model))
    )
    assert got.tolist() == wanted.tolist()


@both_devices
@pytest.mark.parametrize("is_static", [True, False])
def test_a_chat_goes_on_from_its_cache(is_static, device):
    def chat(model):
        kind = transformers.StaticCache if is_static else transformers.DynamicCache
        cache = kind(config=model.config, **({"max_cache_len": 40} if is_static else {}))
        tokens = prompts(device, 5)["input_ids"][:1]
        for length in (4, 6):
            tokens = model.generate(
                tokens,
                past_key_values=cache,
                max_new_tokens=5,
                do_sample=False,
                disable_compile=True,
            )
            tokens = torch.cat([tokens, prompts(device, length)["input_ids"][1:]], 1)
        return tokens.tolist()

    model = decoder("llama", device)
    assert chat(with_compiled_forward(model)) == chat(model)


def test_a_write_past_the_end_of_the_cache_is_an_error():
    model = decoder("llama", "cpu")
    cache, given = transformers.StaticCache(model.config, 9), prompts("cpu")
    with pytest.raises(IndexError, match="out of range for axis 2, of size 9"):
        with_compiled_forward(model).generate(**given, past_key_values=cache, max_new_tokens=5)


@both_devices
def test_the_example_streams_eagers_text(device, tmp_path, monkeypatch, capsys):
    words = pytest.importorskip("tokenizers")
    vocabulary = words.Tokenizer(words.models.WordLevel({f"w{n}": n for n in range(120)}, "w0"))
    vocabulary.pre_tokenizer = words.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=vocabulary)
    model = decoder("llama", "cpu")
    for part in (tokenizer, model):
        part.save_pretrained(tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: device == "cuda")
    monkeypatch.setattr(sys, "argv", ["", "w5 w9 w7", "--model", str(tmp_path), "--tokens", "9"])
    runpy.run_path(str(Path(__file__).parents[3] / "examples/stream_text.py"))
    # On a GPU it runs in bf16, and later tokens may differ.
    same = model.generate(torch.tensor([[5, 9, 7]]), max_new_tokens=9 if device == "cpu" else 1)
    printed = capsys.readouterr().out
    assert printed.startswith(tokenizer.decode(same[0]))
    assert re.search(r"\n9 tokens, [\d.]+ a second", printed)


@pytest.mark.gpu
@pytest.mark.parametrize("cuda_graph", [False, True])
@torch.no_grad()
def test_memory_stays_flat_over_ten_thousand_steps(cuda_graph):
    from examples.models import decoding

    step, given = decoding.seeded("step-1b-1x2048", tiny=True, device="cuda")
    fast = torch.compile(step, backend="byoc", options={"cuda_graph": cuda_graph})

    def memory_after(count):
        for _ in range(count):
            fast(*given)
        torch.cuda.synchronize()
        return torch.cuda.memory_reserved(), psutil.Process().memory_info().rss

    (card, host), (later_card, later_host) = memory_after(1000), memory_after(10_000)
    assert later_card == card and later_host < host + (2 << 20)
