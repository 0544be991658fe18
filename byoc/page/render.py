"""Writes the page: the shares of the time, what TVM was left and why, and each function."""

import html
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import replace

from tvm import IRModule, relax

from ..codegen import gpu
from ..codegen.spec import Spec
from ..compiler import pipeline
from ..compiler.options import Options, resolve_target
from ..compiler.report import Report
from ..compiler.signature import PREPARED_SUFFIX, TRANSFORM_SUFFIX
from ..compiler.tables import one_line
from ..patterns.entry import EntryLike
from ..rewrites.bodies import ALREADY_FUSED
from ..timing.timings import Timings
from . import style
from .advice import ADVICE
from .drawing import Dot, graph_svg
from .estimates import LAUNCH_MICROSECONDS, TYPICAL_SIZE, card_for
from .repeats import fold
from .steps import Step, StepReader, Work

# A word of a pattern's name, and the colour that it gives.
_STYLES = {
    "nccl": "collective", "attention": "attention", "conv": "conv", "norm": "norm",
    "pointwise": "pointwise", "reduce": "reduction", "top_k": "reduction", "sort": "reduction",
    "": "matmul",
}  # fmt: skip
_TVM = "TVM"
_NAMES_SHOWN = 3


def _text(text: object) -> str:
    return html.escape(one_line(str(text)))


def _style(work: Work) -> str:
    if work.pattern is None:
        return _TVM
    return next(found for word, found in _STYLES.items() if word in work.pattern)


def _percent(part: float, whole: float) -> str:
    share = 100 * part / (whole or 1)
    return f"{share:.1f}%" if share >= 0.05 else "&lt;0.1%" if part else ""


def _table(headers: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    def line(tag: str, cells: Iterable[str]) -> str:
        return f"<tr>{''.join(f'<{tag}>{_text(cell)}</{tag}>' for cell in cells)}</tr>\n"

    return f"<table>{line('th', headers)}{''.join(line('td', row) for row in rows)}</table>"


def _some(names: list[str]) -> str:
    more = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + f" and {more} more" * (more > 0)


def _take_measured(steps: list[Step], timings: Timings) -> None:
    """Steps share the time of their region; TVM's share that of its kernels, by their estimates."""
    measured, estimated = (
        defaultdict[Spec | None, float](float),
        defaultdict[Spec | None, float](float),
    )
    for row in timings.kernels:
        measured[row.spec] += row.total
    for step in steps:
        estimated[step.spec] += step.microseconds
    for step in steps:
        step.microseconds *= measured[step.spec] / (estimated[step.spec] or 1)


def _summary(steps: list[Step], total: float, arch: str, origin: str) -> str:
    counts, times = Counter[str](), defaultdict[str, float](float)
    for step in steps:
        counts[_style(step.work)] += 1
        times[_style(step.work)] += step.microseconds
    shares = sorted(times.items(), key=lambda share: -share[1])
    bar = "".join(
        f'<i class="{kind}" style="width:{100 * time / (total or 1):.2f}%"></i>'
        for kind, time in shares
    )
    keys = " ".join(
        f'<span class="key {kind}"><i></i>{counts[kind]} {kind} '
        f'<span class="faint">{_percent(time, total)}</span></span>'
        for kind, time in shares
    )
    return (
        f"<p>Regions: {len(steps) - counts[_TVM]}. Operators left to TVM: {counts[_TVM]}. Kernels "
        f"are those for {arch}. Shares are of {total:,.1f} µs, {_text(origin)}.</p>"
        f'<div class="shares">{bar}</div><div>{keys}</div>'
    )


def _reasons(report: Report) -> str:
    """One row for each reason, however many layers give it."""
    rejected: dict[tuple[str, str, str], list[str]] = defaultdict(list)
    for row in report.left_behind:
        rejected[row.operator, row.reason, ADVICE[row.cause]].append(row.binding)
    if not rejected:
        return "<h2>Rejections</h2><p>None: every candidate is in a region.</p>"
    rows = ([op, _some(names), why, advice] for (op, why, advice), names in rejected.items())
    return "<h2>Rejections</h2>" + _table(
        ["operator", "results", "reason", "what would fix it"], rows
    )


class _Graphs:
    def __init__(self, report: Report, total: float) -> None:
        self._total = total
        self._rejections = {(row.binding, row.operator): row.reason for row in report.left_behind}
        self._notes = {(row.outputs[0], row.problem): row.notes for row in report.regions}

    def _row(self, step: Step, time: float) -> tuple[str, str, int]:
        """A step's markup, colour and height. `time` is that of all its repeats."""
        work, names = step.work, ", ".join(step.results)
        reason = self._rejections.get((step.results[0], work.label))
        remarks = [reason] if reason else self._notes.get((step.results[0], work.problem), [])
        tall = work.pattern is not None or reason is not None
        kind = "rejected" if reason else _style(work)
        label = f"<b>{_text(work.label)}</b>" if tall else _text(work.label)
        if tall:
            label += f" <small>{_text(' · '.join([names, *remarks]))}</small><br>"
        label += f" <small>{_text(work.problem)}</small>"
        kernels = ", ".join(work.kernels)
        bar = f'<i style="width:{min(100 * time / (self._total or 1), 100):.1f}%"></i>'
        height = style.REGION_HEIGHT if tall else style.OPERATOR_HEIGHT
        tip = _text("; ".join(filter(None, [names, work.problem, kernels, *remarks])))
        markup = (
            f'<div class="row {kind}{" region" * bool(work.pattern)}" style="height:{height}px" '
            f'title="{tip}"><div>{label}</div><div><small>{_text(kernels)}</small></div>'
            f'<div class="share">{_percent(time, self._total) + bar * tall}</div>'
            "</div>\n"
        )
        return markup, kind, height

    def draw(self, steps: list[Step]) -> str:
        """Repeated layers appear once, with the edges that lead into the first of them."""
        rows: list[str] = []
        dots: list[Dot] = []
        edges: set[tuple[int, int]] = set()
        places: list[int] = []
        y = 0
        for start, length, times in fold([step.work for step in steps]):
            places += [len(dots) + i for i in range(length)] * times
            if times > 1:
                heading = f'<div class="heading" style="height:{style.HEADING_HEIGHT}px">'
                rows.append(f'<div class="layer">{heading}{times} times in a row</div>')
                y += style.HEADING_HEIGHT
            for at, step in enumerate(steps[start : start + length], start):
                repeats = steps[at : start + length * times : length]
                markup, kind, height = self._row(step, sum(s.microseconds for s in repeats))
                edges.update((places[source], len(dots)) for source in step.sources)
                rows.append(markup)
                dots.append(Dot(y + height / 2, kind))
                y += height
            rows.append("</div>" * (times > 1))
        drawing = graph_svg(dots, edges, y)
        return f'<div class="graph">{drawing}<div class="rows">{"".join(rows)}</div></div>'


def explain_html(
    mod: IRModule,
    title: str = "model",
    arch: str | None = None,
    patterns: Iterable[EntryLike] | None = None,
    timings: Timings | None = None,
) -> str:
    """A page that needs no other file. It names the kernels of `arch`, this GPU, or else Hopper.

    Its shares of time are estimates, unless `timings` has what was measured of this module.
    """
    card, options = gpu.local_gpu(), Options(arch and resolve_target(arch), patterns)
    partition, report = pipeline.explained(mod, options)
    arch, parts = (
        options.target or (card.arch if card else gpu.HOPPER),
        pipeline.prepared(partition),
    )
    settings = None if arch == "cpu" else Options(arch).settings()
    card = card_for(arch)
    reader = StepReader(parts, partition.specs(), settings, card)
    functions = {
        str(var.name_hint): function
        for var, function in parts.functions_items()
        if isinstance(function, relax.Function)
        and not any(a in function.attrs for a in ALREADY_FUSED)
    }
    given = {str(var.name_hint) for var in mod.get_global_vars()}
    each_call: list[tuple[str, list[Step]]] = []
    once: list[tuple[str, list[Step]]] = []
    for name in sorted(given & set(functions)):
        is_split = name + PREPARED_SUFFIX in set(functions) - given
        each_call += reader.bodies(name, functions[name + PREPARED_SUFFIX * is_split].body)
        if is_split:
            once += reader.bodies(name, functions[name + TRANSFORM_SUFFIX].body)

    steps = [step for _, body in each_call for step in body]
    origin = (
        f"estimated as each kernel's floor on the {card.name} plus {LAUNCH_MICROSECONDS} µs for "
        f"its launch, with every symbolic size taken as {TYPICAL_SIZE}"
    )
    if timings is not None:
        _take_measured(steps, timings)
        origin = f"measured kernel by kernel on the {timings.card}"
    total = sum(step.microseconds for step in steps)
    graphs = _Graphs(report, total)
    sections = [f"<h1>{_text(title)}</h1>", _summary(steps, total, arch, origin), _reasons(report)]
    if report.left_out:
        rows = ([row.pattern, row.reason] for row in report.left_out)
        sections.append("<h2>Entries left out</h2>" + _table(["entry", "reason"], rows))
    sections += [f"<h2>{_text(name)}</h2>{graphs.draw(body)}" for name, body in each_call]
    sections += [
        f"<details><summary>{_text(name)}: work on weights, done once at load</summary>"
        f"{graphs.draw([replace(step, microseconds=0) for step in body])}</details>"
        for name, body in once
        if body
    ]
    policy = "default-src 'none'; style-src 'unsafe-inline'"
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">'
        f"<title>{_text(title)}: partition</title><style>{style.SHEET}</style></head>\n<body>"
        + "\n".join(sections)
        + "</body></html>\n"
    )
