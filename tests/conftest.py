import functools
import gc
import os
import shutil
import sys
from unittest import mock

import planted
import pupil
import pytest
import tiny
import torch
from tiny import LEGACY

import instrlens as il
from instrlens.cli import main

assert LEGACY or not os.environ.get("INSTRLENS_EXPECT_LEGACY"), "this run should be on TransformerLens 3"

torch.set_num_threads(1)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Keep the tests of a file, and those of a real model, in one process, so that their fixtures are made once."""
    for item in items:
        real = {"smol", "gpt2"}.intersection(item.fixturenames)
        if not item.get_closest_marker("xdist_group") and (real or not item.get_closest_marker("real")):
            item.add_marker(pytest.mark.xdist_group(min(real, default=item.path.stem)))


def pytest_collection_finish():
    """Spare the collector the libraries' objects. A study collects garbage at each change of model."""
    gc.freeze()


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """`folder(family)` is where that tiny model is saved."""
    return functools.cache(lambda family: tiny.save(family, tmp_path_factory.mktemp(family)))


@pytest.fixture(scope="session")
def build(folder):
    """`build(name)` is a new tiny model, which the test may change."""
    return lambda name: tiny.hooked(name) if name in tiny.HOOKED else il.load(folder(name), device="cpu")


@pytest.fixture(scope="session")
def shared(build):
    return functools.cache(build)


@pytest.fixture(params=tiny.MODELS)
def model(request, shared):
    """Each family as a bridge. Under TransformerLens 3, one bridge and two HookedTransformers."""
    return shared(request.param)


@pytest.fixture
def llama(shared):
    return shared("llama")


@pytest.fixture(params=["llama", *(["hooked-gemma"] if LEGACY else ())])
def fresh(request, build):
    """A new model of each class."""
    return build(request.param)


@pytest.fixture
def command(monkeypatch, capsys):
    """`command(*arguments)` runs `instrlens`, and gives its exit status, output and errors."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["instrlens", *map(str, arguments)])
        with pytest.raises(SystemExit) as stopped:
            main()
        return stopped.value.code or 0, *capsys.readouterr()

    return run


@pytest.fixture(scope="module")
def few_requests():
    """A fit has one open request to learn from, and one to be measured on."""
    opened = [il.Example("pick now", kind="open")], [il.Example("name now", kind="open")]
    with mock.patch("instrlens.fitting.requests.open_requests", lambda: opened):
        yield


@pytest.fixture(scope="session")
def smol():
    return il.load("HuggingFaceTB/SmolLM2-135M-Instruct", device="cpu")


@pytest.fixture(scope="session")
def gpt2():
    return il.load("gpt2", device="cpu")


@pytest.fixture(scope="session")
def pupil_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pupil")
    pupil.train(folder)
    return str(folder)


@pytest.fixture(scope="session")
def planted_folder(tmp_path_factory):
    return tiny.save("llama", tmp_path_factory.mktemp("planted"), num_hidden_layers=planted.DEPTH)


@pytest.fixture(scope="session")
def planted_model(planted_folder):
    return planted.silence(il.load(planted_folder, device="cpu"))


@pytest.fixture(scope="session")
def planted_pairs(planted_model):
    return planted.pairs(planted_model, 12)


@pytest.fixture(scope="session")
def planted_result(planted_model, planted_pairs):
    return il.find_onset(planted_model, planted_pairs, chat=False)


@pytest.fixture(scope="session")
def chromium():
    path = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if path is None:
        pytest.skip("Chromium is not on the PATH")
    return path
