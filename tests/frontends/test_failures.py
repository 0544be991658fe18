"""What a reason keeps of a framework's error."""

import pytest
from tvm import relax

from byoc.frontends.failures import first_line


def test_an_operator_is_given_by_its_name():
    x = relax.Var("x", relax.TensorType((2, 4, 3), "int32"))
    with pytest.raises(TypeError) as raised:
        relax.BlockBuilder().normalize(relax.op.nn.group_norm(x, x, x, 2, 1, [2]))
    assert first_line(raised.value).startswith(
        "relax.nn.group_norm expects that data must be float"
    )
