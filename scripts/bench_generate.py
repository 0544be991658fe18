"""Times Transformers' generate() by the wall clock: python -m scripts.bench_generate

A seeded Llama in bf16 generates greedily from a static cache, with each back end in its
`reduce-overhead` mode. They take turns. A token's time is what the tokens after the first add.
"""

import argparse
import copy
import statistics
import time
from typing import Any

import torch
import transformers
from tabulate import tabulate

import byoc  # noqa: F401  (it registers the back end)
from examples.models.decoding import llama

PROMPT, ROUNDS = 128, 5


def seconds(model: Any, prompt: Any, count: int, most: int) -> float:
    start = time.perf_counter()
    model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        do_sample=False,
        min_new_tokens=count,
        max_new_tokens=count,
        max_cache_len=PROMPT + most,
        cache_implementation="static",
    ).cpu()
    return time.perf_counter() - start


def milliseconds_a_token(models: dict[str, Any], prompt: Any, tokens: int) -> dict[str, float]:
    times: dict[str, list[float]] = {name: [] for name in models}
    for _ in range(ROUNDS):
        for name, model in models.items():
            first, whole = (seconds(model, prompt, count, tokens) for count in (1, tokens))
            times[name].append(1e3 * (whole - first) / (tokens - 1))
    return {name: statistics.median(found) for name, found in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", default="1b", choices=["tiny", "135m", "1b", "half-8b"])
    parser.add_argument("--tokens", type=int, default=256)
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this needs a GPU")
    first = llama(args.size, "cuda")
    models = {"byoc": first, "inductor": copy.deepcopy(first)}
    prompt = torch.randint(first.config.vocab_size, (1, PROMPT), device="cuda")
    for backend, model in models.items():
        model.generation_config.compile_config = transformers.CompileConfig(backend=backend)
        for _ in range(2):
            seconds(model, prompt, 8, args.tokens)
    times = milliseconds_a_token(models, prompt, args.tokens)
    print(f"{torch.cuda.get_device_name()}, Transformers {transformers.__version__}\n")
    rows = [(name, each, times["inductor"] / each) for name, each in times.items()]
    print(tabulate(rows, ["back end", "ms a token", "speed"], "github", floatfmt=".2f"))


if __name__ == "__main__":
    main()
