"""Makes tables of the results of `pytest bench --results FILE`."""

import argparse
import json
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .tables import fill_page, from_dicts

Record = dict[str, Any]
Row = dict[str, object]
_MEASURED = ("seconds", "bytes", "graph_bytes", "rounds")
_GPU_PEERS = {
    "spmm": "bare SpMM",
    "autograd": "SpMM in autograd",
    "unfused": "unfused",
    "compiled": "compiled",
}


def read(path: Path) -> list[Record]:
    """Of several runs of one benchmark on one machine, the last."""
    records = [json.loads(line) for line in path.read_text().splitlines() if line.strip()]
    keys = (str([(k, v) for k, v in r.items() if k not in _MEASURED]) for r in records)
    return list(dict(zip(keys, records, strict=True)).values())


def fastest(record: Record, kind: str) -> str | None:
    """The fastest of the contenders named `kind` or `kind: ...`."""
    names = [name for name in record["seconds"] if name.partition(":")[0] == kind]
    return min(names, key=record["seconds"].get, default=None)


def _time(record: Record, kind: str) -> float:
    return record["seconds"][fastest(record, kind)]


def _ms(seconds: float) -> str:
    return f"{1e3 * seconds:,.{0 if seconds >= 0.1 else 1 if seconds >= 0.002 else 3}f}"


def _cell(record: Record) -> Row:
    return {"graph": record["graph"], "width": record["width"]}


def _spmm(r: Record) -> list[Row]:
    fused, plain = _time(r, "fused"), _time(r, "spmm")
    times = {"fused, ms": _ms(fused), "plain SpMM, ms": _ms(plain), "ratio": f"{fused / plain:.2f}"}
    if "p = 0" in r["seconds"]:
        times["ratio at p = 0"] = f"{r['seconds']['p = 0'] / plain:.2f}"
    return [_cell(r) | times | {"fastest SpMM": str(fastest(r, "spmm")).partition(": ")[2]}]


def _against_fused(r: Record, case: Row, names: list[Any]) -> list[Row]:
    """One row: our time, the others' as multiples of it, and the peak memory of each."""
    ours, row = r["seconds"]["fused"], dict(case)
    for name in names:
        taken = f"{_ms(ours)} ms" if name == "fused" else f"{r['seconds'][name] / ours:.2f} x"
        peak = round((r["bytes"][name] - r.get("result_bytes", 0)) / 1e6)
        row[name.partition(":")[0]] = f"{taken}, {peak:,} MB"
    if "unsupported" in r:
        row["unsupported"] = ", ".join(r["unsupported"])
    return [row]


def _unfused(r: Record) -> list[Row]:
    case = _cell(r) | {"pass": "forward + backward" if r["backward"] else "forward"}
    return _against_fused(
        r, case, [fastest(r, k) for k in ("fused", "spmm", "unfused", "compiled")]
    )


def _models(r: Record) -> list[Row]:
    return _against_fused(r, {"graph": r["graph"], "model": r["model"]}, list(r["seconds"]))


def _scale(r: Record) -> list[Row]:
    edges, step = r["edges"], r["bytes"]["fused"]
    row: Row = {
        "edges": f"{edges:,}",
        "ms": _ms(_time(r, "fused")),
        "ns per edge": f"{1e9 * _time(r, 'fused') / edges:.0f}",
        "Graph, bytes per edge": f"{r['graph_bytes'] / edges:.0f}",
        "step, bytes per edge": f"{step / edges:.0f}",
        "with inputs, GB": f"{(r['graph_bytes'] + r['input_bytes'] + step) / 1e9:.2f}",
    }
    return [row]


def _threads(r: Record) -> list[Row]:
    one, every = _time(r, "one thread"), _time(r, "fused")
    times = {"one thread, ms": _ms(one), "all, ms": _ms(every), "speed-up": f"{one / every:.2f}"}
    return [_cell(r) | times]


def _relative(r: Record, case: Row) -> list[Row]:
    """The first contender's time, and the others' as multiples of it."""
    (name, first), *others = r["seconds"].items()
    return [case | {f"{name}, ms": _ms(first)} | {n: f"{t / first:.2f}" for n, t in others}]


def _gather(r: Record) -> list[Row]:
    fused, probe = (4 * r["edges"] * r["width"] / _time(r, k) / 1e9 for k in ("fused", "gather"))
    rates = {"fused, GB/s": f"{fused:.1f}", "bare gather, GB/s": f"{probe:.1f}"}
    return [_cell(r) | rates | {"share": f"{fused / probe:.0%}"}]


def _build(r: Record) -> list[Row]:
    times = {
        f"{name}, ms": _ms(r["seconds"][name]) for name in ("one direction", "both directions")
    }
    step = {"forward + backward at width 64, ms": _ms(_time(r, "fused"))}
    return [{"graph": r["graph"], "edges": r["order"], **times, **step}]


def _overhead(r: Record) -> list[Row]:
    return [{"call": name, "µs": f"{1e6 * taken:.1f}"} for name, taken in r["seconds"].items()]


def _gpu(r: Record) -> list[Row]:
    ours = {kind: _time(r, kind) for kind in ("cuda", "triton") if fastest(r, kind)}
    best = min(ours.values())
    row = _cell(r) | {"dtype": r["dtype"]}
    row |= {f"{kind}, ms": _ms(taken) for kind, taken in ours.items()}
    for kind, peer in _GPU_PEERS.items():
        row[f"{peer} / best"] = f"{_time(r, kind) / best:.2f}" if fastest(r, kind) else "not run"
    row["fastest SpMM"] = str(fastest(r, "spmm")).partition(": ")[2]
    if "unsupported" in r:
        row["unsupported"] = ", ".join(r["unsupported"])
    if "moved_bytes" in r:
        row["best, GB/s"] = f"{r['moved_bytes'] / best / 1e9:,.0f}"
        row["copy, GB/s"] = f"{r['copy_bytes'] / _time(r, 'copy') / 1e9:,.0f}"
    return [row]


def _batches(r: Record) -> list[Row]:
    return _relative(r, {"graph": r["graph"], "model": r["model"], "edges": f"{r['edges']:,}"})


_ROWS: dict[str, Callable[[Record], list[Row]]] = {
    "spmm": _spmm,
    "unfused": _unfused,
    "models": _models,
    "steps": _models,
    "layers": _models,
    "pointwise": _models,
    "tiles": _models,
    "whole": _models,
    "growth": _models,
    "fresh": _batches,
    "scale": _scale,
    "threads": _threads,
    "variants": lambda r: _relative(r, _cell(r)),
    "order": lambda r: _relative(r, _cell(r) | {"p": r["p"]}),
    "sparse": lambda r: _relative(r, _cell(r) | {"non-zeros": f"{r['density']:.1%}"}),
    "epoch": lambda r: _relative(r, {name: r[name] for name in ("graph", "model", "threads")}),
    "gather": _gather,
    "build": _build,
    "overhead": _overhead,
    "gpu": _gpu,
    "small": _gpu,
    "batches": _batches,
    "cudnn": _models,
    "sweep": lambda r: _relative(r, _cell(r) | {"dtype": r["dtype"], "back end": r["backend"]}),
    "kernels": lambda r: _relative(r, {"graph": r["graph"], "kernel": r["kernel"]}),
}


def _title(record: Record) -> str:
    """A record that names no clock has wall times, from the best instruction set unless held."""
    clock = "device time" if "clock" in record else None
    return ", ".join(filter(None, [record["benchmark"], clock, record.get("held_to")]))


def _headline(records: list[Record]) -> str:
    large = [r for r in records if "arxiv" in r["graph"] or "flickr" in r["graph"]]
    if not large:
        return ""
    mean = statistics.geometric_mean(_time(r, "fused") / _time(r, "spmm") for r in large)
    return f"\n\nGeometric mean of {len(large)} ratios on ogbn-arxiv and Flickr: {mean:.2f}."


def _speed_ups(records: list[Record]) -> str:
    eager, compiled = (
        statistics.geometric_mean(r["seconds"][peer] / r["seconds"]["fused"] for r in records)
        for peer in ("no dropout", "no dropout, compiled")
    )
    return (
        f"\n\nIn the geometric mean, {eager:.2f} times as fast as eager stock, "
        f"and {compiled:.2f} times as fast as compiled stock."
    )


def tables(records: list[Record]) -> dict[str, str]:
    """A table for each benchmark, clock and instruction set."""
    result = {}
    for name, rows_of in _ROWS.items():
        for title in sorted({_title(r) for r in records if r["benchmark"] == name}):
            own = [r for r in records if _title(r) == title]
            result[title] = from_dicts([row for record in own for row in rows_of(record)])
            if name == "spmm" and "clock" not in own[0]:
                result[title] += _headline(own)
            if name in ("pointwise", "tiles") and "clock" not in own[0]:
                result[title] += _speed_ups(own)
    if records:
        result["machine"] = "; ".join(dict.fromkeys(record["machine"] for record in records))
    return result


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.report", description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("page", type=Path, help="a Markdown page to fill, or to create")
    options = parser.parse_args(argv)
    fill_page(options.page, tables(read(options.results)))


if __name__ == "__main__":
    main()
