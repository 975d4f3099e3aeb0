"""A table knows the instruction and the weights that it was fitted for, and what it is given to fit on."""

import dataclasses

import families
import pandas as pd
import peft
import pytest
import tiny
import torch

import instrlens as il

RULE, SECRET = "say red.", "the word is gold"
WORDS = tiny.WORDS[:4]
QUICK = {"steps": 1, "held_out": 0, "max_harm": None}


def prompt(instruction, context="now"):
    return il.Prompt(instruction=instruction, context=context, system=True)


def chat(tokenizer, instruction):
    turns = [{"role": "system", "content": instruction}, {"role": "user", "content": "now"}]
    return tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")


@pytest.fixture(scope="module")
def boost(shared, tmp_path_factory):
    """A table that has been through a file."""
    path = tmp_path_factory.mktemp("table") / "rule.safetensors"
    il.HeadBoost.fit(shared("llama"), [prompt(RULE, word) for word in WORDS], "red", **QUICK).save(path)
    return il.load_method(path)


def test_attach_takes_the_instruction_from_the_table(boost, llama, folder):
    model, tokenizer = families.plain(folder("llama")), tiny.tokenizer()
    encoded = il.encode(llama, prompt(RULE))
    with il.HeadBoost(boost.bias).apply(llama, encoded):
        expected = llama(encoded.tokens[None])
    with il.attach(model, tokenizer, boost):
        torch.testing.assert_close(model(**chat(tokenizer, RULE)).logits, expected, atol=1e-3, rtol=0)
        with pytest.raises(il.InputError, match="doesn't hold the instruction 'say red"):
            model(**chat(tokenizer, SECRET))
    assert boost.instruction == RULE


@pytest.mark.parametrize("other", [SECRET, f"{RULE} {SECRET}", "say red!", "say"])
def test_another_instruction_is_refused_unless_the_transfer_is_asked_for(boost, llama, folder, other):
    model, tokenizer = families.plain(folder("llama")), tiny.tokenizer()
    encoded = il.encode(llama, prompt(other))
    uses = [
        lambda table: il.attach(model, tokenizer, table + il.InstABoost(1.0), instruction=other),
        lambda table: il.generate(llama, prompt(other), steer=il.Gated(table), max_new_tokens=1),
        lambda table: il.log_prob(llama, prompt(other), "red", steer=table),
        lambda table: table.apply(llama, il.pad_batch([encoded]).prompts),
    ]
    for use in uses:
        with pytest.raises(il.InputError, match=r"fitted for 'say red\.'.*transferable"):
            use(dataclasses.replace(boost, bias=0.5 * boost.bias))
        use(boost.transferable())


def test_the_same_instruction_passes_however_it_is_spaced_or_marked(boost, llama):
    tagged = il.encode(llama, "now [INSTR] say\nred. [/INSTR]")
    plain = il.encode(llama, 'now "say red."')
    by_tokens = plain.with_spans(instruction=plain.find("say red.") | plain.find('"', occurrence=-1))
    with pytest.warns(UserWarning, match="marked it elsewhere"):
        assert len(il.generate(llama, [tagged, by_tokens], steer=boost, max_new_tokens=1)) == 2


def test_a_table_fitted_across_instructions_steers_only_those(llama):
    table = il.HeadBoost.fit(llama, [prompt("say red"), prompt("say blue")], ["red", "blue"], **QUICK)
    assert il.generate(llama, [prompt("say blue"), prompt("say red")], steer=table, max_new_tokens=1)
    with pytest.raises(il.InputError, match=r"fitted for 'say red' and 1 more.*transferable"):
        il.generate(llama, prompt(SECRET), steer=table, max_new_tokens=1)
    assert il.generate(llama, prompt(SECRET), steer=table.transferable(), max_new_tokens=1)


def test_the_command_refuses_another_instruction_without_transfer(boost, command, folder, tmp_path):
    boost.save(tmp_path / "rule.safetensors")
    arguments = ["generate", "--model", folder("llama"), "--method", tmp_path / "rule.safetensors"]
    arguments += ["--instruction", SECRET, "--prompt", "now", "--max-new-tokens", 2]
    status, _, errors = command(*arguments)
    assert status == 1 and "--transfer" in errors and command(*arguments, "--transfer")[0] == 0


@pytest.mark.parametrize("change", ["off", "scaled", "written", "another"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_an_adapter_that_is_switched_or_changed_counts_as_other_weights(folder, change, dtype, recwarn):
    config = peft.LoraConfig(
        r=2, lora_alpha=0.05, target_modules=["q_proj", "v_proj"], init_lora_weights=False
    )
    adapted, tokenizer = (
        peft.get_peft_model(families.plain(folder("llama"), dtype=dtype), config).eval(),
        tiny.tokenizer(),
    )
    adapted.add_adapter("other", config)
    lens = il.Lens(adapted, tokenizer=tokenizer)
    table = il.HeadBoost.fit(lens, [prompt(RULE)], "red", **QUICK)
    il.attach(adapted, tokenizer, table)
    assert "adapter default" in table.model and not [
        one for one in recwarn if "fitted on" in str(one.message)
    ]
    for layer in (module for module in adapted.modules() if isinstance(module, peft.tuners.lora.LoraLayer)):
        {
            "off": lambda layer: layer.enable_adapters(False),
            "scaled": lambda layer: layer.scale_layer(3.0),
            "written": lambda layer: layer.lora_B["default"].weight.data.mul_(3.0),
            "another": lambda layer: layer.set_adapter("other"),
        }[change](layer)
    with pytest.warns(UserWarning, match="not the same"):
        il.attach(adapted, tokenizer, table)
    assert il.attention_mass(lens, prompt(RULE), continuation="red").provenance.model != table.model


@pytest.mark.parametrize(
    "replies",
    [{"red": "sun", "blue": "moon"}, pd.DataFrame({"red": ["sun"], "blue": ["moon"]}), {"red", "blue"}],
)
def test_keys_and_column_names_are_never_taken_for_replies(llama, replies):
    prompts = [prompt(RULE), prompt(RULE, "please")]
    for use in (il.HeadBoost.fit, il.log_prob, il.knockout_sweep):
        with pytest.raises(il.InputError, match="list"):
            use(llama, prompts, replies)


def test_a_column_gives_its_values_and_a_table_of_prompts_is_refused(llama):
    frame = pd.DataFrame(
        {"prompt": [f"[INSTR]{RULE}[/INSTR] {w}" for w in WORDS], "reply": WORDS}, index=[3, 2, 1, 0]
    )
    found = il.HeadBoost.fit(llama, frame["prompt"], frame["reply"], **QUICK)
    assert torch.equal(found.bias, il.HeadBoost.fit(llama, list(frame["prompt"]), WORDS, **QUICK).bias)
    with pytest.raises(il.InputError, match="not a table"):
        il.generate(llama, frame)


def test_no_kernel_is_asked_for_the_masks_gradient_alone(llama, monkeypatch):
    attend, asked = torch.nn.functional.scaled_dot_product_attention, []

    def as_on_cuda(query, key, value, mask, **options):
        asked.append((mask.requires_grad, query.requires_grad))
        return attend(query, key, value, mask, **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", as_on_cuda)
    assert il.HeadBoost.fit(llama, [prompt(RULE)], "red", **QUICK).bias[0].any()
    assert (True, True) in asked and (True, False) not in asked


def test_the_command_uses_a_files_splits_and_instructions(command, folder, llama, tmp_path):
    rows = [("say red", "sun", "red", "train"), ("say blue", "moon", "blue", "Train")]
    rows += [("say red", "rain", "red", "validation"), ("say gold", "snow", "", "test")]
    pd.DataFrame(rows, columns=["instruction", "request", "reply", "split"]).to_csv(
        tmp_path / "r.csv", index=False
    )
    arguments = ["fit", "--model", folder("llama"), "--data", tmp_path / "r.csv", "--out", tmp_path / "t"]
    status, printed, _ = command(*arguments, "--steps", 2, "--system-turn", "--max-harm", "none")
    table = il.load_method(tmp_path / "t")
    trained = il.HeadBoost.fit(
        llama, [prompt(*row[:2]) for row in rows[:2]], ["red", "blue"], steps=2, held_out=0, max_harm=None
    )
    held_out = il.log_prob(llama, prompt("say red", "rain"), "red<eos>")[0].per_token.mean()
    assert status == 0 and "1 of test left out" in printed and len(table.wordings) == 2
    torch.testing.assert_close(table.bias, trained.bias)
    assert table.losses[0] == pytest.approx(-float(held_out), abs=1e-3)
    status, _, errors = command(*arguments, "--instruction", "be brief")
    assert status == 1 and "Leave out --instruction" in errors
    (tmp_path / "r.csv").write_text("request,reply\nsun,red\nmoon,red\n")
    status, _, errors = command(*arguments)
    assert status == 1 and "line 2" in errors and "--instruction" in errors


def test_a_tables_instruction_is_not_found_inside_a_longer_number(folder):
    model, tokenizer = families.plain(folder("llama")), tiny.tokenizer()
    with il.attach(model, tokenizer, il.HeadBoost(torch.ones(4, 4), instruction="say 10")):
        model(**chat(tokenizer, "say 1000 and say 10."))
        with pytest.raises(il.InputError, match="doesn't hold"):
            model(**chat(tokenizer, "say 1000"))
