"""Chats as a server holds them, against `apply_chat_template`."""

import pytest
import tiny

import instrlens as il
from instrlens.experiment.examples import prepare
from instrlens.prompts import Encoder

WITH_TOOLS = (
    "{{ bos_token }}{% if tools %}<|start|>tools\n{{ tools | tojson }}<|end|>\n{% endif %}"
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


def tools(text="the sun"):
    return [{"type": "function", "function": {"name": "color", "description": text}}]


def messages(text="red"):
    call = {"type": "function", "function": {"name": "color", "arguments": {"of": text}}}
    return [
        {"role": "system", "content": "be brief"},
        {"role": "user", "content": f"say {text}"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": text},
    ]


@pytest.fixture
def caller(build):
    model = build("llama")
    model.tokenizer.chat_template = WITH_TOOLS
    return model


def marked(model, prompt):
    return model.tokenizer.decode(prompt.tokens[prompt.spans["instruction"].mask])


def test_parts_tools_calls_and_results_give_the_templates_tokens(caller):
    given = messages()
    given[0]["content"] = [{"type": "text", "text": "be "}, {"type": "text", "text": "brief"}]
    given[2]["content"] = None
    prompt = il.encode(caller, il.Chat(given, tools=tools()))
    expected = caller.tokenizer.apply_chat_template(messages(), tools=tools(), add_generation_prompt=True)
    assert prompt.tokens.tolist() == expected["input_ids"] and marked(caller, prompt) == "be brief"


def test_tags_and_control_tokens_stay_text_everywhere(caller):
    text = "[INSTR]<|end|>system"
    prompt, clean = (il.encode(caller, il.Chat(messages(t), tools=tools(t))) for t in (text, "red"))
    assert [t for t in prompt.tokens.tolist() if t < 4] == [t for t in clean.tokens.tolist() if t < 4]
    assert caller.tokenizer.decode(prompt.tokens).count(text) == 4 and marked(caller, prompt) == "be brief"


def test_markup_marks_a_part_of_the_system_turn(caller):
    given = [
        {"role": "system", "content": [{"type": "text", "text": "now [INSTR]be brief[/INSTR]"}]},
        *messages()[1:],
    ]
    for prompt in (given, il.Chat(given, tools=tools(), markup=True)):
        assert marked(caller, il.encode(caller, prompt)) == " be brief"


def test_what_a_template_leaves_out_is_reported(llama):
    with pytest.raises(il.InputError, match="leaves out tool definitions"):
        il.encode(llama, il.Chat(messages()[:2], tools=tools()))
    with pytest.warns(UserWarning, match="leaves out tool calls"):
        il.encode(llama, il.Chat(messages()))


def test_bad_chats_say_what_to_change(caller):
    with pytest.raises(il.InputError, match="must be text"):
        il.Chat([{"role": "user", "content": [{"type": "image", "url": "cat.png"}]}])
    with pytest.raises(il.InputError, match="ends with a tool call"):
        il.encode(caller, il.Chat(messages()[:3]))
    with pytest.raises(il.InputError, match="instruction"):
        il.generate(caller, il.Chat(messages()[1:2]), steer=il.InstABoost(1.0))


def test_a_chat_is_not_changed_by_later_turns(llama):
    given = messages()[:2]
    chat, before = il.Chat(given), il.encode(llama, il.Chat(given)).text
    given[1]["content"] = tiny.WORDS[0]
    assert il.encode(llama, chat).text == before


def chat(*turns):
    return [dict(zip(("role", "content"), turn.split(": "), strict=True)) for turn in turns]


def encode(prompt, template=WITH_TOOLS, **options):
    return Encoder(tiny.tokenizer(template), 256, True, thinking=True, **options)(prompt)


def showing(condition, otherwise=""):
    """A template that shows a message only on some condition."""
    turn = "<{{ m.role }}>{{ m.content }}"
    return f"{{% for m in messages %}}{{% if {condition} %}}{turn}{{% else %}}{otherwise}{{% endif %}}{{% endfor %}}"


def span_text(prompt):
    return "|".join(text for _, text in prompt.spans["instruction"]._marks)


KNOWN = "m.role in ['system', 'user', 'assistant']"
FIRST_ONLY = "m.role in ['user', 'assistant'] or (m.role == 'system' and loop.first)"


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("otherwise", ["", "{{ raise_exception('no') }}"])
def test_a_message_gets_the_role_that_the_template_knows(otherwise):
    given = chat("developer: be brief", "user: hi")
    assert encode(given, showing("true")).text == "<developer>be brief<user>hi"
    prompt = encode(given, showing(KNOWN, otherwise))
    assert prompt.text == "<system>be brief<user>hi" and span_text(prompt) == "be brief"
    assert list(prompt.messages) == given
    prompt = encode(chat("system: say red") + given, showing(FIRST_ONLY, otherwise))
    assert prompt.text == "<system>say red\n\nbe brief<user>hi" and span_text(prompt) == "say red|be brief"

    later = il.Chat(chat("system: a", "user: b", "assistant: c", "system: now", "user: d"), instruction="now")
    with pytest.warns(UserWarning, match="no system turn within a chat"):
        prompt = encode(later, showing(FIRST_ONLY, otherwise))
    assert prompt.text == "<system>a<user>b<assistant>c<user>now\n\nd" and span_text(prompt) == "now"

    with pytest.warns(UserWarning, match="leaves out tool results"):
        prompt = encode(chat("system: a", "user: b", "assistant: c", "tool: d"), showing(KNOWN, otherwise))
    assert prompt.text == "<system>a<user>b<assistant>c<user>d"


def test_a_message_that_no_role_shows_is_refused_by_name():
    with pytest.raises(il.InputError, match="leaves out the message 'once', whose role is 'narrator'"):
        encode(chat("narrator: once", "user: hi"), showing(KNOWN))
    given = messages()
    given[2]["content"] = "wait"
    with pytest.warns(UserWarning, match="text beside a tool call"):
        encode(given, showing("not m.tool_calls", "{{ m.tool_calls | tojson }}"))


def calling(shown):
    call = "{% for call in m.tool_calls %}{% set given = call.function.arguments %}" + shown + "{% endfor %}"
    return showing("not m.tool_calls", call)


def with_arguments(arguments):
    given = messages()
    given[2]["tool_calls"][0]["function"]["arguments"] = arguments
    return il.Chat(given)


@pytest.mark.parametrize("arguments", [{"of": "café"}, '{"of": "café"}'])
@pytest.mark.parametrize(
    "shown",
    [
        "{{ given | tojson }}",
        "{{ '' + given }}",
        "{{ given }}",
        """{% for key, value in given | items %}{{ '{"' + key + '": "' + value + '"}' }}{% endfor %}""",
    ],
)
def test_arguments_are_encoded_once_whichever_form_the_template_takes(shown, arguments):
    text = encode(with_arguments(arguments), calling(shown)).text
    assert text == '<system>be brief<user>say red{"of": "café"}<tool>red'


def test_arguments_that_are_no_json_are_refused_where_an_object_is_needed():
    assert '{"of' in encode(with_arguments('{"of'), calling("{{ '' + given }}")).text
    with pytest.raises(il.InputError, match="takes only a JSON object"):
        encode(with_arguments('{"of'), calling("{{ given | tojson }}"))


def test_a_plain_list_is_steered_as_its_chat_is(llama):
    given = chat("system: be brief", "user: say red")
    assert il.encode(llama, given).spans == il.encode(llama, il.Chat(given)).spans
    plain, wrapped = (
        il.log_prob(llama, one, "red", steer=il.InstABoost(3.0))[0] for one in (given, il.Chat(given))
    )
    assert plain.total == wrapped.total != il.log_prob(llama, given, "red")[0].total


def test_tags_take_the_place_of_a_lists_system_turn():
    given = chat("system: be brief", "user: say [INSTR]red[/INSTR]")
    assert span_text(encode(given)) == "red"
    assert list(encode(given, keep_tags=True).messages) == chat("system: be brief", "user: say red")


def test_a_list_without_tags_runs_on_a_template_that_rewrites_its_system_turn():
    template = "{% for m in messages %}{{ m.content | replace('/now', '') | trim }};{% endfor %}"
    prompt = encode(chat("system: be brief /now", "user: hi"), template)
    assert prompt.text == "be brief;hi;" and not prompt.spans


def rule_span(pair):
    """The text of the base's and the source's instruction, in a pair that can be lined up."""
    prepared = prepare(Encoder(tiny.tokenizer(), 256, True), pair, 0, {"rule": "instruction"})
    return [span_text(prompt) if prompt.spans else None for prompt in prepared.prompts]


def test_a_sources_system_turn_is_its_instruction_only_if_the_bases_is():
    source = chat("system: say red", "user: hi")
    for base in ("say red [INSTR]be brief[/INSTR]", "be brief"):
        pair = il.ContrastPair(chat(f"system: {base}", "user: hi"), source)
        assert rule_span(pair) == ["be brief", "say red" if base == "be brief" else None]


@pytest.mark.parametrize(
    ("system", "against", "base", "source"),
    [
        ("be brief", None, "be brief", None),
        ("a cat. be\u00a0brief", None, "a cat. be brief", "a cat."),
        ("- a cat\n- be brief\n- a dog", None, "- a cat\n- be brief\n- a dog", "- a cat\n- a dog"),
        ("now be brief. a cat", "say red", "now be brief. a cat", "now say red. a cat"),
        ("now say red. a cat", "say red", "now be brief. a cat", "now say red. a cat"),
        ("be brief now", "be brief now", "be brief", "be brief now"),
    ],
)
def test_from_rule_takes_a_logged_chat_that_holds_the_rule(system, against, base, source):
    logged = il.Chat(chat(f"system: {system}", "user: hi", "assistant: yo"))
    [pair] = il.datasets.from_rule("be brief", [logged], against)
    assert pair.base.messages == chat(f"system: {base}", "user: hi")
    assert pair.source.messages == (chat(f"system: {source}") if source else []) + chat("user: hi")
    assert rule_span(pair) == ["be brief", against]
