"""The table and the plot of `dropmessage compare`."""

from typing import Any

from matplotlib.figure import Figure
from tabulate import tabulate

Summary = dict[str, Any]


def best_rates(summaries: list[Summary]) -> list[Summary]:
    """For each method, the rate with the best mean validation score."""
    methods = dict.fromkeys(summary["settings"]["drop"] for summary in summaries)
    return [
        max((s for s in summaries if s["settings"]["drop"] == method), key=lambda s: s["val_mean"])
        for method in methods
    ]


def score(summary: Summary, part: str) -> str:
    spread = f" ± {summary[f'{part}_std']:.4f}" if len(summary["runs"]) > 1 else ""
    return f"{summary[f'{part}_mean']:.4f}{spread}"


def table(summaries: list[Summary]) -> str:
    chosen = best_rates(summaries)
    winner = max(chosen, key=lambda summary: summary["val_mean"])
    rows = []
    for s in chosen:
        scores = score(s, "val"), score(s, "test"), "best on validation" * (s is winner)
        rows.append([s["settings"]["drop"], s["settings"]["p"], len(s["runs"]), *scores])
    header = ["drop", "p", "runs", f"val {winner['metric']}", f"test {winner['metric']}", ""]
    return tabulate(rows, header, "github", floatfmt=["g", "g", "g", ".4f", ".4f"])


def plot(summaries: list[Summary], file: Any) -> None:
    chosen, figure = best_rates(summaries), Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for place, summary in enumerate(chosen):
        scores = [record["test"] for record in summary["runs"]]
        axes.plot([place + 0.12] * len(scores), scores, ".", color="0.6")
        axes.errorbar(place, summary["test_mean"], summary["test_std"], fmt="oC0", capsize=4)
    labels = [f"{s['settings']['drop']}\np = {s['settings']['p']}" for s in chosen]
    axes.set_xticks(range(len(chosen)), labels)
    axes.set_ylabel(f"test {chosen[0]['metric']}: mean, deviation and runs")
    axes.set_title(f"{chosen[0]['dataset']}, rates chosen on validation", parse_math=False)
    figure.savefig(file, dpi=150, format="png")
