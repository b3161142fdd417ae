"""A column is read in the one way that fits all its cells, or the option to pass is named."""

import numpy as np
import pandas as pd
import pytest

from dropmessage_kernels.train import data, predict, train
from dropmessage_kernels.train.config import Config

from .test_ordinary_tables import (  # noqa: F401
    COUNT,
    EDGES,
    NODES,
    QUICK,
    Y,
    in_scratch_folder,
    load,
)

STEPS = np.arange(COUNT)
DAYS = pd.Series(pd.Timestamp("2024-01-01") + pd.to_timedelta(STEPS, "D"))
MOMENTS = DAYS + pd.to_timedelta(STEPS * 11, "min")
SPANS = pd.Series(pd.to_timedelta(STEPS * 11, "min"))
AMOUNTS = STEPS * 1000.25


def as_days(times):
    return ((times - pd.Timestamp(0)) / pd.Timedelta(days=1)).tolist()


def written(form, marks=",."):
    return [format(a, form).translate(str.maketrans(",.", marks)) for a in AMOUNTS]


def read(cells, **options):
    graph = load(NODES.assign(own=cells), **options)
    return graph.features[1].kind, graph.values[1].tolist()


@pytest.mark.parametrize(
    "form",
    ["%Y-%m-%d", "%Y/%m/%d", "%d.%m.%Y", "%m/%d/%Y", "%d %b %Y", "%B %d, %Y", "%Y-%m-%dT%H:%M:%SZ",
     "%d/%m/%Y %H:%M:%S UTC", "%Y-%m-%d %I:%M %p", "%d%b%Y:%H:%M:%S", "%Y-%m-%d %H:%M GMT%z"],
)  # fmt: skip
def test_dates_that_one_format_fits(form):
    times = MOMENTS if "%M" in form else DAYS
    zoned = times.dt.tz_localize("UTC").dt.tz_convert("Europe/Berlin" if "%z" in form else "UTC")
    assert read(zoned.dt.strftime(form)) == ("dates", pytest.approx(as_days(times), abs=1e-6))


@pytest.mark.parametrize(
    ("form", "times"),
    [
        ("%d/%m/%Y", DAYS.where(DAYS.dt.day <= 12, DAYS[1])),
        ("%b-%y", DAYS - pd.to_timedelta(DAYS.dt.day - 1, "D")),
        ("%d-%b-%y", DAYS),
    ],
)
def test_dates_that_two_formats_fit_are_asked_about(form, times):
    with pytest.raises(ValueError, match=r"can be read with .* --date-format"):
        read(times.dt.strftime(form))
    assert read(times.dt.strftime(form), date_format=form) == ("dates", as_days(times))


@pytest.mark.parametrize("form", ["%Y-%d-%m", "%Y%m%d", "day %j of %Y"])
def test_a_given_format_wins_and_leaves_the_other_columns_alone(form):
    nodes = NODES.assign(own=DAYS.dt.strftime(form), seen=DAYS.dt.strftime("%d %b %Y"))
    graph = load(nodes, date_format=form)
    assert [own.tolist() for own in graph.values] == [NODES.amount.tolist(), *[as_days(DAYS)] * 2]


@pytest.mark.parametrize(
    ("cells", "options"),
    [
        (written(",.2f"), {}),
        (written(",.2f", ".,"), {}),
        (written(",.2f", "\xa0,"), {}),
        (written(".2f", ".,"), {}),
        (written(",.2f", "'."), {"thousands": "'"}),
    ],
)
def test_numbers_that_one_pair_of_marks_fits(cells, options):
    assert read(cells, **options) == ("numbers", AMOUNTS.tolist())


def test_a_mark_before_three_digits_is_asked_about():
    for mark, sep in ((",", ","), (".", ";")):
        NODES.assign(own=[f"{n + 1}{mark}250" for n in STEPS]).to_csv("n.csv", sep=sep, index=False)
        options = {"nodes": "n.csv", "edges": EDGES, "label": "y"}
        with pytest.raises(ValueError, match="--decimal, --thousands"):
            data.load(Config.of(**options))
        options |= {"features": "own"}
        assert data.load(Config.of(**options, thousands=mark)).values[0][0] == 1250
        assert data.load(Config.of(**options, decimal=mark)).values[0][0] == 1.25


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (np.where(STEPS % 3, "-", AMOUNTS.astype(str)), "row 3.*not a finite number.*--missing"),
        ([f"{a} kg" for a in AMOUNTS], "not a finite number"),
        ([f"${a}" for a in AMOUNTS], "not a finite number"),
        (DAYS.dt.strftime("%d/%m/%Y").mask(STEPS == 5, "2024-01-06"), "row 7.*--date-format"),
        (DAYS.dt.strftime("%d %b"), "--date-format"),
        (["train", "holdout", "test"] * 40, "'holdout' is not train.*--split-column"),
    ],
)
def test_a_column_that_nearly_has_a_kind_is_no_category(cells, message):
    with pytest.raises(ValueError, match=message):
        read(cells)


@pytest.mark.parametrize(
    "cells",
    [
        ["chip", "swipe", "3DS"] * 40,
        ["18-25", "26-35", "65+"] * 40,
        ["train", "bus", "car"] * 40,
        ["16 GB", "32 GB", "8 GB"] * 40,
        [f"192.168.100.{100 + n % 9}" for n in STEPS],
        [7, "none", "some"] * 40,
        pd.cut(AMOUNTS, 4),
    ],
)
def test_categories_in_files_and_frames(cells):
    nodes = NODES.assign(own=cells)
    for graph in (load(nodes), data.load(Config.of(nodes=nodes, edges=EDGES, label="y"))):
        assert graph.features[1].categories == sorted({str(cell) for cell in cells})


@pytest.mark.parametrize(("first", "options"), [("train", {}), ("-1", {"missing": "-1"})])
def test_a_dev_part_validates(first, options):
    graph = load(NODES.assign(part=[first, *(["train", "dev", "test"] * 40)[1:]]), **options)
    assert (graph.split(0).val.tolist(), len(graph.features)) == ([*range(1, COUNT, 3)], 1)


CLOCK = pd.Timestamp(0) + SPANS
SAME_KIND = {
    "flags": (NODES.amount < Y, (NODES.amount < Y) * 1),
    "flags as numbers": ((NODES.amount < Y) * 1, NODES.amount < Y),
    "another unit": (SPANS.astype("timedelta64[s]"), SPANS.astype("timedelta64[ms]")),
    "a duration as text": (SPANS, SPANS.astype(str)),
    "times of day": (CLOCK.dt.time, CLOCK.dt.strftime("%I:%M %p")),
    "hours and minutes": (CLOCK.dt.strftime("%H:%M"), SPANS),
    "dates as text": (MOMENTS, MOMENTS.dt.strftime("%d/%m/%Y %H:%M")),
}


@pytest.mark.parametrize(("before", "after"), SAME_KIND.values(), ids=SAME_KIND)
def test_predict_converts_to_the_saved_kind(before, after):
    run = train(nodes=NODES.assign(own=before), edges=EDGES, **QUICK)
    scores = predict(run.folder, nodes=NODES.assign(own=after), edges=EDGES).predictions
    assert scores["p(1)"].tolist() == pytest.approx(run.predictions["p(1)"].tolist(), abs=1e-6)
    shuffled = predict(run.folder, nodes=NODES.assign(own=after[::-1].array), edges=EDGES)
    assert not shuffled.predictions.equals(scores)


def test_predict_keeps_the_format_that_training_proved():
    nodes = NODES.assign(own=DAYS.dt.strftime("%d/%m/%Y"))
    run = train(nodes=nodes, edges=EDGES[:5], **QUICK)
    early = nodes.assign(own=nodes.own.where(DAYS.dt.day <= 12, "01/01/2024"))
    scores = predict(run.folder, nodes=early, edges=EDGES[:5]).predictions
    assert scores["p(1)"][101] == pytest.approx(run.predictions["p(1)"][101])


@pytest.mark.parametrize(
    ("before", "after"),
    [(SPANS, AMOUNTS), (AMOUNTS, SPANS), (DAYS, STEPS + 45_292), (["on", "off"] * 60, Y)],
)
def test_predict_refuses_another_kind(before, after):
    folder = train(nodes=NODES.assign(own=before), edges=EDGES, **QUICK).folder
    with pytest.raises(ValueError, match="column 'own'"):
        predict(folder, nodes=NODES.assign(own=after), edges=EDGES)


@pytest.mark.parametrize(
    ("cells", "is_named"),
    [
        (np.where(Y * (STEPS < 70), STEPS, -1), True),
        (np.where(Y * (STEPS < 70), "chargeback", np.array(["a", "b"])[STEPS % 2]), True),
        (np.where(STEPS < 70, STEPS, -1), False),
    ],
)
def test_a_column_that_nearly_decides_the_label_is_named(capsys, cells, is_named):
    assert len(load(NODES.assign(own=cells)).features) == 2
    assert ("warning: a value of 'own'" in capsys.readouterr().err) == is_named
