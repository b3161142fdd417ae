"""Our scores beside the paper's, as Markdown tables and one figure."""

from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from dropmessage_kernels.train.config import METHODS

from ..tables import fill_page, from_dicts
from .sections import SECTIONS
from .store import Store
from .summary import SUMMARISED, missing, searched, spread, summary, with_published

CELL = ["dataset", "model", "variant", "epochs"]


def chosen_runs(runs: pd.DataFrame) -> pd.DataFrame:
    """Of a method's newest set-up, the rate whose first seed was best on validation."""
    if "setup" in runs:
        setup = runs["setup"].fillna("")
        newest = setup.groupby([runs[name] for name in (*CELL, "method")]).transform("last")
        runs = runs[setup == newest]
    first = runs[runs["seed"] == 0]
    best = first.loc[first.groupby([*CELL, "method"], sort=False)["val"].idxmax()]
    return best[[*CELL, "method", "p"]].merge(runs)


def _scores(runs: pd.DataFrame) -> str:
    rows = []
    for (dataset, model, variant, epochs, method, p), own in runs.groupby(
        ["dataset", "model", "shown", "epochs", "method", "p"], sort=False
    ):
        row = {"data": f"{dataset} {variant}".strip(), "model": model, "method": method}
        row |= {"p": p if str(method).partition(",")[0] in METHODS[1:] else "", "epochs": epochs}
        row |= {"runs": len(own), "ours": spread(own["test"])}
        own = own.dropna(axis=1, how="all")
        if "mad_gap" in own:
            row["MADGap x 100"] = spread(own["mad_gap"])
        elif "attacked" in own:
            attacked = pd.DataFrame(list(own["attacked"]))
            row |= {f"{budget} flipped": spread(attacked[budget]) for budget in attacked}
        else:
            row["paper"] = " ± ".join(f"{own[c].iloc[0]:.2f}" for c in ("mean", "std") if c in own)
        rows.append(row)
    return from_dicts(rows)


def _theory(records: list[dict[str, object]]) -> dict[str, str]:
    rows: dict[str, list[dict[str, object]]] = {}
    for record in records:
        row = {k: f"{v:.3g}" if isinstance(v, float) else v for k, v in record.items()}
        rows.setdefault(str(row.pop("check")), []).append(row)
    return {check: from_dicts(own) for check, own in rows.items()}


def _draw(depth: pd.DataFrame, attack: pd.DataFrame, path: Path) -> None:
    """Figures 2 and 3, for the first data set and model of each."""
    figure = Figure(figsize=(9, 6), layout="constrained")
    (gap, accuracy), (loss, attacked) = figure.subplots(2, 2)
    for colour, method in enumerate(METHODS):
        style = {"color": f"C{colour}", "label": method}
        if len(own := _first_cell(depth, method)):
            by_layers = own.groupby(own["variant"].str.split().str[0].astype(int))
            for axes, column in ((gap, "mad_gap"), (accuracy, "test")):
                means = by_layers[column].mean()
                axes.errorbar(
                    means.index, means, by_layers[column].std(), marker="o", capsize=3, **style
                )
            loss.plot(own["losses"].dropna().iloc[0], linewidth=0.6, **style)
        if len(own := _first_cell(attack, method)):
            scores = pd.DataFrame(
                [{"0%": t} | a for t, a in zip(own["test"], own["attacked"], strict=True)]
            )
            attacked.errorbar(
                scores.columns, scores.mean(), scores.std(), marker="o", capsize=3, **style
            )
    gap.set(xlabel="layers", ylabel="MADGap")
    accuracy.set(xlabel="layers", ylabel="test accuracy")
    loss.set(xlabel="epoch", ylabel="training loss, 2 layers, first seed")
    attacked.set(xlabel="edges flipped by the attack", ylabel="test accuracy")
    (gap if len(depth) else attacked).legend()
    figure.savefig(path, dpi=100)


def _first_cell(runs: pd.DataFrame, method: str) -> pd.DataFrame:
    if runs.empty:
        return runs
    return runs.merge(runs[["dataset", "model", "epochs"]].head(1).assign(method=method))


def write_report(out: Path, page: Path) -> None:
    """Fills the page, and draws the figure beside it."""
    records = {section: Store(out / f"{section}.json").records for section in SECTIONS}
    theory = records.pop("theory")
    runs = {name: chosen_runs(pd.DataFrame(own)) for name, own in records.items() if own}
    every, tables = with_published(runs), {}
    if runs.keys() & SUMMARISED.keys():
        tables["summary"] = summary(every)
    if "deep" in runs:
        tables["searched"] = searched(every)
    text = page.read_text(encoding="utf-8") if page.exists() else ""
    for name in runs:  # a page with the summary needs no second table of the same runs
        if name not in SUMMARISED or "<!-- summary -->" not in text or f"<!-- {name} -->" in text:
            tables[name] = _scores(every[every["section"] == name])
    if records["depth"] or records["attack"]:
        depth, attack = (runs.get(name, pd.DataFrame()) for name in ("depth", "attack"))
        _draw(depth, attack, page.with_suffix(".png"))
        tables["figure"] = f"![MADGap, accuracy, loss and attack]({page.with_suffix('.png').name})"
    fill_page(page, tables | _theory(theory) | {"missing": missing(every)})
