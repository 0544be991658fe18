"""Writes a program as CUDA. Each step is an array over what a thread computes side by side."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from ..expr import scalars
from ..expr.dtypes import DTYPES
from ..expr.indices import Atom, Axis, Given, Index, Within
from ..expr.sizes import ONE, ZERO, product, static
from .runs import run_of
from .schedule import STAGE_BYTES, Schedule
from .spec import ACCESSING, REDUCTIONS, Access, Program

_HELD = "h"
_NEUTRAL = {"sum": 0, "max": -math.inf}


class _Value(NamedTuple):
    """`text` has a subscript for each of `dims`. If `stored`, it has its tensor's own type."""

    text: str
    dims: frozenset[str] = frozenset()
    stored: bool = False


def _joined(template: str, *values: _Value) -> _Value:
    dims = frozenset().union(*(value.dims for value in values))
    return _Value(template.format(*(value.text for value in values)), dims)


def _all(conditions: Iterable[_Value]) -> _Value:
    given = list(conditions)
    return _joined(" && ".join(["{}"] * len(given)) or "true", *given)


class _Writer:
    def __init__(self, program: Program, plan: Schedule) -> None:
        self.lines: list[str] = []
        self._program, self._plan, self._steps = program, plan, program.steps
        self._lanes = dict(zip(plan.lanes, "ab", strict=False))
        self._extents = {_HELD: plan.held} | {d: a.extent.factor for a, d in self._lanes.items()}
        self._held = frozenset([_HELD] if plan.held > 1 else [])
        self._axes = {axis: _Value(dim, frozenset([dim])) for axis, dim in self._lanes.items()}
        self._values: dict[int, _Value] = {}
        self._written: set[int] = set()
        self._row_axes = {*plan.loops.row, *(plan.lanes if plan.along_row else ())}
        self._row_axes.update(plan.lanes[-1:] * plan.taps)
        self._in_row: list[bool] = []
        for step in program.steps:
            own = step.op in ACCESSING and self._row_axes & self._access(step).axes()
            varies = bool(own) or any(self._in_row[arg] for arg in step.args)
            self._in_row.append(varies and step.op not in REDUCTIONS)
        self._has_row = _Value("true")

    def _access(self, step: scalars.Step) -> Access:
        return self._plan.loops.accesses[int(step.value)]

    def _each(self, statement: _Value) -> None:
        loops = (f"BYOC_EACH({d}, {n}) " for d, n in self._extents.items() if d in statement.dims)
        self.lines.append(f"{''.join(loops)}{statement.text};")

    def _define(self, kind: str, name: str, value: _Value) -> _Value:
        dims = [dim for dim in self._extents if dim in value.dims]
        if not dims:
            self.lines.append(f"{kind} {name} = {value.text};")
            return value._replace(text=name)
        self.lines.append(f"{kind} {name}{''.join(f'[{self._extents[d]}]' for d in dims)};")
        defined = value._replace(text=name + "".join(f"[{dim}]" for dim in dims))
        self._each(_joined("{} = {}", defined, value))
        return defined

    def _walk(self, name: str, axes: list[Axis], item: _Value) -> _Value:
        """Defines the axes at an item. One past the end repeats the last, and is not counted."""
        count = f"Index({product(axis.extent for axis in axes)})"
        has = self._define("bool", f"has_{name}", _joined(f"{{}} < {count}", item))
        rest = self._define("Index", name, _joined(f"{{}} ? {{}} : {count} - 1", has, item))
        for axis in reversed(axes):
            at = rest if axis is axes[0] else _joined(f"{{}} % Index({axis.extent})", rest)
            self._axes[axis] = self._define("Index", f"i{axis.number}", at)
            rest = _joined(f"{{}} / Index({axis.extent})", rest)
        return has

    def _spread(self, first: str, threads: int) -> _Value:
        return _Value(f"{first} + h * {threads}" if self._held else first, self._held)

    def _index(self, index: Index, args: tuple[int, ...]) -> _Value:
        def atom(atom: Atom) -> _Value:
            if isinstance(atom, Axis):
                return self._axes[atom]
            if isinstance(atom, Given):
                return _joined("Index({})", self._computed(args[atom.number]))
            if isinstance(atom, Within):
                return self._index(atom.index, args)
            divide = f"byoc::quotient<Index>({{}}, {atom.divisor})"
            return _joined(divide, self._index(atom.index, args))

        index = index.plain()
        terms = ["{}" if factor == ONE else f"Index({{}}) * {factor}" for _, factor in index.terms]
        terms += [f"Index({index.offset})"] * (index.offset != ZERO or not terms)
        return _joined(f"Index({' + '.join(terms)})", *(atom(a) for a, _ in index.terms))

    def _guards(self, step: scalars.Step, access: Access | None = None) -> _Value:
        return _all(
            _joined(f"{{}} < Index({guard.extent})", self._index(guard.index, step.args))
            for guard in (access or self._access(step)).guards
        )

    def _vector_start(self, step: scalars.Step) -> tuple[str, _Value] | None:
        """The lanes along which the access is one aligned vector, and where that starts."""
        access = self._access(step)
        for axis, dim in self._lanes.items():
            if axis.extent.factor.bit_count() > 1:  # the taps of a window
                continue
            rest = access.index - Index.of(axis)
            sizes = (rest.offset, *(factor for _, factor in rest.terms))
            if all(size.factor % axis.extent.factor == 0 for size in sizes):
                start = self._index(rest, step.args)
                if dim not in start.dims | self._guards(step).dims:
                    return dim, start
        return None

    def _vector_type(self, step: scalars.Step, dim: str) -> str:
        return f"byoc::Vector<{DTYPES[step.dtype].cuda}, {self._extents[dim]}>"

    def _load_run(self, name: str, step: scalars.Step) -> _Value | None:
        dtype = DTYPES[step.dtype]
        windows, taps = self._plan.lanes
        if step.args or not (run := run_of(self._access(step), windows, taps, 16 // dtype.bytes)):
            return None
        self._axes[run.axis] = _Value("k")
        kind = f"byoc::Run<{dtype.cuda}, {run.axis.extent}, {run.head}, {run.width}>"
        given = ", ".join(["[&](int k) {{ return {}; }}"] * 2)
        parts = self._index(run.access.index, step.args), self._guards(step, run.access)
        value = _joined(f"{kind}::load(t{run.access.tensor}, {given})", *parts)
        text, dims, _ = self._define(kind, name, value)
        return _Value(f"{text}[a * {run.stride} + b]", dims | {"a", "b"}, True)

    def _prefetch(self, step: scalars.Step, index: _Value) -> None:
        ahead, access = self._plan.ahead, self._access(step)
        if not ahead or step.value not in ahead.accesses or access.guards:
            return
        if all(isinstance(atom, Axis) for atom in access.atoms()):
            further = access.index.factor_of(ahead.axis) * static(ahead.places)
            there = f"{{}} + {ahead.places} < Index({ahead.axis.extent})"
            call = f"byoc::prefetch_to_l2(t{access.tensor} + {{}} + {further})"
            self._each(_joined(f"if ({there}) {call}", self._axes[ahead.axis], index))

    def _staged_rows(self, name: str, step: scalars.Step) -> tuple[_Value, str]:
        """Declares the block's rows. Gives a thread's element of them, and the call that copies."""
        plan, access = self._plan, self._access(step)
        count = plan.kept_threads * product(axis.extent for axis in plan.loops.row).factor
        self.lines.append(f"__shared__ __align__(16) {DTYPES[step.dtype].cuda} {name}[{count}];")
        start, threads = f"block * {count}", plan.kept_threads * plan.row_threads
        ends = [name, f"t{access.tensor} + {start}"][:: 1 if step.op == "load" else -1]
        total = product(axis.extent for axis in (*plan.loops.kept, *plan.loops.row))
        copy = f"byoc::copy_rows<{count}, {threads}>({', '.join(ends)}, Index({total}) - {start});"
        return _joined(f"{name}[{{}} - {start}]", self._index(access.index, step.args)), copy

    def _load(self, name: str, step: scalars.Step) -> _Value:
        access, kind = self._access(step), DTYPES[step.dtype].cuda
        if self._plan.taps and (run := self._load_run(name, step)):
            return run
        if step.value in self._plan.staged:
            element, copy = self._staged_rows(f"{name}_rows", step)
            self.lines += [copy, "__syncthreads();"]
            return self._define(kind, name, element)._replace(stored=True)
        if vector := self._vector_start(step):
            kind = self._vector_type(step, vector[0])
            value = _joined(f"{kind}::load(t{access.tensor} + {{}})", vector[1])
        else:
            value = _joined(f"t{access.tensor}[{{}}]", self._index(access.index, step.args))
        if access.guards:
            value = _joined(f"{{}} ? {{}} : {kind}{{{{}}}}", self._guards(step), value)
        text, dims, _ = self._define(kind, name, value)
        self._prefetch(step, vector[1] if vector else self._index(access.index, step.args))
        return (
            _Value(f"{text}[{vector[0]}]", dims | {vector[0]}, True)
            if vector
            else _Value(text, dims, True)
        )

    def _computed(self, number: int) -> _Value:
        value = self._value(number)
        kind = DTYPES[self._steps[number].dtype].computes_as
        return _joined(f"{kind}({{}})", value) if value.stored else value

    def _select(self, name: str, step: scalars.Step) -> _Value:
        dtype, (condition, *choices) = DTYPES[step.dtype], step.args
        stored = all(self._value(n).stored or self._steps[n].op == "constant" for n in choices)
        kind = dtype.cuda if stored else dtype.computes_as
        values = (self._value(n) if stored else self._computed(n) for n in choices)
        chosen = _joined(f"{{}} ? {kind}({{}}) : {kind}({{}})", self._computed(condition), *values)
        return self._define(kind, name, chosen._replace(stored=stored))

    @contextmanager
    def _over_row(self, steps: Iterable[int]) -> Iterator[None]:
        """Within it, the steps have their values at the thread's items of the row."""
        pending, seen = list(steps), set()
        while pending:
            if (number := pending.pop()) not in seen:
                seen.add(number)
                if self._in_row[number]:
                    pending += self._steps[number].args
                else:
                    self._value(number)
        if not self._plan.is_long:
            yield
            return
        plan, known = self._plan, dict(self._values)
        count, stride = product(a.extent for a in plan.loops.row), plan.held * plan.row_threads
        start = len(self.lines)
        self._has_row = self._walk("row", plan.loops.row, self._spread("first", plan.row_threads))
        yield
        head = f"for (Index first = row_thread; first < Index({count}); first += {stride}) {{"
        self.lines[start:] = [head, *(f"  {line}" for line in self.lines[start:]), "}"]
        self._values = known

    def _terms(self, step: scalars.Step) -> tuple[int, ...]:
        """A reduction's argument; behind a condition, if it is padded with what changes nothing."""
        source = self._steps[step.args[0]]
        if source.op != "select" or (padding := self._steps[source.args[2]]).op != "constant":
            return step.args
        return source.args[:2] if padding.value == _NEUTRAL.get(step.op) else step.args

    def _reduce(self, number: int) -> _Value:
        """With those that can share its pass over the row, and its barriers."""
        plan, name = self._plan, f"v{number}"
        step, numbers = self._steps[number], self._program.reductions_beside(number)
        kind, lanes = DTYPES[step.dtype].computes_as, frozenset(self._lanes.values())
        count = 1 if plan.along_row or not lanes else self._extents["a"]
        own = _Value("a", frozenset("a")) if count > 1 else _Value("0")
        totals = [_joined(f"{name}[{at * count} + {{}}]", own) for at in range(len(numbers))]
        combine = f"byoc::{step.op.capitalize()}<{kind}>"
        terms = [self._terms(self._steps[n]) for n in numbers]
        self.lines.append(f"{kind} {name}[{count * len(numbers)}];")
        for total in totals:
            self._each(_joined(f"{{}} = {combine}::start()", total))
        with self._over_row(n for own_terms in terms for n in own_terms):
            for total, (*conditions, source) in zip(totals, terms, strict=True):
                counts = _all([self._has_row, *map(self._computed, conditions)])
                update = f"if ({{0}}) {{1}} = {combine}::of({{1}}, {{2}})"
                statement = _joined(update, counts, total, self._computed(source))
                self._each(statement._replace(dims=lanes | self._held))
        stride = 1 if plan.along_row else plan.kept_threads
        self.lines.append(
            f"byoc::combine_threads<{combine}, {stride}, {plan.row_threads}>({name}, partial);"
        )
        self._values.update(zip(numbers, totals, strict=True))
        return self._values[number]

    def _value(self, number: int) -> _Value:
        if number not in self._values:
            self._values[number] = self._new_value(number)
            self._written.add(number)
        return self._values[number]

    def _new_value(self, number: int) -> _Value:
        step, name = self._steps[number], f"v{number}"
        if step.op == "constant":
            return _Value(scalars.literal(step))
        if step.op in REDUCTIONS:
            return self._reduce(number)
        if step.op in ("load", "select"):
            return (self._load if step.op == "load" else self._select)(name, step)
        if step.op == "inside":
            value = self._guards(step)
        elif step.op == "index" and (index := self._access(step).index).terms:
            value = self._index(index, step.args)
        elif step.op == "index":
            value = _Value(str(index.offset).replace("s", "size"))
        elif step.op == "checked":
            message = self._program.messages[int(step.value)]
            value = _joined(
                f'byoc_checked({{}}, {{}}, "{message}")', *map(self._computed, step.args)
            )
        else:
            args = list(map(self._computed, step.args))
            # A sum has no one order, so the rounding of its terms need not show either.
            shows = any(user.op != "sum" for user in self._steps if number in user.args)
            text = scalars.cuda_text(self._steps, number, [a.text for a in args], shows)
            value = _joined("", *args)._replace(text=text)
        return self._define(DTYPES[step.dtype].computes_as, name, value)

    def _stored_value(self, step: scalars.Step) -> _Value:
        source = self._steps[step.args[0]]
        if source.op == "cast" and DTYPES[source.dtype].computes_as == "float":
            return _joined("float({})", self._computed(source.args[0]))  # the store rounds
        return self._value(step.args[0])

    def _staged_length(self, step: scalars.Step) -> int:
        """Of the aligned run that the block's tile fills, if the stage holds it; else zero."""
        plan, index = self._plan, self._access(step).index
        if not plan.tile:
            return 0
        (lane,), length = plan.lanes, 1
        inside = {lane}
        for axis in reversed(plan.loops.kept):
            if product(a.extent for a in inside).factor < plan.tile * lane.extent.factor:
                inside.add(axis)
        for axis in sorted(inside, key=lambda axis: index.factor_of(axis).factor):
            if index.factor_of(axis) != static(length):
                return 0
            length *= axis.extent.factor
        others = [index.offset, *(factor for atom, factor in index.terms if atom not in inside)]
        size = length * DTYPES[step.dtype].bytes
        fits = size % 16 == 0 and size <= STAGE_BYTES
        return length if fits and all(other.factor % length == 0 for other in others) else 0

    def _store(self, step: scalars.Step, value: _Value, condition: _Value) -> None:
        access, kind = self._access(step), DTYPES[step.dtype].cuda
        if step.value in self._plan.staged:
            element, copy = self._staged_rows(f"t{access.tensor}_rows", step)
            self._each(_joined(f"if ({{}}) {{}} = {kind}({{}})", condition, element, value))
            self.lines += ["__syncthreads();", copy]
            return
        if length := self._staged_length(step):
            index = self._index(access.index, step.args)
            self._each(
                _joined(f"byoc::stage<{kind}>()[{{}} % {length}] = {kind}({{}})", index, value)
            )
            run = f"t{access.tensor} + {index.text} / {length} * {length}"
            self.lines.append(f"{{ const int h = 0, a = 0; byoc::unstage<{length}>({run}); }}")
            return
        if vector := self._vector_start(step):
            dim, start = vector
            made = f"{self._vector_type(step, dim)}::of([&](int {dim}) {{{{ return {{}}; }}}})"
            write = _joined(f"{made}.store(t{access.tensor} + {{}})", value, start)
            write = write._replace(dims=write.dims - {dim})
        else:
            index = self._index(access.index, step.args)
            write = _joined(f"t{access.tensor}[{{}}] = {kind}({{}})", index, value)
        self._each(_joined("if ({}) {}", condition, write))

    def _finish(self, results: list[int], conditions: list[_Value]) -> None:
        """Every load comes before the first store, so that none has to wait for one."""
        stores = [self._steps[n] for n in results if self._steps[n].op == "store"]
        values = list(map(self._stored_value, stores))
        for number in (arg for store in stores for arg in store.args[1:]):
            self._value(number)
        for number in results:
            if self._steps[number].op == "checked" and number not in self._written:
                self._value(number)
        for store, value in zip(stores, values, strict=True):
            self._store(store, value, _all(conditions))

    def _partial_words(self) -> int:
        """For each warp's totals, in the reduction that has the most."""
        plan, program = self._plan, self._program
        words = (
            len(program.reductions_beside(n)) * (1 + (self._steps[n].dtype == "int64"))
            for n in program.numbers_of(*REDUCTIONS)
        )
        lanes = 1 if plan.along_row else self._extents.get("a", 1)
        in_warp = 32 if plan.along_row else max(32 // plan.kept_threads, 1)  # of a row's threads
        return max(words, default=1) * lanes * plan.kept_threads * -(-plan.row_threads // in_warp)

    def write(self, waits: bool) -> None:
        plan, results = self._plan, scalars.results_of(self._steps)
        if not self._program.row:
            first = f"block * {plan.kept_threads * plan.held} + threadIdx.x"
            item = self._spread(first, plan.kept_threads)
            if plan.tile:  # threads past its end repeat its last item
                own = self._spread("threadIdx.x", plan.kept_threads)
                item = _joined(f"block * {plan.tile} + min({{}}, {plan.tile - 1}u)", own)
            has = self._walk("item", plan.loops.kept, item)
            self.lines += ["byoc::wait_for_earlier_kernels();"] * waits
            self._finish(results, [has])
            return
        inner = plan.row_threads if plan.along_row else plan.kept_threads
        kept, row = (f"threadIdx.x {op} {inner}" for op in ("/%" if plan.along_row else "%/"))
        self.lines.append(f"__shared__ __align__(16) uint32_t partial[{self._partial_words()}];")
        # The remainder tells nvcc which items every thread has.
        self.lines.append(f"const Index row_thread = {row} % {plan.row_threads};")
        if not self._program.stores_rows:
            # L2 holds the end of what was just written, and the next reader starts at the front.
            self.lines.append("block = gridDim.x - 1 - block;")
        first = f"block * {plan.kept_threads} + {kept}"
        has = self._walk("item", plan.loops.kept, _Value(first))
        if not plan.is_long:
            spread = self._spread("row_thread", plan.row_threads)
            self._has_row = self._walk("row", plan.loops.row, spread)
        self.lines.append("byoc::wait_for_earlier_kernels();")
        whole = [number for number in results if not self._in_row[number]]
        for number in self._program.numbers_of(*REDUCTIONS):
            self._value(number)
        if rest := [n for n in results if self._in_row[n] and n not in self._written]:
            with self._over_row(rest):
                self._finish(rest, [has, self._has_row])
        self._finish(whole, [has, _Value("row_thread == 0")])


def statements(program: Program, plan: Schedule, waits: bool = True) -> list[str]:
    """Of a function of `block`, the tensors `t0`..., and the symbols as `s0`... and `size0`..."""
    writer = _Writer(program, plan)
    writer.write(waits)
    return writer.lines
