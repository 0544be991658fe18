"""`.pt2` files: what they can hold, and that loading one runs nothing."""

import json
import zipfile

import numpy as np
import pytest

import byoc
from byoc.runner import Runner
from tests.support.devices import both_targets
from tests.support.pytorch import Function, assert_same, randn, torch

F = torch.nn.functional
SOLVE = torch.linalg.solve_triangular
pytestmark = pytest.mark.filterwarnings("ignore")
ROWS = {0: torch.export.Dim.AUTO}


def saved(folder, model, *inputs, open_axes=None):
    if not isinstance(model, torch.nn.Module):
        model, open_axes = Function(model), open_axes and (open_axes,)
    torch.export.save(
        torch.export.export(model, inputs, dynamic_shapes=open_axes), folder / "m.pt2"
    )
    return folder / "m.pt2"


def runner(file, target="cpu", **options):
    run = Runner(byoc.compile(byoc.load(file, **options), target))
    return lambda *inputs: list(map(torch.from_numpy, run(*(x.numpy() for x in inputs))))


@both_targets
@torch.no_grad()
def test_what_pytorch_would_run_is_imported_too(tmp_path, target):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm, self.gru = torch.nn.LSTM(4, 3), torch.nn.GRU(3, 2, bidirectional=True)
            self.grouped = torch.nn.Conv1d(4, 4, 2, groups=2)

        def forward(self, x, at):
            put = x.clone()
            put[at] = x[:2] * torch.tensor([1.0, 2, 3, 4])
            return [
                *self.gru(self.lstm(x)[0]), self.grouped(x.T), put, *x.sort(0), *x.median(0),
                *x.topk(2), x.take(-at), F.adaptive_max_pool2d(x[None], (1, 2)),
                x.index_add(0, at, x[:2]), x.scatter(1, at[None], 7.0), x.double() @ x.double().T,
            ]  # fmt: skip

    model, inputs = Model(), (randn(5, 4), torch.tensor([3, 1]))
    assert_same(runner(saved(tmp_path, model, *inputs), target)(*inputs), model(*inputs))


@both_targets
def test_running_extremes_and_searches_of_an_open_length(tmp_path, target):
    def function(x):
        rows, values = x.sort().values, x[:, :3] + torch.tensor([-9, 0, 0.5])
        return [
            *x.cummax(1), *x.nan_to_num().int().cummin(0), torch.searchsorted(rows, values),
            torch.searchsorted(rows[0], x.long().clamp(-9, 9)[1:], right=True, out_int32=True),
        ]  # fmt: skip

    def with_ties_and_a_nan(length):
        x = (randn(3, length) * 2).round()
        x[0, 2] = torch.nan
        return x

    length = ({1: torch.export.Dim("length", min=4, max=9)},)
    run = runner(saved(tmp_path, function, with_ties_and_a_nan(6), open_axes=length), target)
    for x in map(with_ties_and_a_nan, (4, 8, 9)):
        assert_same(run(x), function(x), equal_nan=True, check_stride=False)


@both_targets
def test_an_input_may_be_a_scalar(tmp_path, target):
    def function(x, step):
        return [x * step, step + 1, torch.searchsorted(x.sort().values, 0.5)]

    run = runner(saved(tmp_path, function, randn(6), torch.tensor(3)), target)
    assert_same(run(randn(6), torch.tensor(7)), function(randn(6), torch.tensor(7)))


@both_targets
def test_features_take_the_places_of_a_mask(tmp_path, target):
    def function(x, tokens, features):
        return [x.masked_scatter(tokens[..., None] == 7, features)]

    x, features = randn(2, 4, 3), randn(3, 3) + 9
    run = runner(saved(tmp_path, function, x, torch.zeros(2, 4).long(), features), target)
    for places in ([], [0], [1, 2, 7]):
        tokens = torch.zeros(8).long().index_fill(0, torch.tensor(places).long(), 7).view(2, 4)
        assert_same(run(x, tokens, features), function(x, tokens, features))
    if target == "cpu":
        with pytest.raises(IndexError):
            run(x, torch.full((2, 4), 7), features)


@both_targets
def test_triangular_systems(tmp_path, target):
    def function(a, b):
        return [
            SOLVE(a, b, upper=False, unitriangular=True),
            SOLVE(a, b, upper=True),
            SOLVE(a, b.mT, upper=True, left=False),
        ]

    inputs = randn(2, 1, 5, 5) + 4 * torch.eye(5), randn(3, 5, 2)
    got = runner(saved(tmp_path, function, *inputs), target)(*inputs)
    assert_same(got, function(*inputs), check_stride=False)


def test_branches_checks_and_sizes_that_depend_on_data(tmp_path):
    def function(x):
        torch._assert_async((x < 100).all(), "too {large}")
        y = torch.cond(x.sum() > 0, lambda x: x @ x.t() + 1, lambda x: (x @ x.t()).sin(), (x,))
        return [y, x.masked_select(x > 0).sum(), x.nonzero()]

    x = randn(3, 4)
    run = runner(saved(tmp_path, function, x, open_axes=(ROWS,)))
    for given in (x.abs(), -x.abs(), randn(5, 4)):
        assert_same(run(given), function(given))
    with pytest.raises(Exception, match=r"too .large"):
        run(x + 200)


saves_booleans = pytest.mark.skipif(
    torch.__version__ < "2.12", reason="this PyTorch cannot save a boolean's item()"
)


@both_targets
@pytest.mark.parametrize(
    "check",
    [
        pytest.param(lambda x: torch._check_tensor_all(x > 0), marks=saves_booleans),
        pytest.param(lambda x: torch._check((x > 0).all().item()), marks=saves_booleans),
        lambda x: torch._check(x.int().min().item() * 2 - 1 > -3),
        lambda x: torch._check((x > 0).sum().item() >= x.shape[0] * 4),
        lambda x: torch._check(x.long().sum().item() == x.long().abs().sum().item()),
    ],
)
def test_a_check_of_values_is_kept(tmp_path, target, check):
    def function(x):
        check(x)
        return [x * 2]

    run = runner(saved(tmp_path, function, randn(3, 4).abs(), open_axes=(ROWS,)), target)
    x = randn(5, 4).abs()
    assert_same(run(x), function(x))
    x[4, 1] = -1
    with pytest.raises(AssertionError, match="fails the model's"):
        run(x)


def test_a_small_size_is_right_or_refused(tmp_path):
    def function(a):
        return a.squeeze().softmax(0)

    file, row = saved(tmp_path, function, randn(3, 4), open_axes=(ROWS,)), randn(1, 4)
    assert_same(runner(file)(randn(2, 4)), [function(randn(2, 4))])
    with pytest.raises(RuntimeError, match=r"!= .*1"):
        runner(file)(row)
    assert_same(runner(file, shapes={"args_0": (1, 4)})(row), [function(row)])


def test_a_size_that_is_twice_a_symbol(tmp_path):
    def function(a):
        return a.view(-1, 2).sum(1)

    even = ({0: 2 * torch.export.Dim("half")},)
    run = runner(saved(tmp_path, function, randn(8), open_axes=even))
    assert_same(run(randn(6)), [function(randn(6))])
    with pytest.raises(RuntimeError):
        run(randn(7))


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: x.lgamma() + x.digamma() + x.mode(0)[0], "lgamma.*digamma.*mode"),
        (lambda x: SOLVE(x[0, 0].expand(257, 257), torch.ones(257, 1), upper=True), "at most 256"),
        (lambda x: x + x.long().sum().item(), "_local_scalar_dense.*depends on the values"),
        (lambda x: F.dropout(x, 0.5), r"native_dropout.*eval\(\)"),
    ],
)
def test_all_that_is_missing_is_named_at_once(tmp_path, function, cause):
    with pytest.raises(byoc.ByocError, match=cause):
        byoc.load(saved(tmp_path, function, randn(4, 4)))


class Marker:
    """Unpickling it makes a folder."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        import os

        return os.mkdir, (str(self.path),)


def edited(file, edit):
    with zipfile.ZipFile(file) as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(file, "w") as archive:
        for name, data in parts.items():
            archive.writestr(name, edit(name, data))


def pickled(value, folder):
    torch.save(value, folder / "value.pt")
    return (folder / "value.pt").read_bytes()


def test_a_pickled_object_is_loaded_only_on_trust(tmp_path):
    model, x, marker = torch.nn.Linear(4, 4, bias=False), randn(2, 4), tmp_path / "ran"
    file, payload = saved(tmp_path, model, x), pickled((Marker(marker),), tmp_path)
    edited(file, lambda name, data: payload if "sample_inputs" in name else data)
    assert_same(runner(file)(x), [model(x).detach()])

    def as_pickle(name, data):
        if name.endswith("weights_config.json"):
            return data.replace(b'"use_pickle": false', b'"use_pickle": true')
        return payload if "/weights/weight" in name else data

    edited(file, as_pickle)
    with pytest.raises(byoc.ByocError, match=r"pickled object.*trust"):
        byoc.load(file)
    assert not marker.exists()
    with pytest.raises(byoc.ByocError):
        byoc.load(file, trust=True)
    assert marker.exists()


@pytest.mark.parametrize("key", ["expr_str", "target", "name"])
def test_code_in_the_programs_text_is_refused(tmp_path, key):
    file, marker = saved(tmp_path, torch.exp, randn(3), open_axes=(ROWS,)), tmp_path / "ran"
    code = f"__import__('os').mkdir({str(marker)!r})"

    def with_code(name, data):
        if not name.endswith("models/model.json"):
            return data
        return json.dumps(
            json.loads(data, object_hook=lambda d: d | {key: code} if key in d else d)
        )

    edited(file, with_code)
    with pytest.raises(byoc.ByocError, match="could run code"):
        byoc.load(file)
    assert not marker.exists()


def test_tied_and_strided_weights_and_nested_results(tmp_path):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.a = self.b = torch.nn.Parameter(randn(4, 6).T.bfloat16())
            self.plain = torch.arange(8.0)[2:6]

        def forward(self, x):
            return {"y": x @ self.a.float() + self.plain, "z": (x @ self.b.float(), None)}

    model, x = Model(), randn(2, 6)
    got = Runner(byoc.compile(byoc.load(saved(tmp_path, model, x)), "cpu"))(x.numpy())
    wanted = model(x)
    np.testing.assert_allclose(got, [wanted["y"].detach(), wanted["z"][0].detach()], 1e-5)
