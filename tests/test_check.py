"""`instrlens check`, and files as the dataset of `instrlens onset`."""

import io
import shutil
import sys
from pathlib import Path

import pytest
import tiny

import instrlens as il
from instrlens.cli.check import verdicts
from instrlens.experiment.examples import Drop
from instrlens.models import load_encoder

PAIRS = """Pairs for a test
clean,source,base_answer,source_answer
please say the color now,please say the animal now,red,cat
please say the color now,please say the first word now,red,cat
say the [INSTR]color[/INSTR] now,pick the [INSTR]name[/INSTR] now,red,cat

please say the color now,please say the animal now,red,cat
say the first word,say the last word,red,Red
say [INSTR]it[/INSTR] now,say [INSTR]it[/INSTR] now,red,cat
"""
FILE = ["--dataset", "pairs.csv", "--column", "base=clean"]


@pytest.fixture
def run(command, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    Path("pairs.csv").write_text(PAIRS)
    return command


@pytest.fixture
def check(run, folder, monkeypatch):
    """Runs on a model folder without weights, where TransformerLens can't be imported."""
    shutil.copytree(folder("llama"), "model", ignore=shutil.ignore_patterns("*.safetensors"))
    for name in {"transformer_lens", *(name for name in sys.modules if name.startswith("transformer_lens."))}:
        monkeypatch.setitem(sys.modules, name, None)
    return lambda *arguments: run("check", "--model", "model", *arguments)


def test_a_warning_gives_the_commands_own_flags(check):
    Path("ids.csv").write_text("base,source,base_answer,source_answer\nsay cat,say dog,5335,1757\n")
    _, _, error = check("--dataset", "ids.csv")
    assert "token_ids=True is --token-ids; token_ids=False is --no-token-ids." in error


def test_each_problem_is_named_by_its_line(check):
    code, out, _ = check(*FILE, "--no-chat")
    assert code == 1 and out.endswith("1 of 6 pairs align under model.\n")
    assert "The span of pairs.csv, line 3:" in out and "[' animal'] ' now'  at [4] of 6 tokens" in out
    assert "--align pad.\n  pairs.csv, line 4: 6 and 7 tokens" in out
    assert "[' color'] against [' first', ' word']" in out
    assert "pairs.csv, line 7: it repeats pairs.csv, line 3" in out
    blocks = {block.split()[0]: block for block in out.split("\n\n")}
    for reason, line in {"differ_outside_span": 5, "same_answer_token": 8, "same_prompt": 9}.items():
        assert f"pairs.csv, line {line}: " in blocks[reason]
    assert "3 of 6 pairs align" in check(*FILE, "--align", "pad", "--match-case")[1]


def test_overlong_prompts_are_listed_with_the_other_problems(check):
    Path("pairs.csv").write_text(PAIRS + f"{'red ' * 300}cat,{'red ' * 300}dog,red,cat\n")
    code, out, _ = check(*FILE, "--no-chat")
    assert code == 1 and "line 10: The prompt has 302 tokens, but the model's context holds 256" in out
    assert "line 7: it repeats pairs.csv, line 3" in out and "1 of 7 pairs align" in out


def test_a_terminal_without_unicode_gets_escapes(check, monkeypatch):
    Path("é.csv").write_text("\n".join(PAIRS.splitlines()[:3]))
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", terminal := io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
        assert check("--dataset", "é.csv", "--column", "base=clean")[0] == 0
    assert b"The span of \\xe9.csv, line 3" in terminal.buffer.getvalue()


def test_sound_pairs_pass_once_their_code_page_is_named(check):
    Path("pairs.csv").write_text("\n".join(PAIRS.splitlines()[:3]).replace("please", "é"), encoding="cp1252")
    code, _, error = check(*FILE)
    assert code == 1 and "pairs.csv, line 3: this is not UTF-8" in error and "--encoding" in error
    code, out, error = check(*FILE, "--encoding", "cp1252")
    assert code == 0 and "1 of 1 pairs align" in out and error == ""
    assert " of 3 pairs align" in check("--dataset", "letter_selection", "--n", 3)[1]


@pytest.mark.parametrize("name", ["check", "onset"])
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--dataset pairs.csv --n 2", "read whole"),
        ("--dataset pairs.csv", "--column base="),
        ("--dataset pairs.csv --column clean", "as in base=clean"),
        ("--dataset key_value --encoding cp1252", "applies to files"),
        ("--dataset other.csv", "must be a file or one of 'key_value'"),
        ("--dataset key_value", "config.json"),
    ],
)
def test_mistakes(run, name, arguments, message):
    code, _, error = run(name, "--model", "./missing", *arguments.split())
    assert code == 1 and message in error


def test_onset_reads_a_file_and_drops_what_check_does(run, folder):
    code, out, _ = run("onset", "--model", folder("llama"), *FILE, "--out", "r.json")
    result = il.load_result("r.json")
    assert code == 0 and result.dataset == "pairs" and "pairs.csv, line 4: unequal_length" in out
    pairs = il.datasets.read("pairs.csv", columns={"base": "clean"})
    drops = [one for one in verdicts(load_encoder(folder("llama")), pairs, None) if isinstance(one, Drop)]
    assert len(drops) == 5 and drops == [drop for drop in result.drops if drop.reason != "wrong_answer"]


@pytest.mark.model
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_the_tokenizer_alone_encodes_as_the_model_does(family, folder, shared):
    model = shared(family)
    for chat in (None, False):
        encoder = load_encoder(folder(family), chat=chat)
        assert encoder("say red").tokens.tolist() == il.encode(model, "say red", chat=chat).tokens.tolist()
        assert encoder.n_ctx == model.cfg.n_ctx
