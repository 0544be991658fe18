"""The shapes that a user gives for a model's inputs. A cached start reads this, and no TVM."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from ..codegen.errors import ByocError

# A size is a number, or a name for one that is left open.
Shapes = Mapping[str, Sequence[int | str]]


def check_names(given: Mapping[str, Any], inputs: Sequence[str]) -> None:
    for name in given:
        if name not in inputs:
            raise ByocError(f"there is no input {name}; there are {', '.join(inputs)}")


def fixed_sizes(declared: Mapping[str, Sequence[Hashable]], given: Shapes) -> dict[Any, int]:
    """The number that `given` sets for each symbolic size of the `declared` shapes."""
    check_names(given, list(declared))
    fixed: dict[Any, int] = {}
    for name, shape in given.items():
        if len(shape) != len(declared[name]):
            raise ByocError(f"{name} has {len(declared[name])} axes, not {len(shape)}")
        for axis, (size, wanted) in enumerate(zip(declared[name], shape, strict=True)):
            if isinstance(wanted, int) and wanted < 0:
                raise ByocError(f"axis {axis} of {name} cannot have the size {wanted}")
            if isinstance(size, int) and size != wanted:
                raise ByocError(f"the model fixes axis {axis} of {name} at {size}, not {wanted}")
            if isinstance(size, int) or isinstance(wanted, str):
                continue
            if fixed.setdefault(size, wanted) != wanted:
                raise ByocError(
                    f"axis {axis} of {name} must equal another axis, which is {fixed[size]}, "
                    f"not {wanted}"
                )
    return fixed


def main_of(mod: Any) -> Any:
    from tvm import relax

    if "main" not in mod or not isinstance(mod["main"], relax.Function):
        raise ByocError("a shape or dtype applies to the Relax function main, and there is none")
    return mod["main"]


def with_shapes(mod: Any, given: Shapes) -> Any:
    """`mod` with the symbolic sizes of `main` that `given` fixes replaced by numbers."""
    import tvm
    import tvm_ffi
    from tvm import ir, relax

    main = main_of(mod)
    declared = {
        str(param.name): [
            size.value if isinstance(size, ir.prim.IntImm) else tvm_ffi.StructuralKey(size)
            for size in param.ty.shape.values
        ]
        for param in main.params
        if isinstance(param.ty, relax.TensorType) and isinstance(param.ty.shape, relax.ShapeExpr)
    }
    fixed = fixed_sizes(declared, given)
    plain = {key.key: size for key, size in fixed.items() if isinstance(key.key, ir.Var)}
    analyzer = tvm.sym.Analyzer()
    for var, number in plain.items():
        analyzer.bind(var, ir.prim.IntImm(var.ty, number))
    for key, size in fixed.items():
        if not analyzer.can_prove(key.key == size):
            raise ByocError(f"the size {key.key} cannot be {size}, unless other axes make it so")
    mod = mod.clone()
    mod["main"] = main.bind_symbolic_vars(plain)
    return mod
