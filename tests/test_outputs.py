"""A command refuses, before any work, an output that can't be written or that would replace another kind of file."""

import json
import os
import shutil
from pathlib import Path

import pytest

import instrlens as il

PAIRS = "base,source,base_answer,source_answer\nsay a,say b,a,b\n"
SAVED = Path(__file__).parent / "saved"
SNAPSHOT = "hub/models--lab--net/snapshots/abc"
STEP = "0123456789abcdef" * 4 + ".json"
FILES = {
    "pairs.csv": PAIRS,
    "replies.csv": "request,reply\na,b\nc,d\n",
    "model/config.json": "{}",
    "model/README.md": "Made with instrlens.",
    "model/original/weights.pth": "weights",
    "adapter/adapter_config.json": json.dumps({"base_model_name_or_path": "model"}),
    "judge/config.json": "{}",
    "elsewhere.safetensors": "weights",
    "hub/models--lab--net/blobs/123": "{}",
    "hub/models--lab--net/refs/main": "abc",
    "hub/models--lab--lora/snapshots/abc/adapter_config.json": json.dumps(
        {"base_model_name_or_path": "model"}
    ),
    "data/truthfulqa/TruthfulQA.csv": "Question",
    "cache/data/abc/TruthfulQA.csv": "Question",
    "cache/reasoners/v1.safetensors": "weights",
    f"steps/{STEP}": "{}",
    "m.gguf": "GGUF weights",
    "checks.py": "import helper\ndef check(reply): return helper.LIMIT > len(reply)",
    "helper.py": "LIMIT = 9",
    "empty.py": "",
    "notes.json": '{"about": {"format": "instrlens.onset"}}',
    "notes.html": '<!doctype html><title>Notes</title><meta name="generator" content="mine">',
    "a.partial.json": PAIRS,
    "a.partial.html": PAIRS,
    "a.unfinished.safetensors": "weights",
    "b.refused.safetensors": "weights",
}
ONSET = "onset --model model --dataset pairs.csv"
COMPARE = "compare --model model --task truthfulqa"
FIT = "fit --model model --instruction say --data replies.csv"
# Each output of each command, and the files of ours that it may replace.
OUTPUTS = {
    f"{ONSET} --out": ["onset-1.json", "onset-4.json", "rule_onset-1.json"],
    "sites --model model --dataset pairs.csv --out": ["sites-2.json"],
    f"{COMPARE} --out": ["comparison-3.json"],
    "theory --out": ["theory-1.json"],
    f"{FIT} --out": ["method-1.safetensors", "method-3.safetensors"],
    f"{ONSET} --html": ["page.html"],
    "sites --model model --dataset pairs.csv --html": ["page.html"],
    f"{COMPARE} --html": ["page.html"],
    "theory --html": ["page.html"],
}


class Started(Exception):
    """The command went on to its work."""


def contents():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


@pytest.fixture(autouse=True)
def desk(tmp_path, monkeypatch):
    def start(*arguments, **options):
        raise Started

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("INSTRLENS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    for work in ("cli.common.ModelOptions.load", "tasks.get", "theory.run_theory", "studies.run.Schedule"):
        monkeypatch.setattr(f"instrlens.{work}", start)
    for name, text in FILES.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    Path(SNAPSHOT).mkdir(parents=True)
    os.symlink("../../blobs/123", f"{SNAPSHOT}/config.json")
    os.symlink("../elsewhere.safetensors", "model/model.safetensors")
    os.symlink("pairs.csv", "soft.csv")
    os.symlink("model", "latest")
    os.symlink("m.gguf", "soft.gguf")
    os.symlink("loop", "loop")
    os.link("pairs.csv", "hard.csv")
    os.link("model/config.json", "hard.json")
    os.mkfifo("pipe")


def assert_refused(command, line, message):
    before = contents()
    status, _, error = command(*line.split())
    assert status == 1 and message in error
    assert contents() == before


@pytest.mark.parametrize("line", OUTPUTS)
def test_a_file_that_is_not_ours_is_never_replaced(command, line):
    links = ["soft.csv", "hard.csv", "soft.gguf", "model/model.safetensors", f"{SNAPSHOT}/config.json"]
    for name in [*FILES, *links, "~/pairs.csv", "new/../pairs.csv"]:
        assert_refused(command, f"{line} {name}", "would replace a file")


@pytest.mark.parametrize(
    "line",
    [
        "onset --model m.gguf --dataset pairs.csv --out m.gguf",
        "fit --model m.gguf --instruction say --data replies.csv --out soft.gguf",
        f"{FIT} --check checks.py:check --out helper.py",
        f"{ONSET} --out a.json",
        "sites --model model --dataset pairs.csv --html a.html",
        f"{FIT} --out a.safetensors",
        f"{FIT} --out b.safetensors",
    ],
)
def test_nor_is_an_input_or_a_file_where_unfinished_work_would_go(command, line):
    assert_refused(command, line, "would replace a file")


@pytest.fixture(scope="module")
def ours(tmp_path_factory):
    folder = shutil.copytree(SAVED, tmp_path_factory.mktemp("ours") / "saved")
    il.load_result(SAVED / "onset-3.json").save_html(folder / "page.html")
    return folder


@pytest.mark.parametrize("line", OUTPUTS)
def test_a_file_of_ours_is_replaced_only_by_its_own_kind(command, ours, line):
    for name in {"study-6.json", "latent-2.safetensors"}.union(*OUTPUTS.values()):
        shutil.copy(ours / name, "model/old")
        if name in OUTPUTS[line]:
            with pytest.raises(Started):
                command(*line.split(), "model/old")
        else:
            assert_refused(command, f"{line} model/old", "would replace a file")


@pytest.mark.parametrize(
    ("model", "out"),
    [
        ("~/model", "latest/tokenizer.json"),
        ("model", "model/adapter_config.json"),
        ("model", "model/generation_config.json"),
        ("model", "model/additional_chat_templates/default.jinja"),
        ("adapter", "model/tokenizer.json"),
        ("lab/lora", "model/tokenizer.json"),
        ("lab/net", f"{SNAPSHOT}/chat_template.jinja"),
    ],
)
def test_a_new_file_never_changes_a_model(command, model, out):
    assert_refused(
        command, f"onset --dataset pairs.csv --model {model} --out {out}", "would change the model"
    )


@pytest.mark.parametrize(
    "line",
    [
        "sites --model model --dataset key_value --html model/tokenizer.json",
        f"{FIT} --out model/adapter_model.safetensors",
        f"{COMPARE} --out model/tokenizer.json",
        f"{COMPARE} --judge chat:judge --out judge/tokenizer.json",
        f"{COMPARE} --task-judge classifier:judge#toxic --out judge/tokenizer.json",
    ],
)
def test_every_command_spares_its_models(command, line):
    assert_refused(command, line, "would change the model")


def test_a_new_folder_never_hides_a_hub_id(command):
    assert_refused(command, "onset --model lab/net --dataset pairs.csv --out lab/net/r.json", "in place of")
    with pytest.raises(il.InputError, match="in place of the model lab/net"):
        il.run_study(["lab/net"], ["pairs.csv"], out="lab/net")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"{ONSET} --out /proc/x.json", "not a writable folder"),
        (f"{ONSET} --out pairs.csv/r.json", "not a writable folder"),
        (f"{ONSET} --out {'x' * 300}", "too long"),
        (f"{ONSET} --html new/{'x' * 300}/r.html", "too long"),
        (f"{ONSET} --out pipe", "a device or a pipe"),
        (f"{ONSET} --out loop", "Can't write loop"),
        (f"{ONSET} --out ~/r --html r", "same file"),
        (f"{ONSET} --out done.json --html done.partial.json", "same file"),
        (f"{ONSET} --out r --html r/r.html", "needs as a folder"),
        (f"{COMPARE} --out r --checkpoint r", "needs as a folder"),
        (f"{COMPARE} --out r --html r.steps", "needs as a folder"),
        (f"{COMPARE} --out {'x' * 253}", "too long"),
        (f"{COMPARE} --checkpoint pairs.csv", "not a writable folder"),
        ("theory --html /proc/x.html", "not a writable folder"),
    ],
    ids=lambda value: value[:80],
)
def test_a_place_that_cant_be_written(command, line, message):
    assert_refused(command, line, message)


@pytest.mark.parametrize("out", ["model/r.json", "model/runs/config.json", f"{SNAPSHOT}/r.json"])
def test_a_harmless_output_is_allowed_and_its_check_leaves_nothing(command, out):
    before = contents()
    with pytest.raises(Started):
        command(*ONSET.split(), "--out", out)
    assert contents() == before


@pytest.mark.parametrize("name", ["study.json", "study.previous.json"])
def test_a_study_never_replaces_its_dataset(name):
    Path("out/store").mkdir(parents=True)
    Path("out", name).write_text(
        json.dumps({"base": "a", "source": "b", "base_answer": 1, "source_answer": 2})
    )
    with pytest.raises(il.InputError, match=f"{name}, which is not a study's"):
        il.run_study(["model"], [f"out/{name}"], out="out")


def test_a_study_checks_the_folder_for_its_figures(command):
    Path("out").mkdir()
    Path("out/figures").write_text("mine")
    Path("s.toml").write_text('models = ["model"]\ndatasets = ["pairs.csv"]\nout = "out"')
    assert_refused(command, "study s.toml --figures pdf", "not a writable folder")
