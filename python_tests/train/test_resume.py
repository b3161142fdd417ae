"""Stopping a run and taking it up again, and stopping early."""

import itertools
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from dropmessage_kernels.cli import main
from dropmessage_kernels.train import defaults, results
from dropmessage_kernels.train.model import ranges
from dropmessage_kernels.train.tasks import node

from .test_drop_rates import data_for

QUICK = "--epochs 4 --hidden 8 --layers 2 --no-baseline"


@pytest.fixture
def train(arrays, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("dropmessage_kernels.train.data.load_dataset", lambda *_: data_for("graph"))
    return lambda options, command="train": main(
        f"{command} --dataset {arrays} {QUICK} {options}".split()
    )


@pytest.fixture
def ctrl_c():
    """A shell's background jobs start with SIGINT ignored, and the trainer leaves it so."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def at_call(monkeypatch, owner, name, number, action):
    calls, original = itertools.count(1), getattr(owner, name)

    def wrapper(*arguments, **keywords):
        if next(calls) == number:
            action()
        return original(*arguments, **keywords)

    monkeypatch.setattr(owner, name, wrapper)


def signal_at_step(monkeypatch, step, number=signal.SIGTERM):
    at_call(monkeypatch, torch.optim.Adam, "step", step, lambda: signal.raise_signal(number))


def crash():
    raise OSError("the power is gone")


def assert_same_bits(*folders):
    def read(folder):
        content = json.loads((folder / "results.json").read_text())
        runs = [run for summary in content.get("all", [content]) for run in summary["runs"]]
        scores = [[run[name] for name in ("val", "test", "best_epoch", "epochs")] for run in runs]
        state = torch.load(folder / "model.pt")["state_dict"]
        weights = {name: value.numpy().tobytes() for name, value in state.items()}
        return sorted(os.listdir(folder)), scores, weights, (folder / "predictions.csv").read_text()

    first, second = (read(Path(folder)) for folder in folders)
    assert first == second


@pytest.mark.parametrize(
    ("options", "step"),
    [
        ("", 1),
        ("--runs 3 --dtype float16 --drop dropout", 6),
        ("--task link --drop edge", 2),
        ("--batch-size 40 --featureless embedding", 2),  # within an epoch
        ("--batch-size 40 --model gat", 4),  # its last step, so validation is stopped
        ("--dataset ogbg-molhiv --batch-size 2", 1),
    ],
)
def test_a_resumed_run_has_the_same_bits(train, ctrl_c, monkeypatch, capsys, options, step):
    assert train(f"{options} --out whole") == 0
    signal_at_step(monkeypatch, step)
    assert train(f"{options} --out parts") == 143
    assert "dropmessage train --resume parts" in capsys.readouterr().err
    signal_at_step(monkeypatch, 1, signal.SIGINT)
    assert train(f"{options} --out parts --resume") == 130
    monkeypatch.chdir("whole")
    assert main(["train", "--resume", "../parts"]) == 0
    assert_same_bits(".", "../parts")
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_a_resumed_run_keeps_the_defaults_that_it_started_with(train, monkeypatch):
    assert train("--out whole") == 0
    signal_at_step(monkeypatch, 2)
    assert train("--out parts") == 143
    monkeypatch.setitem(defaults._DEFAULTS["settings"], "node", {"dropout": 0.5})
    assert main(["train", "--resume", "parts"]) == 0
    assert_same_bits("whole", "parts")


def test_no_step_is_done_twice(train, monkeypatch):
    signal_at_step(monkeypatch, 6)
    assert train("--batch-size 40 --out parts") == 143
    at_call(monkeypatch, torch.optim.Adam, "step", 16 - 6 + 1, crash)
    assert main(["train", "--resume", "parts"]) == 0


@pytest.mark.parametrize(
    ("owner", "name", "call"),
    [
        (torch.optim.Adam, "step", 23),
        (torch, "save", 7),
        (ranges, "drop_message", 12),
        (results, "write_table", 1),
        (results, "write_json", 4),
    ],
)
def test_after_a_crash_compare_goes_on_from_the_last_interval(
    train, monkeypatch, owner, name, call
):
    options = "--drop node message --p 0.3 --runs 2 --epochs 2 --batch-size 50"
    monkeypatch.setattr("dropmessage_kernels.train.run.comparison.plot", lambda *_: None)
    assert train(f"{options} --out whole", "compare") == 0
    at_call(monkeypatch, owner, name, call, crash)
    assert train(f"{options} --out parts --checkpoint-every 0", "compare") == 1
    assert main(["compare", "--resume", "parts", "--checkpoint-every", "60"]) == 0
    assert_same_bits("whole", "parts")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("train --resume parts --lr 0.1", "with --lr 0.004"),
        ("train --resume parts --seed 0", "with --seed 3"),
        ("train --resume parts --dataset changed.npz", "the data has changed"),
        ("train --resume parts --out other", "name one folder"),
        ("train --resume", "name one folder"),
        ("train --resume absent", "has no checkpoint.pt"),
        ("train --resume damaged", "is damaged"),
        ("train --out parts", "pass --resume"),
        ("compare --resume parts", "started by `dropmessage train`"),
    ],
)
def test_refusals_keep_the_checkpoint(train, arrays, monkeypatch, capsys, words, message):
    signal_at_step(monkeypatch, 1)
    assert train("--seed 3 --out parts") == 143
    saved, changed = Path("parts/checkpoint.pt").read_bytes(), dict(np.load(arrays))
    changed["x"][5, 0] += 1
    np.savez("changed.npz", **changed)
    Path("damaged").mkdir()
    Path("damaged/checkpoint.pt").write_bytes(saved[:1000])
    assert main(words.split()) == 1
    assert message in capsys.readouterr().err
    assert Path("parts/checkpoint.pt").read_bytes() == saved


def test_one_command_line_starts_and_succeeds_once_finished(train, monkeypatch, capsys):
    assert train("--out saved --resume") == 0
    summary = capsys.readouterr().out.splitlines()[-1]
    (partial := Path("saved", f".{'a' * 32}.partial")).touch()
    at_call(monkeypatch, torch.optim.Adam, "step", 1, crash)
    assert train("--out saved --resume") == 0
    assert (capsys.readouterr().out.splitlines(), partial.exists()) == ([summary], False)
    assert train("--out saved --resume --runs 2") == 1
    assert "with --runs 1" in capsys.readouterr().err


def test_a_folder_is_for_one_command_at_a_time(train, monkeypatch, capsys):
    statuses = []
    at_call(monkeypatch, torch.optim.Adam, "step", 1, lambda: statuses.append(train("--out run")))
    assert (train("--out run"), statuses) == (0, [1])
    assert "another command is training into run" in capsys.readouterr().err


def test_patience_counts_epochs_since_the_best_one(train, monkeypatch):
    scores = iter([0.5, 0.4, 0.6, 0.6, 0.1, 0.2])
    monkeypatch.setattr(node.Classification, "score", lambda *_: next(scores))
    assert train("--epochs 99 --patience 3 --out saved") == 0
    [run] = json.loads(Path("saved/results.json").read_text())["runs"]
    assert (run["best_epoch"], run["epochs"], run["val"]) == (3, 6, 0.6)


@pytest.mark.slow
def test_three_ranks_under_ddp(pytestconfig, arrays, tmp_path):
    """Three, because the sum of two ranks' gradients is the same in any order."""
    launcher = f"{sys.executable} -m torch.distributed.run --standalone --local-addr=127.0.0.1"
    command = f"{launcher} --nproc-per-node=3 -m {__name__} {arrays} {tmp_path}".split()
    job = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, timeout=180)
    assert job.returncode == 0, job.stderr.decode()
    assert_same_bits(tmp_path / "whole", tmp_path / "parts")
    assert main([*exact(arrays), "--out", str(tmp_path / "one")]) == 0
    torch.testing.assert_close(
        *(torch.load(tmp_path / name / "model.pt")["state_dict"] for name in ("one", "three"))
    )


def exact(arrays):
    """Without a random draw after the order of the first epoch, so ranks change nothing."""
    options = "--batch-size 50 --fanout all --drop none --dtype float64 --dropout 0"
    return f"train --dataset {arrays} --epochs 1 --hidden 8 {options}".split()


def on_each_rank(arrays, folder):
    """All commands share one process group, which torchrun can set up only once."""
    torch.distributed.init_process_group("gloo")
    patch, words = pytest.MonkeyPatch(), f"train --dataset {arrays} {QUICK} --batch-size 40"
    patch.setenv("WORLD_SIZE", "1")
    patch.setattr(ranges, "RANGE_EDGES", 600)
    assert main([*exact(arrays), "--out", f"{folder}/three"]) == 0
    assert main(f"{words} --out {folder}/whole".split()) == 0
    if torch.distributed.get_rank() == 1:
        signal_at_step(patch, 2)
    assert main(f"{words} --out {folder}/parts".split()) == 143
    assert main(["train", "--resume", f"{folder}/parts"]) == 0
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    on_each_rank(*sys.argv[1:])
