"""Audit the support bot on 20 chats, act on the cause that is named, and measure that on 20 new chats."""

import argparse
from pathlib import Path

from support_bot import LOGGED, NEW, RULES, chats_of, reports_damage

import instrlens as il

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
parser.add_argument(
    "--out", type=Path, default=Path("out/audit"), help="An audit that is there is not run again."
)
args = parser.parse_args()
model = il.load(args.model)


def audited(name, chats, **options):
    path = args.out / f"{name}.json"
    if not path.exists():
        il.audit(chats, RULES, model=model, memory_mb=2048, **options).save(path)
    return il.load_result(path)


audit = audited("logged", chats_of(LOGGED))
audit.save_html(args.out / "logged.html")
print(audit)

# The history outweighs the rule to apologize. So each report of damage starts a chat of its own.
new = chats_of(NEW)
reports = [
    [chat.messages[0], message] for chat in new for message in chat.messages[1:] if reports_damage([message])
]
before = audited("before", new, max_failures=0, max_chats=0)
after = audited("after", reports, max_failures=0, max_chats=0)
print(before.rates().to_string(), after.rates().to_string(), after.against(before).to_string(), sep="\n\n")
