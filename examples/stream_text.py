"""Streams text from a small pretrained model: python examples/stream_text.py "Once upon a time"

It downloads SmolLM2-135M. Without a GPU it runs on the CPU back end, which is slow.
"""

import argparse
import time

import torch
import transformers

import byoc  # noqa: F401  (it registers the back end)

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("prompt", nargs="?", default="The history of the printing press")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="a name or a folder")
parser.add_argument("--tokens", type=int, default=128)
args = parser.parse_args()

device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype).to(device)
model.forward = torch.compile(model.forward, backend="byoc", mode="reduce-overhead")
prompt = tokenizer(args.prompt, return_tensors="pt").to(device)
length = prompt.input_ids.shape[1]
settings = {
    "cache_implementation": "static",
    "max_cache_len": length + max(args.tokens, 4),
    "disable_compile": True,  # it is compiled already
    "do_sample": False,
}

model.generate(
    **prompt, **settings, max_new_tokens=4
)  # this builds the prompt's graph and a step's
start = time.perf_counter()
streamer = transformers.TextStreamer(tokenizer, skip_special_tokens=True)
tokens = model.generate(**prompt, **settings, max_new_tokens=args.tokens, streamer=streamer)
count = tokens.shape[1] - length
print(f"\n{count} tokens, {count / (time.perf_counter() - start):.1f} a second")
