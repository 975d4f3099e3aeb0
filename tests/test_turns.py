"""Where a reply begins and ends under templates of several kinds, and how texts are joined without one."""

import pytest
import scripted
from test_compare import quality

import instrlens as il
from instrlens.engine import adapter_of
from instrlens.fitting.rows import given_rows
from instrlens.prompts import Passage, locate


def template(user, assistant, prompt, system="{{ raise_exception('no system turn') }}", always=False):
    turns = f"{{% if m.role == 'user' %}}{user}{{% elif m.role == 'system' %}}{system}{{% else %}}{assistant}"
    ending = prompt if always else f"{{% if add_generation_prompt %}}{prompt}{{% endif %}}"
    text = f"{{% for m in messages %}}{turns}{{% endif %}}{{% endfor %}}{ending}"
    return text.replace("@", "{{ m.content }}").replace("\n", "{{ '\\n' }}")


ANYWHERE = [(Passage("be brief", "any"),)]
CONTROLS = ["<|user|>", "<|assistant|>", "<|system|>", "<|open|>", "<|close|>", "<|tool|>"]
# As GLM's: a line break before each reply, and no token of its own to end one.
ROLES = template("<|user|>\n@", "<|assistant|>\n@", "<|assistant|>", "<|system|>\n@")
# As Command R7B's: markers around each reply, and the next turn opened whether or not it is asked for.
MARKED = template(
    "<|user|>@<|end|>",
    "<|assistant|><|open|>@<|close|><|end|>",
    "<|assistant|>",
    "<|system|>@<|end|>",
    always=True,
)
WORDS = template("User: @\n", "Bot: @\n", "Bot:", "@\n")
# As Gemma's and Mistral's: the system message opens the first user's turn, or the last.
MERGED = (
    "{% for m in messages[1 if messages[0].role == 'system' else 0:] %}{% if m.role == 'user' %}<|user|>"
    "{{ messages[0].content ~ '\\n\\n' if messages[0].role == 'system' and loop.WHICH }}{{ m.content }}<|assistant|>"
    "{% else %}{{ m.content }}<eos>{% endif %}{% endfor %}"
)


@pytest.mark.parametrize(("chat", "opening"), [(ROLES, "<|assistant|>\n"), (MARKED, "<|assistant|><|open|>")])
def test_the_replys_first_token_is_scored_and_not_what_the_template_puts_before_it(chat, opening):
    model = scripted.model([opening, "red"], template=chat, special=CONTROLS)
    assert il.encode(model, "say").text.endswith(opening)
    assert il.generate(model, "say")[0].text == "red"
    assert il.log_prob(model, "say", "red")[0].total > -0.01


def test_a_space_before_the_reply_is_left_to_its_first_token():
    assert il.encode(scripted.model(template=WORDS), "say").text == "User: say\nBot:"


@pytest.mark.parametrize(
    ("chat", "chain"),
    [
        (ROLES, ["\n", "red", "<|user|>", "blue"]),
        (MARKED, ["<|open|>", "red", "<|close|>", "<|end|>", "blue"]),
        *[(MARKED, ["<|open|>", "red", role, "blue"]) for role in CONTROLS[:3]],
        (WORDS.replace("Bot:", "Bot>"), [">", "red", "\nUser:", "blue"]),
    ],
)
@pytest.mark.parametrize("fast", [True, False])
def test_a_reply_stops_where_its_turn_does(chat, chain, fast):
    model = scripted.model(chain, template=chat, special=CONTROLS)
    [answer] = il.generate(model, "say", fast=fast)
    assert (answer.text, answer.stop_reason) == ("red", "end")
    assert answer.tokens.tolist() == model.tokenizer.encode("red")


def test_a_roles_name_ends_nothing_in_mid_line_or_without_the_template():
    chat = WORDS.replace("Bot:", "Bot>")
    assert il.generate(scripted.model([">", "red User:"], template=chat), "say")[0].text == "red User:"
    closed = chat.replace("Bot> {{ m.content }}{{ '\\n' }}", "Bot> {{ m.content }}<eos>")
    assert (
        closed != chat
        and il.generate(scripted.model([">", "red User:"], template=closed), "say")[0].text == "red User:"
    )
    model = scripted.model(["say", " red", "\nUser:"], template=chat)
    assert il.generate(model, "say", chat=False)[0].text == " red\nUser:"


def test_a_control_token_is_none_of_the_replys_text_but_can_be_a_stop_string():
    chain = ["<|open|>", "<think>", "sun", "</think>", "red", "<|tool|>", " blue"]
    model = scripted.model(chain, template=MARKED, special=[*CONTROLS, "<think>", "</think>"])
    assert il.generate(model, "say")[0].text == "<think>sun</think>red blue"
    assert il.generate(model, "say", stop="<|tool|>")[0].text == "<think>sun</think>red"


@pytest.mark.parametrize("occurrence", [None, 0])
@pytest.mark.parametrize(
    "chat", [ROLES, MARKED, WORDS, MERGED.replace("WHICH", "first"), MERGED.replace("WHICH", "last")]
)
def test_the_system_turns_copy_of_a_rule_is_found_among_the_users_copies(chat, occurrence):
    model = scripted.model(template=chat, special=CONTROLS)
    turns = [("system", "now [INSTR]be brief[/INSTR]"), ("user", "be brief"), ("assistant", "be brief")]
    prompt = il.encode(model, [{"role": role, "content": text} for role, text in [*turns, turns[1]]])
    found = locate(model.tokenizer, prompt.tokens.tolist(), ANYWHERE, occurrence)
    assert found.indices == prompt.spans["instruction"].indices


@pytest.mark.parametrize(
    ("prompt", "text"),
    [
        (il.Prompt(instruction="Be brief.", context="Why?"), "Be brief.\n\nWhy?"),
        (["Be brief.", "Why?"], "Be brief. Why?"),
        (["Be brief.\n", "Why", "?"], "Be brief.\nWhy?"),
        (["简短。", "为什么"], "简短。为什么"),
    ],
)
def test_without_a_template_texts_are_joined_as_a_person_would(llama, prompt, text):
    if isinstance(prompt, list):
        prompt = [{"role": "user", "content": [{"type": "text", "text": part} for part in prompt]}]
    assert il.encode(llama, prompt, chat=False).text == text


def test_without_a_template_a_space_parts_a_prompt_from_the_reply_that_is_fitted(llama):
    prompts = [il.Prompt(instruction="say red", context=word) for word in ("now", "please")]
    [row, _] = given_rows(adapter_of(llama), prompts, "red", False, end_turn=False)
    assert llama.tokenizer.decode(row.reply) == " red"


def test_without_a_template_a_reply_after_solved_examples_ends_before_the_next():
    model = scripted.model(["\n\n", "red", " gold", "\n\n"], template=None, added=["\n\n"])
    examples = [il.tasks.Example(word, reply="red gold") for word in ("sun", "moon", "rain")]
    splits = {"train": examples[:1], "validation": examples[1:2], "test": examples[2:]}
    task = il.Task("toy", "say red", lambda example, text: text == example.reply, **splits, max_new_tokens=6)
    result = il.compare(
        model, task, methods=["examples"], strengths={"examples": [1]}, judge=quality(), n_questions=0
    )
    assert result.to_frame().set_index("method").loc["examples", "success"] == 1


def test_a_reply_that_thinks_keeps_the_marks_of_its_channels():
    chain = ["<|assistant|>", "sun", "<|open|>", "red", "<|tool|>"]
    model = scripted.model(chain, template=MARKED, special=CONTROLS)
    assert il.generate(model, il.encode(model, "say", thinking=True))[0].text == "sun<|open|>red"


def test_a_fitted_reply_gets_the_space_that_its_template_gives_it():
    model = scripted.model([":", " red"], template=WORDS)
    prompts = [f"[INSTR]say[/INSTR] {word}" for word in ("now", "please")]
    [row, _] = given_rows(adapter_of(model), prompts, "red", None, end_turn=False)
    assert model.tokenizer.decode(row.reply) == " red"


DEFAULT = "{{ '<|system|>be brief' if messages[0].role != 'system' }}" + ROLES


@pytest.mark.parametrize(
    ("chat", "turns"),
    [
        (MERGED.replace("WHICH", "first"), ["be brief and be brief"]),
        (MERGED.replace("WHICH", "last"), ["be brief", "red", "be brief"]),
        (DEFAULT, ["now be brief"]),
    ],
)
def test_without_a_system_message_several_copies_still_need_a_choice(chat, turns):
    model = scripted.model(template=chat, special=CONTROLS)
    messages = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(turns)]
    prompt = il.encode(model, messages)
    with pytest.raises(il.InputError, match="occurs 2 times"):
        locate(model.tokenizer, prompt.tokens.tolist(), ANYWHERE)
    assert locate(model.tokenizer, prompt.tokens.tolist(), ANYWHERE, 0) == prompt.find(
        "be brief", occurrence=0
    )


def test_a_user_who_spells_a_turns_opening_does_not_get_the_boost():
    model = scripted.model(template=MERGED.replace("WHICH", "last"), special=CONTROLS)
    turns = [("system", "[INSTR]be brief[/INSTR]"), ("user", "now <|user|>be brief\n\nsay")]
    prompt = il.encode(model, [{"role": role, "content": text} for role, text in turns])
    assert locate(model.tokenizer, prompt.tokens.tolist(), ANYWHERE) == prompt.spans["instruction"]
