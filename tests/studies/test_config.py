"""`instrlens study` and its TOML file."""

import csv
from pathlib import Path

import pytest

import instrlens as il
from instrlens.studies.config import read_config

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_the_command_runs_a_file_from_any_folder(command, models, data, tmp_path, monkeypatch):
    home = tmp_path / "home"
    home.mkdir()
    (home / "model").symlink_to(models[1])
    with open(home / "mine.csv", "w", newline="") as file:
        rows = [[p.base, p.source, p.base_answer, p.source_answer] for p in data["for late"]]
        csv.writer(file).writerows([["clean", "source", "base_answer", "source_answer"], *rows])
    (home / "s.toml").write_text(
        'models = ["model"]\nchat = false\nmax_pairs = 6\n'
        'datasets = [{name = "mine.csv", columns = {base = "clean"}}, {name = "key_value", n = 2, seed = 3}]',
        encoding="utf-16",
    )
    monkeypatch.chdir(tmp_path)
    code, out, _ = command("study", "home/s.toml")
    study = il.load_result(home / "s-results" / "study.json")
    assert code == 0 and study.summary() in out
    assert (study.onset("model", "mine").layer, study.onset("model", "mine").n_pairs) == (4, 6)
    settings = study.onset("model", "key_value").settings
    assert (settings["dataset_size"], settings["dataset_seed"]) == (2, 3)


def test_a_failed_cell_gives_exit_status_1(command, tmp_path):
    (tmp_path / "s.toml").write_text('datasets = ["key_value"]\n[models]\nmine = "./none"')
    code, out, err = command("study", tmp_path / "s.toml", "--out", tmp_path / "elsewhere")
    assert code == 1 and "Failed: mine on key_value" in out and "1 of the cells failed" in err
    assert (tmp_path / "elsewhere" / "report.html").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('models = ["a"\ndatasets = []', "not valid TOML"),
        ('model = ["a"]', "'models'"),
        ("models = [3]", "Each of models"),
        ('datasets = [{name = "key_value", size = 3}]', "An option of key_value"),
        ('datasets = ["key_valeu"]', "'key_value'"),
        ('[[models]]\nname = "a"\nmax_pairs = 3', "Move it above"),
        ('[models]\nname = "a"', r"\[\[models\]\]"),
        ('tasks = [{name = "privacy", colour = 3}]', "takes no colour"),
        ("out = 3", "out must be a path"),
    ],
)
def test_a_mistake_in_the_file_is_named(tmp_path, text, message):
    (tmp_path / "s.toml").write_text(text)
    with pytest.raises(il.InputError, match=f"s.toml.*{message}"):
        read_config(tmp_path / "s.toml")


def test_tasks_take_their_options(tmp_path):
    (tmp_path / "s.toml").write_text(
        'seed = 2\ntasks = [{name = "privacy", filler = 3, max_new_tokens = 29}]'
    )
    [task] = read_config(tmp_path / "s.toml")["tasks"]
    assert task.test == il.tasks.get("privacy", filler=3, seed=2).test and task.max_new_tokens == 29


@pytest.mark.parametrize("name", ["paper_study", "smollm2_study"])
def test_an_example_study_runs_on_a_tiny_model(name, folder, tmp_path):
    options = read_config(EXAMPLES / f"{name}.toml")
    assert len(options["models"]) == 3 and len(options["datasets"]) == 6
    small = {
        "models": [folder("llama")],
        "datasets": [one[:1] for one in options["datasets"]],
        "out": tmp_path,
    }
    assert len(il.run_study(**options | small).to_frame().query("n_screened == 1")) == 6
