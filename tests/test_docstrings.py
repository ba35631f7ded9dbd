"""The docstrings are the API reference, so each public function has a whole one, and its example runs."""

import doctest
import inspect
import re

import pytest
import torch

import torchops

PUBLIC = {name: getattr(torchops, name) for name in torchops.__all__} | {"distributed": torchops.distributed.reduce}
FUNCTIONS = [name for name, value in PUBLIC.items() if inspect.isfunction(value)]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_docstring_gives_every_parameter_the_result_and_an_example(name):
    text, signature = inspect.getdoc(PUBLIC[name]), inspect.signature(PUBLIC[name])
    sections = dict(re.findall(r"^(\w+):\n((?:    .*\n?|\n)+)", text, re.MULTILINE))
    assert re.findall(r"^    \**(\w+):", sections.get("Args", ""), re.MULTILINE) == list(signature.parameters)
    assert "Returns" in sections or signature.return_annotation == "None"
    assert ">>>" in sections["Example"]


@pytest.mark.parametrize("name", [name for name, value in PUBLIC.items() if ">>>" in value.__doc__])
def test_the_example_runs(name, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    scope = {"torch": torch, "torchops": torchops}
    example = doctest.DocTestParser().get_doctest(inspect.getdoc(PUBLIC[name]), scope, name, None, 0)
    assert doctest.DocTestRunner(verbose=False).run(example).failed == 0
