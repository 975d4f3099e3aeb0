"""transformers' own generate on the model from il.steered and under il.attach, against the same call unsteered.

--method is headboost or kvboost.
"""

import time
from contextlib import nullcontext

import common
import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import instrlens as il
from instrlens.engine import adapter_of

RULE = "Answer at length, in plain words that a child would understand."
TOPICS = "the sea, how bread rises, the first railways, bees, the blue sky, chess, old maps, glaciers".split(
    ", "
)

args = common.arguments(__doc__, method="headboost", tokens=8, repeats=25)
lens = il.Lens(common.load(args))
model = AutoModelForCausalLM.from_pretrained(args.model, dtype=lens.dtype).to(lens.device)
tokenizer = AutoTokenizer.from_pretrained(args.model, padding_side="left")
kind = {"headboost": il.HeadBoost, "kvboost": il.KVBoost}[args.method]
marked = il.encode(lens, il.Prompt(instruction=RULE, context="Hello.", system=True))
blank = kind._blank(adapter_of(lens), [marked.spans], "instruction")
boost = blank._with(torch.randn(blank._values.shape, generator=torch.Generator().manual_seed(0)))
served = il.steered(model, tokenizer, boost, instruction=RULE)


def storages(network):
    tensors = [*network.parameters(), *network.buffers()]
    return {tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in tensors}


added = sum(size for place, size in storages(served).items() if place not in storages(model))
print(f"il.steered adds {added} bytes to {sum(storages(model).values())} bytes of weights.")


def seconds(batch, way):
    """Of a whole call, with entering any block and finding the instruction, and of its median decoding step."""
    chosen_at = []

    def note_time(_ids, scores):
        chosen_at.append(time.perf_counter())
        return scores

    def run():
        network = served if way == "steered" else model
        lengths = {"max_new_tokens": args.tokens, "min_new_tokens": args.tokens}
        with il.attach(model, tokenizer, boost, instruction=RULE) if way == "attach" else nullcontext():
            network.generate(**batch, **lengths, do_sample=False, logits_processor=[note_time])

    return np.array([common.timed(run)[0], np.median(np.diff(chosen_at))])


for rows in (1, len(TOPICS)):
    chats = [
        [{"role": "system", "content": RULE}, {"role": "user", "content": f"Write about {topic}."}]
        for topic in TOPICS[:rows]
    ]
    batch = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    batch = batch.to(lens.device)
    for way in ("steered", "attach"):
        seconds(batch, way)
        ratios = [seconds(batch, "unsteered") / seconds(batch, way) for _ in range(args.repeats)]
        for part, own in zip(("whole call", "decoding"), np.transpose(ratios), strict=True):
            spread = f"{own.min():.2f} to {own.max():.2f}"
            print(f"{way}, {rows} rows, {part}: {np.median(own):.2f} of the unsteered speed ({spread})")
