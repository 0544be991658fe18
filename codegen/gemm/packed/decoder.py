"""Writes a run's steps as CUDA: `fetch` loads its words ahead of time, and `decode` does the rest.

Where that gives the same values, two weights share each instruction.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from ...cpp import braces, constants
from ...expr import scalars
from ...expr.dtypes import DTYPES, FP8
from ...expr.indices import Atom, Axis, Given, Index, Quotient
from ...pointwise.spec import Access
from .runs import Run, fits, whole_numbers

_PAIRED = ("add", "subtract", "multiply")
# The bits of the number from which on a type counts in ones.
_COUNTING_FROM = {"float16": 0x6400, "bfloat16": 0x4300}


class _Bits(NamedTuple):
    """An integer's lowest `width` bits are those of `word >> shift`."""

    word: str
    shift: int
    width: int


def _is_across_lines(access: Access, run: Run) -> bool:
    """Whether the next line's words are nearer than the next run's."""

    def stride(axis: Axis) -> int:
        terms = access.index.terms
        return max(abs(factor.factor) for atom, factor in terms if axis in Index.of(atom).atoms())

    is_indexed = {run.line, run.run} <= set(access.index.atoms())
    return is_indexed and stride(run.line) < stride(run.run)


class Decoder:
    """`packed` are the tensors in the order of the kernel's parameters."""

    def __init__(self, run: Run, packed: Sequence[int]) -> None:
        self._run, self._steps, self._packed = run, run.steps, packed
        self._type = DTYPES[run.dtype].cuda
        self._names: dict[str, str] = {}
        self._scalars: dict[int, str] = {}
        self._fetched: dict[int, _Bits] = {}
        self._loads: list[str] = []
        self._lines: list[str] = []
        self._conditions: dict[str, list[str]] = defaultdict(list)
        self._across_lines = False
        self.words = 0
        self.checks = any(self._steps[number].op == "checked" for number in run.needed())
        self._plan_loads()

    def _atom(self, atom: Atom, args: Sequence[int]) -> str:
        if isinstance(atom, Axis):
            return "line" if atom == self._run.line else "run"
        if isinstance(atom, Given):
            return f"unsigned({self._scalar(args[atom.number])})"
        inner = self._index(atom.index, args)
        return f"({inner} / {atom.divisor})" if isinstance(atom, Quotient) else inner

    def _sum(self, index: Index, args: Sequence[int], kind: str) -> str:
        terms = (f"{kind}({self._atom(atom, args)}) * {factor} + " for atom, factor in index.terms)
        return f"{kind}({''.join(terms)}{index.offset})"

    def _index(self, index: Index, args: Sequence[int] = ()) -> str:
        return self._sum(index, args, "unsigned")

    def _inside(self, access: Access, args: Sequence[int] = ()) -> str:
        tests = (f"{self._index(guard.index, args)} < {guard.extent}" for guard in access.guards)
        return " && ".join(tests)

    def _address(self, access: Access, dtype: str, args: Sequence[int] = ()) -> str:
        """What cannot wrap lets the compiler reach neighbouring lines by constant offsets."""
        tensor = f"t.at[{self._packed.index(access.tensor)}]"
        offset = self._sum(access.index, args, "unsigned" if args else "int64_t")
        return f"static_cast<const {DTYPES[dtype].cuda}*>({tensor}) + {offset}"

    def _plan_loads(self) -> None:
        """What differs from run to run and from line to line is fetched, in aligned vectors."""
        run = self._run
        groups: dict[tuple[Access, str], dict[int, int]] = defaultdict(dict)
        for number in run.needed():
            step = self._steps[number]
            if step.op == "load" and not step.args and DTYPES[step.dtype].bytes <= 4:
                access = run.access(number)
                if access.axes() == {run.line, run.run}:
                    start = Access(access.tensor, Index(access.index.terms), access.guards)
                    groups[start, step.dtype][access.index.offset.factor] = number
        most = 0
        for (start, dtype), loads in groups.items():
            size = DTYPES[dtype].bytes
            if size * len(loads) > most:
                most, self._across_lines = size * len(loads), _is_across_lines(start, run)
            widest = math.gcd(16 // size, *(factor.factor for _, factor in start.index.terms))
            for first, number in sorted(loads.items()):
                if number in self._fetched:
                    continue
                count = math.gcd(widest, first)
                while any(first + at not in loads for at in range(count)):
                    count //= 2
                for at in range(count):
                    word, byte = divmod(4 * self.words + at * size, 4)
                    self._fetched[loads[first + at]] = _Bits(f"raw.at[{word}]", 8 * byte, 8 * size)
                address = self._address(run.access(number), dtype)
                test = f"if ({self._inside(start)}) " if start.guards else ""
                load = f"load_words<{count}, BesideWgmma>(raw.at + {self.words}, {address});"
                self._loads.append(test + load)
                self.words += -(-count * size // 4)

    def _named(self, kind: str, text: str) -> str:
        if (key := f"{kind} {text}") not in self._names:
            self._names[key] = f"v{len(self._names)}"
            self._lines.append(f"const {kind} {self._names[key]} = {text};")
        return self._names[key]

    def _scalar(self, number: int) -> str:
        if number not in self._scalars:
            step = self._steps[number]
            kind, is_constant = DTYPES[step.dtype].computes_as, step.op == "constant"
            text = scalars.literal(step) if is_constant else self._named(kind, self._text(number))
            self._scalars[number] = text
        return self._scalars[number]

    def _text(self, number: int) -> str:
        run, step = self._run, self._steps[number]
        dtype = DTYPES[step.dtype]
        if bits := self._fetched.get(number):
            return f"{dtype.computes_as}(lowest<{dtype.cuda}>({bits.word} >> {bits.shift}))"
        if step.op == "load":
            access = run.access(number)
            value = f"{dtype.computes_as}(*({self._address(access, step.dtype, step.args)}))"
            return f"{self._inside(access, step.args)} ? {value} : 0" if access.guards else value
        if step.op == "inside":
            return self._inside(run.access(number), step.args)
        if step.op == "index":
            return self._index(run.access(number).index, step.args)
        args = list(map(self._scalar, step.args))
        if step.op == "select":
            return "{} ? {} : {}".format(*args)
        if step.op == "checked":
            # One branch behind all look-ups lets them be on their way together.
            self._conditions[run.messages[int(step.value)]].append(args[1])
            return f"{args[1]} ? {args[0]} : 0"
        if step.op == "cast" and self._is_float(number) and number in run.ranges:
            return self._as_float(step.args[0])
        # The last step of a program is left unrounded, so this one must not be last.
        return scalars.cuda_text((*self._steps, scalars.Step("", "")), number, args, True)

    def _is_float(self, number: int) -> bool:
        return DTYPES[self._steps[number].dtype].computes_as == "float"

    def _as_float(self, number: int) -> str:
        """A byte's value is set into a float's fraction, since converting it is slow."""
        least, most = self._run.range_of(number) or (0, 0)
        if self._is_float(number) or self._run.known(number) is not None:
            return self._scalar(number)
        bits, sign = self._bits(number), 0x80 * (least < 0)
        if bits.width < 8 or bits.shift % 8 or least < -0x80 or most + sign > 0xFF:
            return f"float({self._scalar(number)})"
        return f"byte_as_float<{bits.shift // 8}, {sign}>({bits.word})"

    def _bits(self, number: int) -> _Bits:
        step = self._steps[number]
        if number in self._fetched:
            return self._fetched[number]
        if step.op == "cast" and step.dtype != "bool" and not self._is_float(step.args[0]):
            bits = self._bits(step.args[0])
            return bits._replace(width=min(bits.width, 8 * DTYPES[step.dtype].bytes))
        if step.op in ("bitwise_and", "right_shift") and self._run.known(step.args[1]) is not None:
            bits, by = self._bits(step.args[0]), int(self._steps[step.args[1]].value)
            if step.op == "bitwise_and" and by > 0 and (by + 1).bit_count() == 1:
                return bits._replace(width=min(bits.width, by.bit_length()))
            if step.op == "right_shift" and 0 <= by < bits.width:
                return _Bits(bits.word, bits.shift + by, bits.width - by)
        return _Bits(f"uint32_t({self._scalar(number)})", 0, 32)

    def _uncast(self, number: int) -> int:
        """The earliest step that rounds to the same weight."""
        step = self._steps[number]
        if step.op != "cast":
            return number
        of_float = self._is_float(step.args[0]) and step.dtype in (self._run.dtype, "float32")
        return self._uncast(step.args[0]) if of_float or number in self._run.ranges else number

    def _is_exact(self, number: int) -> bool:
        """Whether the weights' type holds each of its values."""
        step, dtype = self._steps[number], self._run.dtype
        if step.op in ("load", "cast", "constant") and step.dtype in (dtype, *FP8):
            return True
        widens = step.op == "cast" and step.dtype == "float32" and self._is_exact(step.args[0])
        return widens or fits(self._run.range_of(number), dtype)

    def _biased(self, *two: int) -> tuple[str, int] | None:
        """Two small integers, set into the fractions of two floats; and what that adds to them."""
        two = tuple(map(self._uncast, two))
        ends = [end for number in two for end in self._run.range_of(number) or ()]
        if any(map(self._is_float, two)):
            return None
        base = whole_numbers(self._run.dtype)[1] // 2
        width = max(max(ends), ~min(ends)).bit_length() + (min(ends) < 0)
        if 1 << width > min(base, 256):
            return None
        words, selector = [], 0x4400
        for at, number in enumerate(two):
            if (bits := self._bits(number)).width < width:
                bits = _Bits(f"uint32_t({self._scalar(number)})", 0, 32)
            words.append(f"{bits.word} >> {bits.shift % 8}")
            selector += bits.shift // 8 * 0x11 << 8 * at
        sign = 1 << width - 1 if min(ends) < 0 else 0
        masks = ((1 << width) - 1, _COUNTING_FROM[self._run.dtype] | sign)
        settings = ", ".join(map(hex, (selector, *(mask * 0x10001 for mask in masks))))
        return self._named("uint32_t", f"fields<{settings}>({', '.join(words)})"), base + sign

    def _applied(self, op: str, *pairs: str) -> str:
        return self._named("uint32_t", f"{op}_pairs<{self._type}>({', '.join(pairs)})")

    def _joined(self, low: str, high: str) -> str:
        return self._named("uint32_t", f"pair_of<{self._type}>({low}, {high})")

    def _pair(self, first: int, second: int) -> str:
        """Two steps' values, rounded to the weights' type, in one word."""
        run, (a, b) = self._run, map(self._uncast, (first, second))
        op, operands = self._steps[a].op, (*self._steps[a].args, *self._steps[b].args)
        is_plain = all(self._is_float(number) or number in run.ranges for number in (a, b))
        if a == b:
            return self._joined(self._scalar(a), self._scalar(b))
        # An fp32 result rounds to 16 bits as the exact one does.
        if op == self._steps[b].op in _PAIRED and is_plain and all(map(self._is_exact, operands)):
            lefts, rights = operands[::2], operands[1::2]
            right = self._pair(*rights)
            if op == "subtract" and (biased := self._biased(*lefts)):
                left, bias = biased
                if all(fits(run.range_of(number), run.dtype, bias) for number in rights):
                    zero = self._applied("add", right, self._joined(f"{bias}", f"{bias}"))
                    return self._applied(op, left, zero)
            return self._applied(op, self._pair(*lefts), right)
        if op == self._steps[b].op == "add" and is_plain:
            products = [self._steps[number] for number in operands[::2]]
            terms = [*zip(*(step.args for step in products), strict=False), operands[1::2]]
            is_fused = all((step.op, step.dtype) == ("multiply", "float32") for step in products)
            if is_fused and all(self._is_exact(number) for two in terms for number in two):
                return self._applied("multiply_add", *(self._pair(*two) for two in terms))
        if biased := self._biased(a, b):
            return self._applied("subtract", biased[0], self._joined(*[f"{biased[1]}"] * 2))
        return self._joined(self._as_float(a), self._as_float(b))

    def members(self) -> list[str]:
        """Of a struct that gemm/packed/words.cuh describes."""
        run, results = self._run, self._run.results
        if run.dtype in _COUNTING_FROM and len(results) > 1:
            words = list(map(self._pair, results[::2], results[1::2]))
            value = f"Words<{len(words)}>{{{braces(words)}}}"
        else:
            elements = [f"{self._type}({self._scalar(number)})" for number in results]
            value = f"Run::Elements{{{braces(elements)}}}"
        checks = [
            f'require<BesideWgmma>({" & ".join(conditions)}, "{message}");'
            for message, conditions in self._conditions.items()
        ]
        body = [*self._lines, *checks, f"return byoc::bit_cast<Run>({value});"]
        place = "const Tensors& t, int line, int run"
        return [
            constants("int", kLines=run.line.extent, kRuns=run.run.extent),
            constants("bool", kAcrossLines=self._across_lines),
            f"using Run = byoc::Vector<{self._type}, {len(results)}>;",
            f"using Raw = Words<{max(self.words, 1)}>;",
            "template <bool BesideWgmma = false>",
            f"BYOC_DEVICE static Raw fetch({place}) {{",
            *(f"  {line}" for line in ("Raw raw{};", *self._loads, "return raw;")),
            "}",
            "template <bool BesideWgmma = false>",
            f"BYOC_DEVICE static Run decode({place}, const Raw& raw) {{",
            *(f"  {line}" for line in body),
            "}",
        ]
