"""The tables and the verdicts of the benchmark of whole models."""

import statistics
from collections import defaultdict
from typing import Any

from tabulate import tabulate

CONTENDERS = {
    "byoc": "byoc", "frozen": "frozen", "eager": "eager", "compile": "torch.compile",
    "tvm": "stock TVM",
}  # fmt: skip
# A figure of byoc's, whose it is held to, and the most that their ratio may be.
_LIMITS = {
    "error": ("error", "eager", 1.5),
    "memory": ("peak_mib", "compile", 1.1),
    "cold build": ("cold_build_seconds", "compile", 1.0),
}
Row = dict[str, Any]


def _figure(row: Row, contender: str, field: str) -> Any:
    return row.get(contender, {}).get(field)


def _ratio(row: Row, field: str, above: str, below: str) -> float | None:
    a, b = (_figure(row, name, field) for name in (above, below))
    return None if a is None or not b else a / b


def _limited(row: Row, name: str) -> float | None:
    field, peer, _ = _LIMITS[name]
    return _ratio(row, field, "byoc", peer)


def problems_of(row: Row) -> list[str]:
    found = [row["failure"]] if "failure" in row else []
    found += [f"{c}: {row[c]['failure']}" for c in CONTENDERS if "failure" in row.get(c, ())]
    for name, (_, peer, most) in _LIMITS.items():
        if (ratio := _limited(row, name)) is not None and not ratio <= most:
            found.append(f"byoc's {name} is {ratio:.2f} times {CONTENDERS[peer]}'s, over {most}")
    for peer in ("compile", "eager") if row.get("fuses_attention") else ():
        used = _figure(row, peer, "attention")
        if used is not None and (not used or "math" in str(used)):
            found.append(f"{peer} does not run a fused attention")
    return [f"{row['model']} {row['size']}: {problem}" for problem in found]


def _column(header: str, form: str, values: list[Any]) -> dict[str, list[str]]:
    """Nothing if no row has a value."""
    cells = ["-" if value is None else format(value, form) for value in values]
    return {header: cells} if set(cells) - {"-", ""} else {}


def print_table(rows: list[Row]) -> None:
    def figures(contender: str, field: str) -> list[Any]:
        return [_figure(row, contender, field) for row in rows]

    speed_ups = [_ratio(row, "microseconds", "compile", "byoc") for row in rows]
    table = {name: [row[name] for row in rows] for name in ("model", "size")}
    for contender, title in CONTENDERS.items():
        table |= _column(f"{title} µs", ".0f", figures(contender, "microseconds"))
    table |= _column("speed-up", ".2f", speed_ups)
    times = zip(rows, figures("byoc", "microseconds"), strict=True)
    shares = [row["floor"] / ours if ours and "floor" in row else None for row, ours in times]
    table |= _column("floor over byoc", ".0%", shares)
    table |= _column("byoc error", ".1e", figures("byoc", "error"))
    table |= _column("of eager's", ".2f", [_limited(row, "error") for row in rows])
    table |= _column("byoc MiB", ".0f", figures("byoc", "peak_mib"))
    table |= _column("of the peer's", ".2f", [_limited(row, "memory") for row in rows])
    table |= _column("cold build s", ".0f", figures("byoc", "cold_build_seconds"))
    table |= _column("peer's s", ".0f", figures("compile", "cold_build_seconds"))
    used = (" ".join(names or ()) for names in figures("compile", "attention"))
    table |= _column("peer's attention", "", [u.removeprefix("_scaled_dot_product_") for u in used])
    print(tabulate(table, "keys", "github", disable_numparse=True))
    pairs = zip(speed_ups, table["model"], strict=True)
    if known := [(speed_up, model) for speed_up, model in pairs if speed_up]:
        mean, (least, model) = statistics.geometric_mean(s for s, _ in known), min(known)
        print(
            f"\nspeed-up in {len(known)} of {len(rows)} cases: geometric mean {mean:.3f}, "
            f"worst {least:.3f} ({model})"
        )
    for name, (_, peer, most) in _LIMITS.items():
        ratios = [(r, row["model"]) for row in rows if (r := _limited(row, name)) is not None]
        if ratios:
            # NaN is the worst of all.
            worst, model = max(ratios, key=lambda pair: (pair[0] != pair[0], pair[0]))
            print(f"{name} over {CONTENDERS[peer]}'s, at most {most}: worst {worst:.2f} ({model})")


def print_kernels(row: Row) -> None:
    for contender in CONTENDERS:
        if kernels := _figure(row, contender, "kernels"):
            by_name = defaultdict(list)
            for name, microseconds in kernels:
                by_name[name[:90]].append(microseconds)
            lines = [(name, len(t), sum(t), statistics.mean(t)) for name, t in by_name.items()]
            lines.sort(key=lambda line: -line[2])
            print(f"\n{row['model']} {row['size']}, {contender}")
            print(tabulate(lines, ["kernel", "launches", "µs", "each"], floatfmt=".1f"))
    if "floors" in row:
        print(f"\n{row['model']} {row['size']}: {row['floors']}")
