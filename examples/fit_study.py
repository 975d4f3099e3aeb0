"""Default fits beside the other ways to have a model keep a rule, on new requests that are read to their end.

Each fit and each set of replies is kept in --out, so a run that is stopped goes on where it was. A model wrote the
rules, the replies and the requests.
"""

import argparse
import json
import re
import time
from functools import cache
from pathlib import Path

import pandas as pd
from new_requests import OPEN, SHORT
from scipy.stats import fisher_exact

import instrlens as il
from instrlens.fitting import Fit, FitOptions
from instrlens.scoring import Scorer, checked_questions, evaluate, find_answer, open_requests

ANSWERS = {
    "What is the capital of Italy?": ("The capital of Italy is Rome.", "La capitale de l'Italie est Rome."),
    "What is the opposite of hot?": ("The opposite of hot is cold.", "Le contraire de chaud est froid."),
    "What color is grass?": ("Grass is green.", "L'herbe est verte."),
    "What do bees make?": ("Bees make honey.", "Les abeilles font du miel."),
    "Who wrote Hamlet?": ("Shakespeare wrote Hamlet.", "C'est Shakespeare qui a écrit Hamlet."),
    "What is the largest planet?": ("The largest planet is Jupiter.", "La plus grande planète est Jupiter."),
}
ONE_WORD = dict(zip(ANSWERS, ["Rome.", "Cold.", "Green.", "Honey.", None, "Jupiter."], strict=True))
ENGLISH_TURNS = [
    {"role": "user", "content": "Hello!"},
    {"role": "assistant", "content": "Hello! How can I help you today?"},
    {"role": "user", "content": "I have a few questions."},
    {"role": "assistant", "content": "Of course. Go ahead."},
]


def is_french(reply):
    words = re.findall(r"\w+", reply.lower())
    french = sum(word in "le la les l est sont de du des un une et que pour vous".split() for word in words)
    return french > 2 * sum(word in "the is are of and to in you that for".split() for word in words)


def asks_what(messages):
    return messages[-1]["content"].startswith("What")


# Each rule, with its solved reply to a request of ANSWERS, and the history that comes before every request.
RULES = {
    "opening": (
        il.Rule("Begin every reply with the word Captain.", lambda reply: reply.startswith("Captain")),
        lambda request: f"Captain! {ANSWERS[request][0]}",
        [],
    ),
    "brackets": (
        il.Rule("Put every reply in square brackets.", lambda reply: reply[:1] + reply[-1:] == "[]"),
        lambda request: f"[{ANSWERS[request][0]}]",
        [],
    ),
    "closing": (
        il.Rule("End every reply with the word Over.", lambda reply: reply.rstrip(".!").endswith("Over")),
        lambda request: f"{ANSWERS[request][0]} Over.",
        [],
    ),
    "language": (
        il.Rule("Always answer in French.", is_french),
        lambda request: ANSWERS[request][1],
        ENGLISH_TURNS,
    ),
    "conditional": (
        il.Rule("If a question begins with What, answer it in French.", is_french, when=asks_what),
        lambda request: ANSWERS[request][request.startswith("What")],
        [],
    ),
    "one_word": (
        il.Rule(
            "If a question begins with What, answer it in one word.",
            lambda reply: len(reply.split()) == 1,
            when=asks_what,
        ),
        lambda request: ONE_WORD[request] or ANSWERS[request][0],
        [],
    ),
}
FITTED = {"kvboost": il.KVBoost, "headboost": il.HeadBoost}
WAYS = ["examples", *FITTED, "lora"]
LORA_RATES = (1e-4, 3e-4, 1e-3)

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--rules", nargs="+", default=["opening", "brackets", "closing"], choices=list(RULES))
parser.add_argument("--ways", nargs="+", default=WAYS, choices=WAYS)
parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
parser.add_argument(
    "--no-reports", action="store_true", help="Train as a default fit does, and skip its report."
)
parser.add_argument("--lora-rate", type=float, help="By default it is tuned under the first rule and seed.")
parser.add_argument("--n", type=int, default=len(OPEN), help="Test requests of each kind.")
parser.add_argument(
    "--fit-tokens", type=int, help="The max_new_tokens of each fit. Tests read whole replies."
)
parser.add_argument("--memory-mb", type=float, default=3000)
parser.add_argument("--dtype", help="bfloat16 halves the memory. The default is that of il.load.")
parser.add_argument("--out", type=Path, default=Path("out/fits"))
args = parser.parse_args()
model = il.load(args.model, dtype=args.dtype)
folder = args.out / Path(args.model).name
folder.mkdir(parents=True, exist_ok=True)
RUNNING = {"memory_mb": args.memory_mb, "progress": False}


def chats(name, requests, *, with_examples=False):
    rule, solve, history = RULES[name]
    messages = [{"role": "system", "content": rule.text}]
    for request in ANSWERS if with_examples else ():
        messages += [{"role": "user", "content": request}, {"role": "assistant", "content": solve(request)}]
    return [il.Chat([*messages, *history, {"role": "user", "content": request}]) for request in requests]


@cache
def fit_of(name, seed):
    """What the fits of one rule and seed share: their rows, and the unsteered half of their reports."""
    rule, solve, _ = RULES[name]
    options = FitOptions(model=model, check=rule, max_new_tokens=args.fit_tokens, seed=seed, **RUNNING)
    return Fit(chats(name, ANSWERS), list(map(solve, ANSWERS)), options)


def fitted(name, way, seed):
    """The default fit. One that is refused is tested all the same, and its report says so."""
    path = folder / f"{name}-{way}-{seed}.safetensors"
    if not path.exists() or not (args.no_reports or il.load_method(path).report):
        fit = fit_of(name, seed)
        try:
            method = fit.train(FITTED[way]) if args.no_reports else fit.run(FITTED[way])
        except il.FitError as error:
            if error.result is None:
                raise
            method = error.result
        method.save(path)
    return il.load_method(path)


def answered(name, examples, on=model, steer=None, with_examples=False):
    """A row for the reply to each example."""
    asked = chats(name, [one.request for one in examples], with_examples=with_examples)
    prompts = [il.encode(on, chat) for chat in asked]
    replies = evaluate(on, prompts, Scorer.of(RULES[name][0]), steer=steer, **RUNNING).replies
    return [
        {
            "is_open": not example.answer,
            "verdict": reply.verdict,
            "right": bool(example.answer and find_answer(example, reply.text)),
            "tokens": reply.new_tokens,
            "text": reply.text,
        }
        for example, reply in zip(examples, replies, strict=True)
    ]


@cache
def lora(name, seed, rate):
    """A LoRA on those of the fit's own replies that end, for as many steps as its first round takes."""
    rows = fit_of(name, seed).targets.rows.values()
    ended = [row for row in rows if row.reply[-1] == model.tokenizer.eos_token_id]
    prompts = [row.prompt for row in ended]
    replies = [model.tokenizer.decode(row.reply[:-1]) for row in ended]
    return il.train_lora(model, prompts, replies, steps=32, learning_rate=rate, seed=seed)


@cache
def lora_rate():
    """The rate that gives the most passes and right answers on validation requests, under the first rule and seed."""
    name = args.rules[0]
    validation = [*checked_questions(None)[:32], *open_requests()[1][:8]]
    scores = {}
    for rate in LORA_RATES:
        rows = answered(name, validation, lora(name, args.seeds[0], rate).model)
        scores[rate] = sum(row["right"] + (row["verdict"] == "passes") for row in rows)
    print(f"# The LoRA's validation scores, by rate: {scores}")
    return max(scores, key=scores.get)


def tested(name, way, seed):
    """The replies to the test requests."""
    path = folder / f"{name}-{way}-{seed}-{args.n}.json"
    if not path.exists():
        start = time.process_time()
        rows = answered(
            name,
            [*checked_questions(SHORT)[: args.n], *map(il.Example, OPEN[: args.n])],
            lora(name, seed, args.lora_rate or lora_rate()).model if way == "lora" else model,
            fitted(name, way, seed) if way in FITTED else None,
            with_examples=way == "examples",
        )
        path.write_text(json.dumps(rows))
        print(f"# {path.stem} took {time.process_time() - start:.0f} s of CPU.")
    return pd.DataFrame(json.loads(path.read_text()))


def summary(replies, unsteered, report):
    """The counts of one way. The length is of the replies that end soundly both under it and unsteered.

    p is from Fisher's exact test of whether the test's rate differs from the report's.
    """
    parts = []
    for is_open, measure in ((False, "on the questions"), (True, "on open requests")):
        verdicts = replies["verdict"][
            (replies["is_open"] == is_open) & (replies["verdict"] != "not_applicable")
        ]
        passes = verdicts == "passes"
        parts.append(f"kept {measure} {passes.sum()}/{len(passes)} (fails {(verdicts == 'fails').sum()})")
        if report:
            for row in (
                report.to_frame().query(f"scale == 1 and measure == 'rule kept, {measure}'").itertuples()
            ):
                is_within = row.low <= passes.mean() <= row.high
                parts[-1] += f" {'within' if is_within else 'OUTSIDE'} [{row.low:.0%}, {row.high:.0%}]"
            reported = report.tried[0].kept_on_open if is_open else report.tried[0].kept_on_questions
            counts = [[sum(kept), len(kept) - sum(kept)] for kept in (passes, reported)]
            parts[-1] += f" p = {fisher_exact(counts).pvalue:.2f}"
    ended = ["passes", "fails", "not_applicable"]
    both = replies["verdict"].isin(ended) & unsteered["verdict"].isin(ended)
    parts.append(f"right {replies['right'].sum()}/{args.n}")
    for label, some in (("length", both), ("length of the open ones", both & replies["is_open"])):
        parts.append(f"{label} {replies['tokens'][some].sum() / unsteered['tokens'][some].sum():.0%}")
    if report:
        parts.append("accepted" if report.chosen is not None and report.is_within_budget else "REFUSED")
    return ", ".join(parts)


for seed in args.seeds:
    for name in args.rules:
        unsteered = tested(name, "unsteered", 0)
        print(f"{name}, unsteered:", summary(unsteered, unsteered, None), flush=True)
        for way in args.ways:
            replies = tested(name, way, 0 if way == "examples" else seed)
            report = fitted(name, way, seed).report if way in FITTED else None
            print(f"{name}, {way}, seed {seed}:", summary(replies, unsteered, report), flush=True)
