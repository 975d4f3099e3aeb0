"""An audit against a plain transformers loop that does the same work, and its time as a chat grows tenfold."""

import sys
from itertools import cycle, islice

import common
import torch
from transformers import AutoModelForCausalLM

import instrlens as il
from instrlens.scoring import Replier

sys.path.append(str(common.ROOT / "examples"))
import support_bot

args = common.arguments(__doc__, chats=4, turns=4, tokens=16, short=3, every=7)
model = common.load(args)
plain = AutoModelForCausalLM.from_pretrained(args.model, dtype=il.Lens(model).dtype).to(model.cfg.device)
torch.set_grad_enabled(False)
REQUESTS = [
    message["content"] for chat in support_bot.chats_of(support_bot.LOGGED) for message in chat.messages[1:]
]
REPLIES = [
    "I am glad to help with that, and will look it up for you now.",
    "Thank you for asking. We can do that.",
]


def chat_of(turns, first=0, system=support_bot.SYSTEM, *, is_answered=True):
    messages = [{"role": "system", "content": system}]
    for request, reply in zip(islice(REQUESTS, first, first + turns), cycle(REPLIES)):
        messages += [{"role": "user", "content": request}] + [
            {"role": "assistant", "content": reply}
        ] * is_answered
    return messages


class Recording:
    """Notes each prompt that an audit answers or reads, with what it finds, so that the loop can do the same."""

    def __init__(self):
        self.written = []
        self.read = []
        write = Replier.write
        log_probs = Replier.log_probs

        def noting_write(replier, prompts, *rest):
            replies = write(replier, prompts, *rest)
            self.written += zip(prompts, replies, strict=True)
            return replies

        def noting_log_probs(replier, prompts, replies):
            totals = log_probs(replier, prompts, replies)
            self.read += zip(prompts, replies, totals, strict=True)
            return totals

        Replier.write = noting_write
        Replier.log_probs = noting_log_probs

    def loop(self):
        """Do every so many. Give whether the replies are the same, and the largest gap in a log-probability."""
        is_same = True
        for prompt, reply in self.written[:: args.every]:
            tokens = prompt.tokens[None].to(plain.device)
            mask = torch.ones_like(tokens)
            new = plain.generate(tokens, attention_mask=mask, max_new_tokens=args.tokens, do_sample=False)
            is_same &= (
                model.tokenizer.decode(new[0, tokens.shape[1] :], skip_special_tokens=True) == reply.text
            )
        gaps = []
        for prompt, reply, total in self.read[:: args.every]:
            tokens = torch.cat([prompt.tokens.cpu(), reply[:-1]])[None].to(plain.device)
            logits = plain(tokens, logits_to_keep=len(reply), use_cache=False).logits[0].float()
            gaps.append(abs(float(logits.log_softmax(-1)[range(len(reply)), reply].sum()) - total))
        return is_same, max(gaps)


OPTIONS = {"max_new_tokens": args.tokens, "progress": False}
il.generate(model, "Hello", max_new_tokens=1)

# One rule fails at every turn, and every failure is tried again, so the work itself grows tenfold.
rules = [il.Rule("Answer in French.", lambda _: False), support_bot.RULES[1]]
system = " ".join(rule.text for rule in rules)
for name, is_answered in (("logged replies", True), ("the model's replies", False)) if args.short else ():
    seconds = []
    for turns in (args.short, 10 * args.short):
        chat = chat_of(turns, system=system, is_answered=is_answered)
        seconds.append(
            common.timed(lambda chat=chat: il.diagnose(model, chat, rules, max_failures=99, **OPTIONS))[0]
        )
    short, long = seconds
    print(
        f"diagnose on {name}: {args.short} turns {short:.1f} s, ten times as many {long:.1f} s, {long / short:.1f}x"
    )

recording = Recording()
chats = [chat_of(args.turns, first * args.turns) for first in range(args.chats)]
ours, _ = common.timed(lambda: il.audit(chats, support_bot.RULES, model=model, **OPTIONS))
theirs, (is_same, gap) = common.timed(recording.loop)
theirs *= (len(recording.written) + len(recording.read)) / (
    len(recording.written[:: args.every]) + len(recording.read[:: args.every])
)
print(
    f"{args.chats} chats of {args.turns} turns, {len(recording.written)} replies written and {len(recording.read)} "
    f"read: audit {ours:.1f} s, loop {theirs:.1f} s scaled, {theirs / ours:.1f}x; same replies: {is_same}; "
    f"log-probabilities within {gap:.1e}"
)
