"""`byoc.load` and the command line, on .onnx and .pt2 files."""

import itertools
import math
from fractions import Fraction

import numpy as np
import pytest

import byoc
from byoc.cli import main
from byoc.runner import Runner
from tests.support.devices import both_targets

torch = pytest.importorskip("torch")
onnx = pytest.importorskip("onnx")
pytest.importorskip("transformers")

from scripts import architectures  # noqa: E402
from scripts.architectures import relative_error  # noqa: E402
from scripts.check_models import left_outside  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(scope="module")
def model():
    return architectures.seeded("minilm", "eager", tiny=True, max_position_embeddings=40)


@pytest.fixture(scope="module")
def files(model, tmp_path_factory):
    folder, example = tmp_path_factory.mktemp("models"), architectures.inputs(model, 2, 12)
    axes = {0: torch.export.Dim("batch"), 1: torch.export.Dim("length", max=40)}
    program = torch.export.export(model, example, dynamic_shapes=(axes, axes))
    torch.export.save(program, folder / "m.pt2")
    # The older exporter spells LayerNorm and GELU out, as the ONNX models on the hub have them.
    names = {"input_names": ["data", "mask"], "opset_version": 14, "dynamo": False}
    open_axes = dict.fromkeys(names["input_names"], {0: "batch", 1: "length"})  # noqa: RUF024
    torch.onnx.export(model, example, folder / "inline.onnx", dynamic_axes=open_axes, **names)
    proto = onnx.load(folder / "inline.onnx")
    onnx.save(proto, folder / "m.onnx", save_as_external_data=True, location="weights.bin")
    return folder


def error_of(run, model, *size, dtype=None):
    inputs = architectures.inputs(model, *size)
    got = run(*(np.asarray(x, dtype) for x in inputs))
    return relative_error([torch.tensor(y.astype("float32")) for y in got], model(*inputs))


@pytest.mark.parametrize("name", ["m.onnx", "m.pt2"])
def test_one_build_serves_every_size_that_the_model_allows(files, model, name):
    mod = byoc.load(files / name)
    assert left_outside(mod) == []
    run = Runner(byoc.compile(mod, "cpu"))
    for size in ((2, 12), (1, 40), (3, 1)):
        assert error_of(run, model, *size) < 1e-5
    with pytest.raises(RuntimeError, match=r"<= .*40"):
        run(*np.ones((2, 1, 41), "int64"))


@both_targets
@pytest.mark.parametrize(("name", "dtype"), [("m.onnx", "float16"), ("m.pt2", "bfloat16")])
def test_shapes_and_dtypes(files, model, name, dtype, target):
    narrow = dict.fromkeys(("data", "mask"), "int32")
    mod = byoc.load(files / name, {"data": (3, 9)}, dtype, narrow)
    assert left_outside(mod) == []
    run = Runner(byoc.compile(mod, target))
    assert [(p.dtype, p.shape) for p in run.parameters()] == [("int32", [3, 9])] * 2
    assert error_of(run, model, 3, 9, dtype="int32") < 3 * torch.finfo(getattr(torch, dtype)).eps
    # The mask's lowest number must stay finite, or a row that it hides whole turns to NaN.
    for result in run(*np.zeros((2, 3, 9), "int32")):
        assert result.dtype == dtype and np.isfinite(result.astype("float32")).all()


def test_the_command_line(files, capsys):
    options = ["--shape", "mask=rows,7", "--dtype", "float16", "--size", "rows=2", "--check"]
    assert main(["run", str(files / "m.onnx"), "--arch", "cpu", *options]) == 0
    assert "float16  (2, 7, 64)" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--shape", "ids=1,2"], "there is no input ids; there are data, mask"),
        (["--shape", "data=1"], "data has 2 axes, not 1"),
        (["--shape", "data=1,4", "--shape", "mask=1x5"], "axis 1 of mask must equal another"),
        (["--shape", "data=1,41"], "cannot import the operator"),
        (["--dtype", "int8"], "cannot be converted to int8"),
        (["--dtype", "mask=text"], "mask cannot be text"),
    ],
)
def test_bad_options(files, capsys, options, cause):
    assert main(["explain", str(files / "m.onnx"), *options]) == 1
    out, err = capsys.readouterr()
    assert not out and cause in err


@pytest.mark.parametrize("name", ["m.onnx", "m.pt2"])
def test_a_file_cut_short(files, tmp_path, name):
    (tmp_path / name).write_bytes((files / name).read_bytes()[:3000])
    with pytest.raises(byoc.ByocError, match=f"{name}: .*cut short"):
        byoc.load(tmp_path / name)


def test_missing_external_data(files, tmp_path):
    (tmp_path / "m.onnx").write_bytes((files / "m.onnx").read_bytes())
    with pytest.raises(byoc.ByocError, match=r"external data.*weights\.bin"):
        byoc.load(tmp_path / "m.onnx")


def onnx_file(folder, body, outputs="float[] y", opset=17):
    head = f'<ir_version: 8, opset_import: ["": {opset}, "mine": 1]>'
    proto = onnx.parser.parse_model(f"{head} g (float[n, 6] x) => ({outputs}) {{ {body} }}")
    onnx.save(proto, folder / "g.onnx")
    return folder / "g.onnx"


def resized(scales):
    return f"""
        shape = Constant<value_ints = [1, 1, -1, 6]>()
        nothing = Constant<value = float[0] {{}}>()
        scales = Constant<value_floats = [{scales}]>()
        image = Reshape(x, shape)
        y = Resize(image, nothing, scales)
    """


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("a = Det(x)\n y = mine.Relu(a)", "operator Det, mine.Relu"),
        ("y = Concat<axis = 5>(x, x)", r"operator Concat \(node"),
        ("a = IsInf<detect_negative = 0>(x)\n y = Cast<to = 1>(a)", "IsInf.*detect_negative"),
        ("a, y = LayerNormalization(x, x)", "LayerNormalization.*only its first result"),
        ("y = Mod(x, x)", "Mod.*only with fmod = 1"),
        ("y = NonMaxSuppression(x, x)", "NonMaxSuppression.*no GPU kernel"),
        ("a = Cast<to = 9>(x)\n y = Dropout(x, x, a)", "Dropout.*input 2 must be a constant"),
        (resized("1.0, 2.0, 2.0, 1.0"), "Resize.*first two axes"),
        (resized("1.0, 1.0, 1.0, 0.6"), "Resize.*0.6 does not give a whole number"),
    ],
)
def test_an_onnx_operator_that_fails_is_named(tmp_path, capfd, body, cause):
    with pytest.raises(byoc.ByocError, match=cause):
        byoc.load(onnx_file(tmp_path, body))
    assert capfd.readouterr() == ("", "")


@both_targets
def test_onnx_forms_that_tvms_importer_gets_wrong(tmp_path, target):
    body = (
        resized("1.0, 1.0, 1.0, 2.0")
        + """
        three = Constant<value_int = 3>()
        cubes = Pow(x, three)
        numbers = Equal(x, x)
    """
    )
    outputs = "float[] y, float[] cubes, bool[] numbers"
    run = Runner(byoc.compile(byoc.load(onnx_file(tmp_path, body, outputs), {"x": (1, 6)}), target))
    x = np.array([[1, -2, np.nan, 0.5, 3, 0]], "float32")
    for got, wanted in zip(run(x), (x.repeat(2, 1)[None, None], x**3, x == x), strict=True):
        np.testing.assert_array_equal(got, wanted)


@both_targets
def test_onnx_operators_at_the_edge_of_their_range(tmp_path, target):
    body = """
        counts = Constant<value = uint8[6] {0, 1, 7, 8, 9, 200}>()
        ones = Constant<value = uint8[1] {1}>()
        bytes = Cast<to = 2>(x)
        odd = Add(bytes, ones)
        shifted = BitShift<direction = "LEFT">(odd, counts)
        steps, scale, origin = DynamicQuantizeLinear(x)
        normal = MeanVarianceNormalization<axes = [1]>(x)
        large = Constant<value_float = 300.0>()
        raised = Add(x, large)
        halves = Cast<to = 10>(raised)
        length = ReduceL2<keepdims = 0>(halves)
    """
    outputs = "uint8[] shifted, uint8[] steps, float[] scale, float[] normal, float16[] length"
    run = Runner(byoc.compile(byoc.load(onnx_file(tmp_path, body, outputs), {"x": (1, 6)}), target))
    got = [y.ravel().tolist() for y in run(np.zeros((1, 6), "float32"))]
    assert got == [[1, 2, 128, 0, 0, 0], [0] * 6, [1], [0] * 6, [735]]


@both_targets
def test_an_old_opset_and_windows_that_are_padded_by_name(tmp_path, target):
    body = """
        part = Slice<starts = [1], ends = [6], axes = [1]>(x)
        image = Unsqueeze<axes = [0, 1]>(part)
        scales = Constant<value = float[4] {1, 1, 1, 2}>()
        twice = Upsample(image, scales)
        lower = MaxPool<kernel_shape = [1, 2], strides = [1, 2], auto_pad = "SAME_LOWER">(image)
        skips = MaxPool<kernel_shape = [1, 1], strides = [1, 5], auto_pad = "SAME_UPPER">(twice)
    """
    file = onnx_file(tmp_path, body, "float[] twice, float[] lower, float[] skips", opset=9)
    run = Runner(byoc.compile(byoc.load(file, {"x": (1, 6)}), target))
    got = [y.ravel().tolist() for y in run(np.arange(6, dtype="float32")[None])]
    assert got == [[1, 1, 2, 2, 3, 3, 4, 4, 5, 5], [1, 3, 5], [1, 3]]


@both_targets
def test_a_resized_pixel_halfway_between_two(tmp_path, target):
    places = {
        "half_pixel": lambda at, new: Fraction(2 * at + 1, 2 * new) * 6 - Fraction(1, 2),
        "align_corners": lambda at, new: Fraction(5 * at, max(new - 1, 1)),
        "asymmetric": lambda at, new: Fraction(6 * at, new),
    }
    places["pytorch_half_pixel"] = lambda at, new: places["half_pixel"](at, new) * (new > 1)
    cases = list(itertools.product(places, ("floor", "ceil"), (1, 11, 21, 28)))
    body = """
        axes = Constant<value_ints = [1, 2]>()
        ones = Constant<value_ints = [1, 1]>()
        image = Unsqueeze(x, axes)
        rows = Shape<end = 1>(x)
    """
    for number, (mode, side, new) in enumerate(cases):
        body += f"""
            width{number} = Constant<value_ints = [{new}]>()
            sizes{number} = Concat<axis = 0>(rows, ones, width{number})
            y{number} = Resize<
                coordinate_transformation_mode = "{mode}", nearest_mode = "round_prefer_{side}"
            >(image, , , sizes{number})
        """
    outputs = ", ".join(f"float[] y{number}" for number in range(len(cases)))
    file = onnx_file(tmp_path, body, outputs)
    results = Runner(byoc.compile(byoc.load(file), target))(np.arange(6, dtype="float32")[None])
    half = Fraction(1, 2)
    for (mode, side, new), got in zip(cases, results, strict=True):
        exact = [places[mode](at, new) for at in range(new)]
        wanted = [math.ceil(p - half) if side == "floor" else math.floor(p + half) for p in exact]
        assert got.ravel().tolist() == np.clip(wanted, 0, 5).tolist(), (mode, side, new)


@both_targets
def test_an_expansion_to_sizes_that_are_computed(tmp_path, target):
    body = """
        first = Constant<value_ints = [0]>()
        three = Constant<value_ints = [3]>()
        second = Constant<value_ints = [1]>()
        part = Slice(x, first, three, second)
        row = Squeeze(part, first)
        sizes = Cast<to = 7>(row)
        y = Expand(x, sizes)
    """
    run = Runner(byoc.compile(byoc.load(onnx_file(tmp_path, body), {"x": (1, 6)}), target))
    for sizes in ((2, 4, 1), (1, 1, 6)):
        x = np.array([[*sizes, 7, 8, 9]], "float32")
        np.testing.assert_array_equal(run(x)[0], x * np.ones(sizes, "float32"), strict=True)
    with pytest.raises(RuntimeError, match="expanded_2"):
        run(np.full((1, 6), 2, "float32"))


def test_arithmetic_on_onnx_shapes(tmp_path):
    body = """
        shape = Shape(x)
        first = Constant<value = int64[1] {0}>()
        two = Constant<value = int64[1] {2}>()
        back = Constant<value = int64[1] {-2}>()
        rest = Constant<value = int64[1] {-1}>()
        rows = Gather(shape, first)
        twice = Mul(rows, two)
        target = Concat<axis = 0>(twice, rest)
        split = Reshape(x, target)
        y = Slice(split, back, twice)
        z = Slice(x, first, two)
        w = Slice(split, two, rows)
    """
    outputs = "float[] y, float[] z, float[] w, int64[] target"
    run = Runner(byoc.compile(byoc.load(onnx_file(tmp_path, body, outputs)), "cpu"))
    for rows in (1, 5):
        x = np.arange(rows * 6, dtype="float32").reshape(rows, 6)
        wanted = x.reshape(-1, 3)[-2:], x[:2], x.reshape(-1, 3)[2:rows], [2 * rows, -1]
        for got, expected in zip(run(x), wanted, strict=True):
            np.testing.assert_array_equal(got, expected)


@pytest.mark.parametrize("name", ["m.pt2", "m.onnx", "model.bin"])
def test_a_state_dict_is_named_whatever_its_suffix(tmp_path, name):
    torch.save({"weight": torch.ones(2)}, tmp_path / name)
    with pytest.raises(byoc.ByocError, match=f"{name}: this is a PyTorch state dict"):
        byoc.load(tmp_path / name)
