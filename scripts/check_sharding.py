"""Holds a pretrained decoder, sharded by `byoc.shard`, to PyTorch's greedy fp32 tokens.

It also prints the size of each rank's library, which may be at most 1.15 / count of the whole.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import transformers

from examples.models.stepping import exported

EXAMPLE = Path(__file__).parents[1] / "examples" / "sharded_text.py"
MOST_SHARE = 1.15
# NCCL takes several ranks on one card only as separate hosts.
SHARING_A_CARD = {
    "NCCL_NET": "Socket", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1",
    "NCCL_RAS_ENABLE": "0",
}  # fmt: skip


def saved(args: argparse.Namespace, file: Path) -> tuple[list[int], list[int]]:
    """The prompt's tokens, and those that PyTorch adds."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        args.model, dtype=torch.float32
    ).eval()
    prompt = tokenizer(args.prompt).input_ids
    tokens = list(prompt)
    with torch.no_grad():
        for _ in range(args.tokens):
            tokens.append(int(model(torch.tensor([tokens])).logits[0, -1].argmax()))
    print(f"PyTorch: {tokens[len(prompt) :]}, {tokenizer.decode(tokens)!r}", flush=True)
    torch.export.save(exported(model, len(tokens)), file)
    return prompt, tokens[len(prompt) :]


def launched(command: list[str], count: int, shares_a_card: bool) -> list[tuple[int, list[int]]]:
    """Each rank's bytes and tokens."""
    mpiexec = shutil.which("mpiexec", path=Path(sys.executable).parent) or "mpiexec"
    line = [mpiexec]
    for rank in range(count):
        own = ["env", f"NCCL_HOSTID=rank{rank}"] * shares_a_card
        line += [*[":"] * (rank > 0), "-n", "1", *own, *command]
    environment = os.environ | (SHARING_A_CARD if shares_a_card else {})
    output = subprocess.run(line, env=environment, stdout=subprocess.PIPE, text=True, check=True)
    rows = re.findall(r"^rank (\d+): (\d+) bytes, tokens (.*)$", output.stdout, re.MULTILINE)
    found = {int(rank): (int(size), json.loads(tokens)) for rank, size, tokens in rows}
    return [found[rank] for rank in range(count)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="a name or a folder")
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4], help="besides one")
    parser.add_argument("--prompt", default="The capital of France is")
    parser.add_argument("--tokens", type=int, default=8, help="how many to add")
    parser.add_argument("--gpu", action="store_true", help="over NCCL; ranks may share a card")
    args, failures, whole = parser.parse_args(), 0, 0
    with tempfile.TemporaryDirectory(prefix="byoc-") as folder:
        prompt, wanted = saved(args, file := Path(folder, "decoder.pt2"))
        command = [sys.executable, EXAMPLE, file, *prompt, "--tokens", args.tokens]
        command += ["--gpu"] * args.gpu
        for count in (1, *args.ranks):
            shares_a_card = args.gpu and count > torch.cuda.device_count()
            ranks = launched(list(map(str, command)), count, shares_a_card)
            whole = whole or ranks[0][0]
            for rank, (size, tokens) in enumerate(ranks):
                share = size * count / whole
                failures += tokens != wanted or share > MOST_SHARE
                verdict = "the same tokens" if tokens == wanted else f"OTHER TOKENS {tokens}"
                print(f"rank {rank} of {count}: {size} bytes, {share:.3f} / {count}, {verdict}")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
