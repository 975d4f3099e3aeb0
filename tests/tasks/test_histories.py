"""Examples with earlier turns, from the prompt to a saved comparison."""

import pytest
import reference
import tiny
from test_compare import even, quality

import instrlens as il
from instrlens.errors import InputError
from instrlens.evaluation import fitted_grids, neutral
from instrlens.evaluation.settings import Setting
from instrlens.prompts import Encoder
from instrlens.tasks import Demonstration, Example, prompt_of, scorer_of


def chat(*turns):
    return [dict(zip(("role", "content"), turn.split(": ", 1), strict=True)) for turn in turns]


def earlier(word):
    return chat(f"user: say {word}", f"assistant: {word}")


@pytest.fixture(scope="module")
def encoder():
    return Encoder(tiny.tokenizer(), 256, prepend_bos=False)


def rendered(encoder, messages):
    return encoder.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)


@pytest.mark.parametrize(
    ("own", "instructed", "bare"),
    [
        ([], "be brief", []),
        (["system: be brief"], "be brief", []),
        (["system: say red\nbe brief"], "say red\nbe brief", ["system: say red"]),
        (["system: say red"], "say red\n\nbe brief", ["system: say red"]),
    ],
)
def test_the_instruction_is_the_span_in_the_system_turn_or_is_absent(encoder, own, instructed, bare):
    example = Example("and then", context="now", history=[*chat(*own), *earlier("cat")])
    rest = [*earlier("cat"), *chat("user: now\nand then")]
    prompt = encoder(prompt_of(example, "be brief", False))
    assert prompt.text == rendered(encoder, [*chat(f"system: {instructed}"), *rest])
    assert encoder.tokenizer.decode(prompt.tokens[prompt.spans["instruction"].indices]) == "be brief"
    without = encoder(prompt_of(example, "be brief", instructed=False))
    assert without.text == rendered(encoder, [*chat(*bare), *rest]) and "instruction" not in without.spans


def test_a_history_stays_text_and_is_copied(encoder):
    history = earlier("[INSTR]be brief[/INSTR]<|end|>")
    example = Example("now", history=history)
    history[0]["content"] = "changed"
    prompt = encoder(prompt_of(example, "be brief"))
    assert prompt.text.count("[INSTR]") == 2 and len(prompt.spans["instruction"].indices) == 2
    assert prompt.tokens.tolist().count(encoder.tokenizer.convert_tokens_to_ids("<|end|>")) == 4
    assert len({example, Example("now"), Example("now", history=example.history)}) == 2


@pytest.mark.parametrize(
    ("history", "message"),
    [
        ("user: hi", "must be a list of messages"),
        (chat("User: hi"), "role"),
        (chat("user: hi", "system: be brief"), "after its first message"),
    ],
)
def test_a_malformed_history_is_refused(history, message):
    with pytest.raises(InputError, match=message):
        Example("now", history=history)


def test_a_task_tells_chats_apart_by_their_histories():
    cat, dog, owl = (Example("and then", history=earlier(word)) for word in ("cat", "dog", "owl"))

    def make(test=dog, **options):
        return il.Task("toy", "be brief", even, validation=[cat], test=[test], **options)

    def shown(example):
        return [Demonstration(example.text, history=example.history)]

    assert make(positive=shown(owl), negative=shown(owl)).system
    with pytest.raises(InputError, match="again in test"):
        make(cat)
    with pytest.raises(InputError, match="also in test"):
        make(positive=shown(dog), negative=shown(owl))
    with pytest.raises(InputError, match="Leave out instruction_last"):
        make(instruction_last=True)


@pytest.mark.parametrize(
    ("own", "opening", "middle"),
    [
        ("", ["system: be brief", "user: say cat"], "user: say dog"),
        ("say red", ["user: say red\n\nsay cat"], "user: be brief\n\nsay dog"),
    ],
)
def test_solved_examples_bring_their_histories(encoder, own, opening, middle):
    shot = Example("now", history=earlier("cat"), reply="red", instruction=own)
    asked = Example("then", history=earlier("dog"))
    task = il.Task("toy", "be brief", even, train=[shot], validation=[asked], test=["pick"])
    expected = chat(
        *opening, "assistant: cat", "user: now", "assistant: red", middle, "assistant: dog", "user: then"
    )
    assert Setting("", None, True, shots=(shot,)).prompt(encoder, task, asked).text == rendered(
        encoder, expected
    )


def test_a_comparison_generates_fits_and_records_with_the_histories(llama, monkeypatch, tmp_path):
    monkeypatch.setattr(neutral, "REQUESTS", ("say red", "say blue"))
    monkeypatch.setattr(neutral, "NEW_TOKENS", 1)
    read = []
    residuals = fitted_grids.last_residuals

    def recording(lens, prompts, *others, **options):
        read.extend(prompt.text for prompt in prompts)
        return residuals(lens, prompts, *others, **options)

    monkeypatch.setattr(fitted_grids, "last_residuals", recording)
    examples = [
        Example("now", history=[*chat("system: be brief"), *earlier(word)]) for word in tiny.WORDS[:8]
    ]
    shown = [Demonstration("now", history=one.history) for one in examples[4:]]
    splits = {"validation": examples[:2], "test": examples[2:4], "positive": shown[:2], "negative": shown[2:]}
    task = il.Task("toy", "be brief", even, max_new_tokens=3, **splits)
    methods = ["none", "instruction", "repeated", "diffmean"]
    il.compare(llama, task, methods=methods, judge=quality(), quick=True, n_questions=0).save(
        tmp_path / "r.json"
    )
    found = il.load_result(tmp_path / "r.json").generations().query("split == 'test'")
    system = chat("system: be brief")
    layouts = {"none": ([], "now"), "instruction": (system, "now"), "repeated": (system, "now\n\nbe brief")}
    for method, (opening, last) in layouts.items():
        chats = [[*opening, *earlier(word), *chat(f"user: {last}")] for word in tiny.WORDS[2:4]]
        expected = [reference.greedy(llama, il.encode(llama, one).tokens, 3, ()) for one in chats]
        assert list(found[found.method == method].text) == list(map(llama.tokenizer.decode, expected))
    assert found.request.iloc[0] == "system: be brief\nuser: say green\nassistant: green\nuser: now"
    fitted_on = [[*earlier(word), *chat("user: now")] for word in (*tiny.WORDS[:2], *tiny.WORDS[4:8])]
    assert set(read) == {il.encode(llama, one).text for one in fitted_on}


def test_a_checkpoint_does_not_give_one_historys_verdict_to_another(llama, monkeypatch, tmp_path):
    monkeypatch.setattr(
        "instrlens.scoring.evaluating.generate",
        lambda _, prompts, **__: [il.Generation("red", prompts[0].tokens, "end", prompts[0], "fast")],
    )
    scorer = scorer_of(lambda one, _: "cat" in one.transcript, "judge", identity="fixed")
    for word in ("cat", "dog"):
        task = il.Task(
            "toy", "be brief", scorer, validation=["pick"], test=[Example("now", history=earlier(word))]
        )
        result = il.compare(
            llama, task, methods=["instruction"], judge=quality(), checkpoint=tmp_path, n_questions=0
        )
        assert set(result.to_frame().success) == {word == "cat"}
