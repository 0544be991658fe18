"""A small ONNX model with each kind of initialiser, and its values for any seed."""

import numpy as np
import onnx

from tests.support.onnx_nodes import onnxruntime_results, parsed

FILTER = 'conv/"é"\n'
_BODY = """c = Conv<pads = [1, 1, 1, 1]>(x, filter)  s = Mul(c, gain)  f = Reshape(s, rows)
    p = MatMul(f, w)  q = Add(p, bias)  r = Mul(q, scale)  y = MatMul(r, last)"""
_SHAPES = {
    FILTER: (8, 8, 3, 3),
    "gain": (),
    "w": (32, 8),
    "bias": (8,),
    "scale": (8,),
    "last": (8, 8),
}
X = np.random.default_rng(9).standard_normal((3, 8, 2, 2)).astype("float32")


def tensors(seed):
    rng = np.random.default_rng(seed)
    weights = {
        name: np.array(rng.uniform(-1, 1, shape), "float32") for name, shape in _SHAPES.items()
    }
    return weights | {"rows": np.array([-1, 32])}


def model(values):
    proto = parsed("(float[batch, 8, 2, 2] x) => (y)", _BODY)
    proto.graph.node[0].input[1] = FILTER
    proto.graph.initializer.extend(onnx.numpy_helper.from_array(v, k) for k, v in values.items())
    return proto


def saved(folder):
    """With the values of the seed 0 as external data."""
    options = {"save_as_external_data": True, "location": "m.data", "size_threshold": 0}
    onnx.save(model(tensors(0)), folder / "m.onnx", **options)
    return folder / "m.onnx"


def assert_result(got, values, tolerance=1e-5):
    ((wanted,),) = onnxruntime_results(model(values), [[X]])
    assert np.linalg.norm(got - wanted) <= tolerance * np.linalg.norm(wanted)


# A change to the seed 1's tensors, where None removes one, and what the error must say.
FAULTS = {
    "missing": ({"bias": None}, "bias is missing"),
    "misshapen": ({"w": np.zeros((8, 32), "float32")}, "w .*shape.*32, ?8"),
    "mistyped": ({"gain": np.ones((), "float16")}, "gain is float16, and must be float32"),
    "structure": ({"rows": np.array([32, -1])}, "rows is part of the model's structure"),
    "too large": ({"w": np.full((32, 8), 1e5, "float32")}, "largest magnitude in w"),
    "too small": ({"scale": np.full(8, 1e-9, "float32")}, "largest magnitude in scale"),
}


def faulty(name):
    return {k: v for k, v in (tensors(1) | FAULTS[name][0]).items() if v is not None}
