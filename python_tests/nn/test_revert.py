"""Converted models that leave the process: reverted for an exporter, or pickled."""

import copy
import io
import itertools
import pickle
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import dropmessage_kernels as dm

from .test_same_model import WIDTH, assert_same, case

pytestmark = pytest.mark.filterwarnings("ignore:dm.convert", "ignore:.*builds its message matrix")


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("name", ["GCN", "GAT", "SAGE", "LG", "Transformer", "constructed"])
def test_torchscript_points_to_revert_which_works(name):
    stock, ours, x, edges = case("GCN" if name == "constructed" else name, "eval")
    if name == "constructed":
        ours = dm.nn.GCNConv(WIDTH, WIDTH, bias=False, aggregate_first=True).eval()
        ours.load_state_dict(stock.state_dict())
    ours(x, edges)
    for attempt in (torch.jit.script, lambda layer: torch.jit.trace(layer, (x, edges))):
        with pytest.raises(RuntimeError, match=r"dm\.revert"):
            attempt(ours)
    parameters = list(ours.parameters())
    assert dm.revert(ours) is ours
    assert type(ours) is type(stock)
    assert vars(ours).keys() == vars(stock).keys()
    assert all(a is b for a, b in zip(parameters, ours.parameters(), strict=True))
    assert b"dropmessage_kernels" not in pickle.dumps(ours)
    if name in ("GCN", "LG", "constructed"):
        assert_same(torch.jit.script(ours)(x, edges), stock(x, edges))


def test_onnx_export_points_to_revert(monkeypatch):
    _, ours, x, edges = case("GCN", "eval")
    monkeypatch.setattr(torch.onnx, "is_in_onnx_export", lambda: True)
    with pytest.raises(RuntimeError, match=r"ONNX.*dm\.revert"):
        torch.export.export(ours, (x, edges))


def test_a_refused_revert_changes_nothing():
    model = torch.nn.ModuleList([dm.nn.GCNConv(2, 2), dm.nn.DAGNN(2, 2)])
    with pytest.raises(ValueError, match=r"1 \(DAGNN\) has no counterpart"):
        dm.revert(model)
    assert type(model[0]) is dm.nn.GCNConv


@pytest.mark.parametrize("release", ["3ac2ee8", "21fe9ac", "03d8084"])
def test_models_pickled_by_a_release_give_their_results(release):
    """The results in training are those of 3ac2ee8's Python on kernels with today's mask."""
    path = Path(__file__).parents[1] / "saved" / f"converted_models_{release}.pt"
    released = torch.load(path, weights_only=False)
    torch.save(released, again := io.BytesIO())
    resaved = torch.load(io.BytesIO(again.getvalue()), weights_only=False)
    in_training = torch.load(path.with_name("converted_models_in_training.pt"))[release]
    assert len(released) >= 12
    for (name, saved), mode in itertools.product(
        [*released.items(), *resaved.items()], ("eval", "train")
    ):
        model = copy.deepcopy(saved["model"]).train(mode == "train")
        torch.manual_seed(1)
        expected = in_training[name] if mode == "train" else saved["eval"]
        assert_close(model(*saved["inputs"]), expected, msg=lambda text, n=name: f"{n}: {text}")
