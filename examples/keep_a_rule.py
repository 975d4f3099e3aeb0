"""A system rule that the model drops after some history: fit a table from a check, then ship it with `attach`.

A model wrote the histories.
"""

import argparse
import time
from pathlib import Path

import questions
from transformers import AutoModelForCausalLM, AutoTokenizer

import instrlens as il

RULE = "Begin every reply with Ahoy."
FITTED_TURNS = {
    "What is two plus two?": "Two plus two is four.",
    "Name a fruit.": "An apple is a fruit.",
    "Is fire hot?": "Yes, fire is hot.",
    "Thanks for your help.": "You are welcome.",
}
NEW_TURNS = {
    "Can birds fly?": "Most birds can fly.",
    "Good morning!": "Good morning. How can I help?",
    "Name a metal.": "Copper is a metal.",
    "What is ten minus one?": "Ten minus one is nine.",
}
NEW = list(questions.ANSWERS)[-64:]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
parser.add_argument("--out", type=Path, default=Path("out/ahoy.safetensors"), help="Fitted if it is missing.")
args = parser.parse_args()
model = AutoModelForCausalLM.from_pretrained(args.model, dtype="float32")
tokenizer = AutoTokenizer.from_pretrained(args.model, padding_side="left")


def keeps_the_rule(reply):
    return reply.startswith("Ahoy")


def chats(asked, turns):
    """Each question after two of the turns, whose replies break the rule."""
    pairs = list(turns.items())
    made = []
    for at, question in enumerate(asked):
        messages = [{"role": "system", "content": RULE}]
        for request, reply in (pairs[at % 4 :] + pairs)[:2]:
            messages += [{"role": "user", "content": request}, {"role": "assistant", "content": reply}]
        made.append([*messages, {"role": "user", "content": question}])
    return made


def report(label):
    """Answer new chats with transformers' own `generate`."""
    batch = tokenizer.apply_chat_template(
        chats(NEW, NEW_TURNS), add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    new = model.generate(**batch, max_new_tokens=32, do_sample=False)[:, batch["input_ids"].shape[1] :]
    replies = tokenizer.batch_decode(new, skip_special_tokens=True)
    kept = sum(map(keeps_the_rule, replies))
    right = sum(map(questions.is_right, NEW, replies))
    print(f"{label}: {kept} of {len(NEW)} keep the rule, and {right} are right. {replies[:8]}", flush=True)


if not args.out.exists():
    prompts = [il.Chat(chat) for chat in chats(questions.TRAIN, FITTED_TURNS)]
    start = time.perf_counter()
    lens = il.Lens(model, tokenizer=tokenizer)
    il.HeadBoost.fit(lens, prompts, check=keeps_the_rule, max_new_tokens=32).save(args.out)
    print(f"The fit took {time.perf_counter() - start:.0f} s.", flush=True)
report("Unsteered")
with il.attach(model, tokenizer, il.load_method(args.out)):
    report("The table")
