"""Puts the region around a form of attention together, and builds its spec."""

from dataclasses import dataclass, replace

from ...codegen.attention import prologues
from ...codegen.attention.spec import (
    CAUSAL,
    EVERY_KEY,
    FEW_QUERIES,
    FLOATS,
    MAX_MASKS,
    MAX_STEP_OPERANDS,
    AttentionSpec,
    Band,
    Bounds,
    Causal,
    Exemption,
    Packed,
    Prologue,
    Sink,
)
from ...codegen.errors import Cause, Unsupported
from ...codegen.expr.sizes import ONE, Shape, product
from ...codegen.spec import with_readable_symbols
from ..graph.nodes import Node
from ..pointwise.lowering import RULES, programs_of
from ..pointwise.writes import WRITE
from ..region import Region, TensorTable, in_order, known_shape
from .access import Access, operand_accesses, output_access, over_scores
from .anchors import ANCHORS, form_at
from .feeds import Feed, Usable, feeds
from .forms import Form, Leeway
from .masks import ReadMask, read_masks
from .pages import Paged, is_aligned, paged
from .positions import INTEGERS
from .steps import ReadSteps, read_steps


def _sink_access(sink: Node, scores: Shape, usable: Usable) -> Access:
    ways = feeds(Feed((sink,)), "plain", usable)
    return next(over_scores(ways, known_shape(sink), (*scores[:2], ONE)))


def _packed(starts: tuple[Node, Node], table: TensorTable) -> Packed:
    rows, columns = starts
    if rows.dtype != columns.dtype or rows.dtype not in INTEGERS:
        raise Unsupported("the sequences' starts are not both int32 or both int64", Cause.DTYPE)
    if known_shape(rows) != known_shape(columns) or len(known_shape(rows)) != 1:
        raise Unsupported(
            "Q and K cannot be shown to hold as many sequences as each other", Cause.SYMBOLIC_SIZE
        )
    return Packed(table.enter(rows), table.enter(columns))


def _pages(form: Form, q: list[Access], usable: Usable) -> tuple[Paged, Paged] | None:
    """Only the kernel for few queries reads pages. Many queries repay a copy."""
    if form.starts or q[0].rows.symbols or q[0].rows.factor > FEW_QUERIES:
        return None
    if not ((k := paged(form.k, "scaled", usable)) and (v := paged(form.v, "plain", usable))):
        return None
    dtype = k.pool.feed.base.dtype
    query = next((access for access in q if access.feed.base.dtype == dtype), None)
    fits = query and dtype in FLOATS and dtype == v.pool.feed.base.dtype and is_aligned(query)
    return (k, v) if fits else None


@dataclass
class Attention:
    """A form, with the tensors that its region takes and gives."""

    form: Form
    q: Access
    k: Access
    v: Access
    out: Access
    steps: ReadSteps | None
    masks: list[ReadMask]
    sink: Access | None
    pages: tuple[Paged, Paged] | None

    @staticmethod
    def around(form: Form, usable: Usable) -> "Attention":
        out = output_access(form.out, usable)
        q, k = (operand_accesses(port, "scaled", usable) for port in (form.q, form.k))
        v = operand_accesses(form.v, "plain", usable)
        # The weights are rounded to V's type, which must not cost the result its accuracy.
        allowed = (form.v.node.dtype, out.feed.base.dtype)
        pages = _pages(form, q, usable)
        pages = pages if pages and pages[1].pool.feed.base.dtype in allowed else None
        if pages:
            k, v = ([part.pool] for part in pages)
        for dtype in (access.feed.base.dtype for access in v):
            chosen = [
                next((a for a in ways if a.feed.base.dtype == dtype), None) for ways in (q, k, v)
            ]
            if dtype in allowed and chosen[0] and chosen[1] and chosen[2]:
                scores = (product(m.extent for m in out.batch), chosen[0].rows, chosen[1].rows)
                steps = form.steps and read_steps(form.steps, scores, usable)
                masks = read_masks(form, scores, bool(steps and steps.may_hide), usable)
                sink = _sink_access(form.sink, scores, usable) if form.sink else None
                return Attention(
                    form, chosen[0], chosen[1], chosen[2], out, steps, masks, sink, pages
                )
        raise Unsupported("Q, K and V differ in dtype", Cause.DTYPE)

    @property
    def nodes(self) -> list[Node]:
        accesses = filter(None, (self.q, self.k, self.v, self.out, self.sink))
        parts = filter(None, (self.form, self.steps, *self.masks, *(a.feed for a in accesses)))
        return in_order(node for part in parts for node in part.nodes)

    def check_room(self) -> None:
        operands = self.steps.operands if self.steps else ()
        if (
            sum(len(m.accesses) for m in self.masks) > MAX_MASKS
            or len(operands) > MAX_STEP_OPERANDS
        ):
            raise Unsupported(
                f"attention reads at most {MAX_MASKS} masks and {MAX_STEP_OPERANDS} more tensors",
                Cause.MASK_COUNT,
            )

    def region(self, name: str) -> Region:
        nodes, result = self.nodes, self.out.feed.base
        core = {self.form.first}
        for node in nodes:
            if any(arg in core for arg in node.leaves()):
                core.add(node)
        for node in in_order(core - {result}):
            if node.escapes or not core.issuperset(node.users):
                raise Unsupported(
                    f"{node.name} is also needed outside attention", Cause.SHARED_VALUE
                )
        return Region(name, in_order(core), [result], [n for n in nodes if n not in core])

    def _limits(self) -> tuple[Causal, Band | None]:
        """Ends of the band that hide nothing are dropped, and one at the diagonal is causal."""
        causal, band, queries, keys = self.form.causal, self.form.band, self.q.rows, self.k.rows
        for mask in self.masks:
            band &= mask.band
            causal = "TopLeft" if mask.band.last == 0 else causal
        if causal != "BottomRight" and not self.form.starts:
            if not queries.symbols and band.first <= 1 - queries.factor:
                band = Band(last=band.last)
            if not keys.symbols and band.last >= keys.factor - 1:
                band = Band(first=band.first)
        return causal, None if band in (EVERY_KEY, CAUSAL)[: 1 + (causal != "none")] else band

    def _bounds(self, table: TensorTable) -> Bounds | None:
        sides = {side: access.view(table) for m in self.masks for side, access in m.bounds.items()}
        return Bounds(sides.get(0), sides.get(1)) if sides else None

    def _exemption(self, table: TensorTable) -> Exemption | None:
        rows = (read.exempt for read in self.masks for _ in read.accesses)
        return next((Exemption(n, own.view(table)) for n, own in enumerate(rows) if own), None)

    def spec(self, table: TensorTable) -> AttentionSpec:
        form, q, k, v = self.form, self.q, self.k, self.v
        if q.columns.symbols or v.columns.symbols:
            raise Unsupported("attention needs a static head size above zero", Cause.SYMBOLIC_SIZE)
        # Dynamo gives the K and the V of a growing cache a symbol each.
        unproven = k.rows != v.rows and k.rows.symbols and v.rows.symbols
        if q.columns != k.columns or not (k.rows == v.rows or unproven):
            raise Unsupported(
                "the sizes of Q, K and V cannot be shown to agree", Cause.SYMBOLIC_SIZE
            )
        views = [access.view(table) for access in (q, k, v, self.out)]
        masks = tuple(mask for read in self.masks for mask in read.lower(table))
        factor = q.feed.factor * k.feed.factor
        steps = self.steps and self.steps.lower(table, factor)
        sink = self.sink and Sink(self.sink.view(table))
        bounds, packed = self._bounds(table), form.starts and _packed(form.starts, table)
        pages = self.pages and (self.pages[0].lower(table), self.pages[1].lower(table))
        (causal, band), exemption = self._limits(), self._exemption(table)
        spec = AttentionSpec(
            tuple(table.tensors),
            table.argument_count,
            batch=product(mode.extent for mode in q.batch),
            queries=q.rows,
            keys=k.rows,
            depth=q.columns.factor,
            value_depth=v.columns.factor,
            q=views[0],
            k=views[1],
            v=views[2],
            out=views[3],
            scale=form.scale if steps else form.scale * q.feed.factor * k.feed.factor,
            masks=masks,
            late_scale=form.late_scale,
            causal=causal,
            guard=form.guard,
            band=band,
            bounds=bounds,
            packed=packed,
            steps=steps,
            sink=sink,
            pages=pages,
            value_rows=v.rows if unproven else None,
            exemption=exemption,
        )
        spec.validate()
        return spec


def attention_at(anchor: Node, free: Usable, usable: Usable) -> Attention | None:
    """Its form is made of `free` bindings, and the views around that of `usable` ones.

    Masks that the kernel has no room for become steps, and steps that it has none for, tensors.
    """
    leeway, failure = Leeway(), None
    while form := form_at(anchor, leeway, free):
        try:
            attention = Attention.around(form, usable)
            attention.check_room()
            return attention
        except Unsupported as reason:
            failure = failure or reason
        if len(form.masks) > MAX_MASKS:
            leeway = leeway._replace(masks=len(form.masks) - 1)
        elif form.steps and leeway.computes:
            leeway = Leeway(computes=False)
        else:
            raise failure
    return None


def fusable_attention(anchor: Node) -> Attention | None:
    """What the kernel would take at `anchor`, for a rewrite to ask before any region is claimed."""

    def free(node: Node) -> bool:
        return node.index >= 0 and node.segment == anchor.segment

    try:
        attention = attention_at(anchor, free, free)
        return attention if attention and attention.region("") else None
    except Unsupported:
        return None


def lower_attention(region: Region, table: TensorTable) -> AttentionSpec:
    usable = set(region.nodes).__contains__
    anchor = next(node for node in region.core if node.op in ANCHORS)
    if (attention := attention_at(anchor, usable, usable)) is None:
        raise Unsupported(
            "no kernel computes a softmax whose result no matmul takes", Cause.NO_ATTENTION
        )
    result, own = attention.out.feed.base, set(attention.nodes)
    stored = [node for node in region.outputs if node is not result]
    ahead = list(stored)
    for node in ahead:
        ahead += (arg for arg in node.leaves() if usable(arg) and arg not in ahead)
    is_pointwise = all(node.op in RULES or node.op in (WRITE, "split") for node in ahead)
    is_whole = in_order([*own, *ahead]) == region.nodes and result in region.outputs
    if not (is_pointwise and is_whole) or own.intersection(stored):
        raise Unsupported("the region holds more than one attention and the views around it")
    spec = attention.spec(table)
    if not stored:
        return with_readable_symbols(spec)
    before = programs_of(Region(region.name, in_order(ahead), stored), table)
    prologue = Prologue(before.programs, before.spans, before.written)
    spec = replace(spec, tensors=before.tensors, prologue=prologue)
    spec = with_readable_symbols(spec, signed=True)
    prologues.check(spec)
    return spec
