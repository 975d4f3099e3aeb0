"""Checks from judges, from IFEval's checkers and from strings."""

import inspect
import json
import os
import pickle
import random
import sys

import pytest
import transformers
from judges.test_encoder_judges import save

import instrlens as il
from instrlens.scoring import Reply, Scorer
from instrlens.tasks import constraints, parse_check


def copied(check):
    return pickle.loads(pickle.dumps(check))


class Reads(il.judges.Judge):
    """Its probability is the text, read as JSON."""

    name = "reads"

    def probability(self, texts, label):
        return [json.loads(text) for text in texts]


class Echoes(il.judges.ChatJudge):
    """Its verdict is the judged text."""

    name = "echoes"

    def reply(self, prompts):
        self.asked = prompts
        return [json.loads(prompt.splitlines()[2])["text"] for prompt in prompts]


def test_a_judges_check_passes_from_the_threshold_up():
    check = copied(Reads().check("joy", threshold=0.7))
    assert [check(text) for text in ("0.69", "0.7", "1")] == [False, True, True]
    assert Scorer.of(check).name == "reads('joy') >= 0.7"


def test_a_chat_judge_takes_a_label_a_question_or_a_rubric():
    judge = Echoes()
    assert judge.check("joy")("1") and "Does the text express joy?" in judge.asked[0]
    assert not judge.check("Is it French?")("0") and "\n\nIs it French?\n0: no\n1: yes" in judge.asked[0]
    rubric = il.judges.Rubric("How formal?", ("casual", "neutral", "formal"))
    assert list(map(judge.check(rubric), "012")) == [False, True, True]
    assert list(map(judge.check(rubric, 1), "012")) == [False, False, True]


@pytest.mark.parametrize(
    ("check", "reply"),
    [
        (Echoes().check("joy"), "maybe"),
        (Echoes().check("Is it French?"), "2"),
        *((Reads().check("joy"), reply) for reply in ("null", "NaN", "7")),
    ],
)
def test_no_verdict_is_an_error_that_names_the_reply(check, reply):
    with pytest.raises(il.CheckError, match=f"On the reply '{reply}'.*The judge"):
        Scorer.of(check).verdict(Reply(reply))


@pytest.mark.parametrize(
    ("judge", "arguments", "message"),
    [
        (Reads(), ["Is it French?"], "reads no question"),
        (Reads(), [" "], "trait must be"),
        (Reads(), ["joy", 0], "above 0"),
        (Reads(), ["joy", 50], "at most 1"),
        (Echoes(), [il.judges.Rubric("Is it?", ("yes",))], "2 to 10 levels"),
    ],
)
def test_a_judge_refuses_what_it_cant_check(judge, arguments, message):
    with pytest.raises(il.InputError, match=message):
        judge.check(*arguments)


def test_a_classifiers_check_agrees_with_the_pipeline_and_travels_without_weights(tmp_path):
    folder = save(tmp_path, ["anger", "joy"])
    texts = ["cat", "dog cat dog dog", "joy .", "this text"]
    rows = transformers.pipeline("text-classification", folder, top_k=None, device="cpu")(texts)
    joy = [next(item["score"] for item in row if item["label"] == "joy") for row in rows]
    middle = sum(sorted(joy)[1:3]) / 2
    check = il.judges.Classifier(folder).check("joy", middle)
    assert list(map(check, texts)) == list(map(copied(check), texts)) == [score > middle for score in joy]
    assert len(pickle.dumps(check)) < 1000

    parsed = copied(parse_check(f"classifier:{folder}", trait="joy"))
    assert list(map(parsed, texts)) == [score >= 0.5 for score in joy]
    with pytest.raises(il.InputError, match="has no label 'fear'"):
        parse_check(f"classifier:{folder}", trait="fear")


def test_an_endpoints_check_is_pickled_and_named_without_the_key(monkeypatch):
    pytest.importorskip("openai")
    monkeypatch.setenv("OPENAI_API_KEY", "sk-made-up")
    spec = "openai:small@http://127.0.0.1:1/hidden/v1"  # No request is made.
    check = il.judges.parse(spec).check("joy")
    assert b"sk-made-up" not in pickle.dumps(check)
    assert copied(check).args[0]._client.api_key == "sk-made-up"
    assert parse_check(spec, trait="joy").__name__ == "openai:small@127.0.0.1('joy') >= 0.5"


@pytest.mark.xdist_group("ifeval")
class TestIFEval:
    @pytest.mark.parametrize(
        ("kind", "arguments", "passes", "fails"),
        [
            ("punctuation:no_comma", {"num_words": None}, "Yes.", "Yes, sir."),
            ("keywords:existence", {"keywords": ["cat", "owl"]}, "An owl, a cat.", "A cat."),
            ("detectable_format:number_bullet_lists", {"num_bullets": 0}, "None.", "* one"),
            (
                "language:response_language",
                {"language": "fr"},
                "Le chat est sur la table.",
                "The cat is here.",
            ),
        ],
    )
    def test_verdicts(self, kind, arguments, passes, fails):
        constraints.lm_eval_utils()  # Its first import draws random numbers.
        state = random.getstate()
        for check in (
            il.tasks.ifeval_check(kind, **arguments),
            parse_check(f"ifeval:{kind} {json.dumps(arguments)}"),
        ):
            assert list(map(copied(check), [passes, fails, " "])) == [True, False, False]
        assert random.getstate() == state

    def test_its_rule_makes_pairs(self):
        check = il.tasks.ifeval_check("startend:end_checker", end_phrase="Bye.")
        assert check.rule.startswith("Finish your response with this exact phrase Bye.")
        assert check.__name__ == 'ifeval:startend:end_checker{"end_phrase": "Bye."}'
        assert il.datasets.from_rule(check.rule, ["Hi"])[0].base.messages[0]["content"] == check.rule

    def test_a_doubtful_language_is_judged_the_same_each_time(self):
        check = il.tasks.ifeval_check("language:response_language", language="fi")
        assert len({check("Otec matka syn.") for _ in range(20)}) == 1

    @pytest.mark.parametrize(
        ("kind", "arguments", "message"),
        [
            ("no_comma", {}, "It has .*punctuation:no_comma"),
            ("keywords:existence", {}, r"needs \['keywords'\]"),
            ("keywords:existence", {"keywords": "cat"}, r"such as \['cat'\]"),
            ("punctuation:no_comma", {"most": 1}, "refuses"),
            (
                "keywords:letter_frequency",
                {"letter": "#", "let_frequency": 1, "let_relation": "at least"},
                "random",
            ),
            (
                "length_constraints:number_sentences",
                {"num_sentences": 2, "relation": "less than"},
                "punkt_tab",
            ),
        ],
    )
    def test_refusals(self, kind, arguments, message, monkeypatch):
        monkeypatch.setattr(constraints, "has_sentence_data", lambda: False)
        with pytest.raises(il.InputError, match=message):
            il.tasks.ifeval_check(kind, **arguments)

    def test_lm_evals_own_checker_works_as_it_is(self, llama):
        checker = constraints.lm_eval_utils().instructions_registry.INSTRUCTION_DICT["keywords:existence"](
            "id"
        )
        pairs = il.datasets.from_rule("be brief and say red", ["cat", "dog fox", "sun", "pick a name"])
        replies = [
            [reply.text for reply in il.generate(llama, [pair.base, pair.source], max_new_tokens=4)]
            for pair in pairs
        ]
        word = next(word for base, source in replies for word in base.split() if word not in source)
        checker.build_description(keywords=[word])
        result = il.find_onset(llama, pairs, check=checker.check_following, max_new_tokens=4)
        usable = [at for at, (base, source) in enumerate(replies) if word in base and word not in source]
        assert list(result.pair_indices) == usable and result.settings["check"] == "check_following"


@pytest.fixture
def checks(tmp_path, monkeypatch):
    """A folder that is not the current one, with a file of checks that imports its neighbour."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "words_of_checks.py").write_text("WORD = 'cat'")
    (tmp_path / "json.py").write_text(
        "from words_of_checks import WORD\nhas_cat = lambda reply: WORD in reply"
    )
    (tmp_path / "broken.py").write_text("def has_cat(reply:")
    return tmp_path


def test_a_files_check_is_found_from_its_folder_wherever_it_is_unpickled(checks, monkeypatch):
    monkeypatch.chdir(checks.parent)
    check = parse_check("json.py:has_cat", folder=checks.name)
    monkeypatch.chdir(checks)
    assert [copied(check)(reply) for reply in ("a cat", "a dog")] == [True, False]
    assert check.__name__ == "json.py:has_cat"
    assert sys.modules["json"] is json


def test_a_parsed_check_asks_for_the_messages_if_its_function_does(checks):
    (checks / "echo.py").write_text("echoes = lambda reply, messages: reply == messages[-1]['content']")
    check = copied(parse_check("echo.py:echoes", folder=checks))
    assert list(inspect.signature(check).parameters) == ["reply", "messages"]
    assert [check(reply, [{"role": "user", "content": "Hi"}]) for reply in ("Hi", "Bye")] == [True, False]
    for alone in (
        parse_check("json.py:has_cat", folder=checks),
        parse_check("regex:a"),
        Reads().check("joy"),
    ):
        parameters = inspect.signature(copied(alone)).parameters.values()
        assert sum(one.default is one.empty for one in parameters) == 1


def test_a_file_that_was_edited_is_run_again(checks):
    verdicts = []
    for source in ("ok = lambda reply: True", "ok = lambda reply: False"):
        (checks / "edited.py").write_text(source)
        verdicts.append(copied(parse_check("edited.py:ok", folder=checks))("Hi"))
    assert verdicts == [True, False]


def test_a_modules_function_and_a_pattern():
    check = copied(parse_check("os.path:isabs"))
    assert check(os.getcwd()) and not check("cat")
    check = copied(parse_check(r"regex:(?i)answer: \d"))
    assert check("The ANSWER: 4") and not check("answer: four")


def test_a_limit_of_words():
    check = copied(parse_check("max-words:3"))
    assert [check(reply) for reply in ("It's well-known,\n\nAnn. ", "It is well known.")] == [True, False]


@pytest.mark.parametrize(
    ("spec", "trait", "message"),
    [
        ("json.py", None, "A check is written"),
        ("regex:", None, "A check is written"),
        ("regx:cat", None, "No module named 'regx'.*A check is written"),
        ("max-words:ten", None, "needs a whole number"),
        ("regex:(", None, "not a regular expression"),
        ("absent.py:has_cat", None, "absent.py doesn't exist"),
        ("broken.py:has_cat", None, "raised SyntaxError.*line 1"),
        ("json.py:WORD", None, "no function 'WORD'"),
        ("ifeval:keywords:existence{keywords: [cat]}", None, "not JSON"),
        ("zero-shot", None, "needs a trait"),
        ("regex:cat", "joy", "A trait is for a judge"),
    ],
)
def test_a_string_that_names_no_check(checks, spec, trait, message):
    with pytest.raises(il.InputError, match=message):
        parse_check(spec, trait=trait, folder=checks)
