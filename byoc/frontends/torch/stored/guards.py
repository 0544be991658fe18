"""What was assumed of the open sizes before a build, and what the build added.

The first is part of the key. The second is stored: a build serves only sizes that meet it, and
its user must go on checking it, as if the build had just been made.
"""

from typing import Any

import sympy
from torch._guards import TracingContext

from ....caching.store import Uncacheable
from .notation import size_data, size_from


class Guards:
    def before(self) -> list[Any]:
        """Call it first, before the build."""
        self._sizes = sizes = TracingContext.get().fake_mode.shape_env
        self._count, self._ranges = len(sizes.guards), dict(sizes.var_to_range)
        self._replacements = dict(sizes.replacements)
        asserted = [a.expr for each in sizes.deferred_runtime_asserts.values() for a in each]
        return [
            [size_data(condition) for condition in (*(g.expr for g in sizes.guards), *asserted)],
            sorted(f"{symbol} {bounds}" for symbol, bounds in self._ranges.items()),
            sorted(f"{symbol} {value}" for symbol, value in self._replacements.items()),
            sorted(map(str, sizes.size_like)),
            repr(sizes.settings),
        ]

    def added(self) -> list[Any]:
        sizes = self._sizes
        conditions = [guard.expr for guard in sizes.guards[self._count :]]
        # A range can be narrowed, and a symbol be replaced, with no guard.
        for symbol in (symbol for symbol in sizes.backed_var_to_val if symbol in self._ranges):
            old, new = self._ranges[symbol], sizes.var_to_range[symbol]
            if new.lower != old.lower:
                conditions.append(sympy.Ge(symbol, new.lower))
            if new.upper != old.upper:
                conditions.append(sympy.Le(symbol, new.upper))
            if (value := sizes.replacements.get(symbol)) != self._replacements.get(symbol):
                conditions.append(sympy.Eq(symbol, value))
        return list(map(size_data, conditions))

    def check(self, stored: list[Any]) -> None:
        values = self._sizes.backed_var_to_val
        for condition in map(size_from, stored):
            if condition.xreplace(values) not in (True, sympy.true):
                raise Uncacheable(f"it assumes that {condition}")

    def assume(self, stored: list[Any]) -> None:
        for condition in map(size_from, stored):
            self._sizes.evaluate_expr(condition)
