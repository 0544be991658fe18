"""What can be reduced, and how, for regions and for `byoc.runtime` alike."""

# In the order of `Reduction` in byoc/collective.h.
REDUCTIONS = ("sum", "prod", "min", "max", "avg")
REDUCING_KINDS = ("all_reduce", "reduce", "reduce_scatter")
_INTEGERS = tuple(f"{sign}int{bits}" for bits in (8, 16, 32, 64) for sign in ("", "u"))
REDUCIBLE = (*_INTEGERS, "float16", "bfloat16", "float32", "float64")
