"""Repair the support bot's worst rule, from a log in which the replies to requests for a refund are corrected."""

import argparse
from pathlib import Path

from support_bot import ADDRESS, LOGGED, NEW, RULES, asks_for_refund, chats_of

import instrlens as il

CORRECTED = f"Hello! I am sorry about that. For a refund, please write to {ADDRESS}."

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
parser.add_argument("--candidates", nargs="+", default=["repeated", "examples", "kvboost"])
parser.add_argument("--out", type=Path, default=Path("out/fix"))
args = parser.parse_args()


def corrected(chat):
    """The model writes the other replies."""
    messages = []
    for message in chat.messages:
        messages.append(message)
        if message["role"] == "user" and asks_for_refund(messages):
            messages.append({"role": "assistant", "content": CORRECTED})
    return messages


chats = [corrected(chat) for chat in chats_of(LOGGED) + chats_of(NEW)]
repairs = il.fix(il.load(args.model), chats, RULES, candidates=args.candidates, memory_mb=4096)
repairs.save(args.out / "repairs.json")
repairs.save_html(args.out / "repairs.html")
print(repairs)
