"""The manual's code runs, and each public name has what the reference needs."""

import re

import pytest

import dropmessage_kernels as dm
from dropmessage_kernels import train
from dropmessage_kernels.train.results import load_model

PUBLIC = [
    *(getattr(m, name) for m in (dm, dm.nn, dm.distributed) for name in m.__all__),
    train.train,
    train.predict,
    load_model,
]


def test_the_tutorial_runs(pytestconfig):
    page, names = (pytestconfig.rootpath / "docs/tutorial.md").read_text("utf-8"), {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), names)
    assert names["scores"][names["best"]][1] > 0.5  # of 4 classes


@pytest.mark.parametrize("public", [*filter(callable, PUBLIC)], ids=lambda public: public.__name__)
def test_it_has_an_example(public):
    assert ">>> " in public.__doc__
