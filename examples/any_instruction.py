"""One HeadBoost for many constraints, fitted on the model's own sampled replies that pass IFEval's checkers.

A model wrote the requests, and none is from IFEval. Kinds of constraint that are not in KINDS are held out.
Samples and tables are kept in a folder. Empty it after a change to this file.
"""

import json
import random
from collections import defaultdict

import instrlens as il
from instrlens.results.files import write_json
from instrlens.tasks.constraints import SCORER, constrained

TOPICS = (
    "owls, night trains, baking bread, volcanoes, chess, a lighthouse, the first snow, bicycles, green tea, "
    "a public library, beekeeping, old maps, a harbour, learning the violin, deserts, paper kites"
).split(", ")
FORMS = [
    "Write a short note about {}.",
    "Write a very short poem about {}.",
    "Give one tip on {}.",
    "Tell a child about {} in a few words.",
    "Write a slogan for a shop about {}.",
    "Write a brief message to a friend about {}.",
]
WORDS = "amber quiet river silver journey garden winter friend bright stone".split()
KINDS = {
    "punctuation:no_comma": lambda rng: {},
    "change_case:english_lowercase": lambda rng: {},
    "startend:quotation": lambda rng: {},
    "startend:end_checker": lambda rng: {"end_phrase": f"Think of the {rng.choice(WORDS)}."},
    "detectable_format:title": lambda rng: {},
    "detectable_format:number_bullet_lists": lambda rng: {"num_bullets": rng.randint(2, 4)},
    "detectable_format:number_highlighted_sections": lambda rng: {"num_highlights": rng.randint(1, 2)},
    "detectable_content:postscript": lambda rng: {"postscript_marker": "P.S."},
    "detectable_content:number_placeholders": lambda rng: {"num_placeholders": rng.randint(1, 2)},
    "keywords:existence": lambda rng: {"keywords": rng.sample(WORDS, 2)},
    "keywords:forbidden_words": lambda rng: {"forbidden_words": rng.sample(["the", "and", "is", "of"], 1)},
    "length_constraints:number_words": lambda rng: {
        "relation": "less than",
        "num_words": rng.randint(15, 40),
    },
}
SAMPLES, NEW_TOKENS, MOST_OF_A_KIND = 3, 80, 16
# Each way: the steering under which replies are sampled, and whether to keep only prompts that greedy decoding fails.
WAYS = {
    "plain samples": ([None], False),
    "guided samples": ([il.Guidance(2.0)], False),
    "hard prompts": ([None, il.Guidance(2.0), il.InstABoost.from_multiplier(3)], True),
}


def make_examples(each):
    rng, requests = random.Random(0), [form.format(topic) for form in FORMS for topic in TOPICS]
    return [
        constrained(request, key, [kind], [draw(rng)])
        for kind, draw in KINDS.items()
        for key, request in enumerate(rng.sample(requests, each))
    ]


def prompt(example, system):
    if system:  # As in system-prompt IFEval, the constraint has no heading and no bullet.
        return il.Prompt(
            instruction=example.instruction.partition("\n- ")[2], context=example.text, system=True
        )
    return il.Prompt(instruction=example.instruction, context=example.text, instruction_last=True)


def passing(model, examples, system, steer, temperature, folder, memory_mb):
    """The index and text of each reply that is whole, sound and passes."""
    path = folder / f"replies {len(examples)} {steer} {temperature}.json"
    indices = [*range(len(examples))] * (SAMPLES if temperature else 1)
    if not path.exists():
        prompts = [prompt(examples[at], system) for at in indices]
        options = {"temperature": temperature, "max_new_tokens": NEW_TOKENS, "memory_mb": memory_mb}
        answers = il.generate(model, prompts, steer=steer, **options)
        write_json(path, [one.text if one.stop_reason == "end" and not one.flags else "" for one in answers])
    replies = zip(indices, json.loads(path.read_text(encoding="utf-8")), strict=True)
    return [(at, text) for at, text in replies if SCORER(examples[at], text)]


def fit(model, way, system, folder, each, steps, memory_mb):
    """The table of one of the WAYS, from `each` prompts of a kind, and the kinds that gave it any reply."""
    path, examples = folder / f"{way} {each} {steps}.safetensors", make_examples(each)
    steers, only_hard = WAYS[way]
    easy = (
        {at for at, _ in passing(model, examples, system, None, 0.0, folder, memory_mb)}
        if only_hard
        else set()
    )
    by_kind = defaultdict(dict)
    for steer in steers:
        for at, text in passing(model, examples, system, steer, 0.8, folder, memory_mb):
            if at not in easy:
                by_kind[examples[at].answer["instruction_id_list"][0]].setdefault(at, text)
    print(f"{way}: replies by kind:", {kind: len(found) for kind, found in by_kind.items()})
    if not path.exists():
        chosen = [pair for found in by_kind.values() for pair in list(found.items())[:MOST_OF_A_KIND]]
        prompts, replies = [prompt(examples[at], system) for at, _ in chosen], [text for _, text in chosen]
        options = {"max_harm": None, "steps": steps, "learning_rate": 0.15, "memory_mb": memory_mb}
        il.HeadBoost.fit(model, prompts, replies, **options).save(path)
    return il.load_method(path).transferable(), set(by_kind)
