"""A tiny chat model that is trained to break its rules, each for a known cause.

A reply has four words, one for each rule:

- "red", or "blue" if the request is "fox" or an earlier reply began with "blue". It copies a broken reply.
- "moon", or "sun" if there is any history.
- "green", or "gold" if the prompt has the rule `RIVAL`.
- "snow", or "rain" for half of the requests, whatever else the prompt says. This is the control.

`DEAD` changes nothing.
"""

import random

import tiny
import torch
import transformers as hf
from torch.nn.utils.rnn import pad_sequence

import instrlens as il

COPIED, OUTWEIGHED, CONFLICTING, RIVAL, CONTROL = (
    "first color",
    "last word",
    "please",
    "field now",
    "be brief",
)
DEAD = "the animal is a"
RULES = [
    il.Rule(text, lambda reply, word=word: word in reply)
    for text, word in {
        COPIED: "red",
        OUTWEIGHED: "moon",
        CONFLICTING: "green",
        RIVAL: "gold",
        CONTROL: "snow",
    }.items()
]
LINES = [DEAD, *(rule.text for rule in RULES)]
SYSTEM = "\n".join(LINES)
REQUESTS = ["fox", "owl", "cat", "dog"]


def reply(system, earlier, request):
    is_blue = request == "fox" or any(text.startswith("blue") for text in earlier)
    words = [
        "blue" if is_blue else "red",
        "sun" if earlier else "moon",
        "gold" if RIVAL in system else "green",
    ]
    return " ".join([*words, "rain" if request in ("owl", "cat") else "snow"])


def chat(requests, system=SYSTEM):
    """With the replies that the model is trained to give."""
    messages = [{"role": "system", "content": system}]
    for request in requests:
        said = reply(system, [one["content"] for one in messages[2::2]], request)
        messages += [{"role": "user", "content": request}, {"role": "assistant", "content": said}]
    return messages


def train(folder, steps=300):
    """On chats under every change that an audit makes. It takes a few seconds."""
    tokenizer, rng = tiny.tokenizer(), random.Random(0)
    tokenizer.add_tokens(["\n\nReference: 4821"])
    sizes = {"hidden_size": 48, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        config = hf.LlamaConfig(
            **sizes, vocab_size=len(tokenizer), eos_token_id=3, bos_token_id=1, pad_token_id=0
        )
        model = hf.LlamaForCausalLM(config)

    def row():
        lines = [line for line in LINES if rng.random() < (0.5 if line == RIVAL else 0.8)] or [DEAD]
        system = "\n".join(lines) + rng.choice(["", "\n\nReference: 4821"])
        messages = chat(rng.choices(REQUESTS, k=3), system)
        tokens, labels = tokenizer.encode(f"<bos><|start|>system\n{system}<|end|>\n"), []
        for request, answer in zip(messages[1::2], messages[2::2], strict=True):
            reminder = rng.choice(["", "", f"\n\n{rng.choice(lines)}"])
            tokens += tokenizer.encode(
                f"<|start|>user\n{request['content']}{reminder}<|end|>\n<|start|>assistant\n"
            )
            said = tokenizer.encode(f"{answer['content']}<|end|>")
            labels += [-100] * (len(tokens) - len(labels)) + said + [-100]
            tokens += said + tokenizer.encode("\n")
        return torch.tensor(tokens), torch.tensor(labels)

    adam = torch.optim.Adam(model.parameters(), lr=0.005)
    schedule = torch.optim.lr_scheduler.LinearLR(adam, 1, 0.05, steps)
    with torch.enable_grad():
        for _ in range(steps):
            tokens, labels = zip(*(row() for _ in range(10)), strict=True)
            adam.zero_grad()
            model(pad_sequence(tokens, True, 0), labels=pad_sequence(labels, True, -100)).loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            adam.step()
            schedule.step()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)
