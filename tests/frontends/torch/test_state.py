"""A `.pt2` file whose `state_dict` lies outside the library."""

import zipfile

import numpy as np
import pytest

import byoc
from byoc.runner import Runner
from tests.support.devices import both_targets

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from safetensors.torch import load_file, save_file  # noqa: E402

from byoc.frontends.torch import state  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore")


class Layers(torch.nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.conv = torch.nn.Conv2d(8, 8, 3).to(memory_format=torch.channels_last)
        self.norm = torch.nn.BatchNorm2d(8).eval()
        self.norm.running_var.uniform_(1, 2)
        self.gain, self.unused = (torch.nn.Parameter(torch.rand(())) for _ in range(2))
        self.same = self.gain
        self.register_buffer("total", torch.rand(8))
        self.register_buffer("ramp", torch.arange(8.0), persistent=False)

    def forward(self, x):
        self.total.add_(self.norm(self.conv(x)).mean((0, 2, 3)) * self.same)
        return self.total * self.ramp + self.gain


X = torch.randn(2, 8, 5, 5, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    file = tmp_path_factory.mktemp("model") / "m.pt2"
    torch.export.save(torch.export.export(Layers(0).requires_grad_(False), (X,)), file)
    return file


def copied(model):
    return {
        k: v.clone(memory_format=torch.contiguous_format) for k, v in model.state_dict().items()
    }


@pytest.mark.parametrize("form", ["as saved", "trusted", "compressed"])
def test_the_file_is_the_state_dict_with_ties_once(file, tmp_path, monkeypatch, form):
    monkeypatch.setattr(state, "PIECE_BYTES", 1000)
    if form == "compressed":
        with zipfile.ZipFile(file) as old, zipfile.ZipFile(file := tmp_path / "m.pt2", "w") as new:
            for name in old.namelist():
                new.writestr(name, old.read(name), zipfile.ZIP_DEFLATED)
    byoc.save_weights(file, tmp_path / "w.safetensors", trust=form == "trusted")
    wanted = {name: value for name, value in copied(Layers(0)).items() if name != "same"}
    torch.testing.assert_close(load_file(tmp_path / "w.safetensors"), wanted, rtol=0, atol=0)


def test_a_damaged_weight_is_noticed(file, tmp_path):
    data, total = file.read_bytes(), Layers(0).total.numpy().tobytes()
    (tmp_path / "m.pt2").write_bytes(data.replace(total, total[::-1]))
    with pytest.raises(byoc.ByocError, match="CRC"):
        byoc.save_weights(tmp_path / "m.pt2", tmp_path / "w.safetensors")


@both_targets
def test_another_state_dict(file, tmp_path, target):
    runner = Runner(byoc.compile(byoc.load(file, weights_outside=True), target))
    other, path = Layers(1).requires_grad_(False), tmp_path / "w.safetensors"
    tensors = copied(other)
    for change, cause in (
        ({"same": torch.tensor(9.0)}, "gain and same are tied in the model, and differ"),
        ({"ramp": torch.ones(8)}, "ramp is part of the model's structure"),
    ):
        save_file(tensors | change, path)
        with pytest.raises(byoc.ByocError, match=cause):
            runner.load_weights(path)
    save_file({k: v for k, v in tensors.items() if k not in ("gain", "unused")}, path)
    runner.load_weights(path)
    for _ in range(2):  # the buffer lasts from call to call
        np.testing.assert_allclose(runner(X.numpy())[0], other(X), 1e-4, 1e-4)


def test_a_written_buffer_keeps_its_type(file):
    with pytest.raises(byoc.ByocError, match="writes to a buffer"):
        byoc.load(file, dtype="float16", weights_outside=True)


@both_targets
def test_a_checkpoint_as_transformers_shards_it(tmp_path, target):
    config = transformers.LlamaConfig(
        vocab_size=64, hidden_size=32, intermediate_size=48, num_hidden_layers=1,
        num_attention_heads=2, tie_word_embeddings=True, use_cache=False,
    )  # fmt: skip
    torch.manual_seed(0)
    first, second = (transformers.LlamaForCausalLM(config).bfloat16().eval() for _ in range(2))
    ids = torch.randint(64, (2, 8))
    torch.export.save(torch.export.export(first, (ids,)), tmp_path / "m.pt2")
    second.save_pretrained(tmp_path / "second", max_shard_size="8KB")
    assert len(list(tmp_path.glob("second/*.safetensors"))) > 1
    runner = Runner(byoc.compile(byoc.load(tmp_path / "m.pt2", weights_outside=True), target))
    runner.load_weights(tmp_path / "second")
    wanted = second.float()(ids).logits.detach().numpy()
    error = runner(ids.numpy())[0].astype("float32") - wanted
    assert np.linalg.norm(error) < 2e-2 * np.linalg.norm(wanted)
