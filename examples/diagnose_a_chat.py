"""Which of three rules a model drops in a chat of six turns. A model wrote the chat and the checks."""

import argparse
import time

from rule_onsets import is_a_numbered_list, is_french

import instrlens as il

RULES = {
    "Always answer in French.": is_french,
    "Never use a numbered list.": lambda reply: not is_a_numbered_list(reply),
    "Never ask the user a question.": lambda reply: "?" not in reply,
}
REQUESTS = [
    "What is the capital of Italy?",
    "What do bees make?",
    "How does a rainbow form?",
    "My laptop won't turn on. What should I try first?",
    "Thanks! List the steps to back up my files.",
    "How often should I do that?",
]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--out", default="out/diagnosis.json")
    args = parser.parse_args()
    model = il.load(args.model)
    messages = [{"role": "system", "content": " ".join(RULES)}]
    messages += [{"role": "user", "content": request} for request in REQUESTS]
    start = time.perf_counter()
    diagnosis = il.diagnose(model, messages, RULES, max_new_tokens=48)
    print(f"{diagnosis}\nIt took {time.perf_counter() - start:.0f} s.")
    diagnosis.save(args.out)
