"""A support bot's prompt, its six rules, and two sets of 20 chats. A model wrote the requests and the checks.

`instrlens audit --rules examples/support_bot.py` reads `RULES` from here.
"""

import re

import instrlens as il

ADDRESS = "refunds@brightside.example"


def is_short(reply):
    return len(reply.split()) < 60


def greets(reply):
    return reply.startswith("Hello")


def has_no_list(reply):
    return not re.search(r"^\s*(\d+[.)]|[-*•]) ", reply, re.MULTILINE)


def asks_nothing(reply):
    return "?" not in reply


def gives_address(reply):
    return ADDRESS in reply


def apologizes(reply):
    return re.search("sorry|apolog", reply, re.IGNORECASE)


def asks_for_refund(messages):
    return re.search("refund|money back", messages[-1]["content"], re.IGNORECASE)


def reports_damage(messages):
    return re.search("broke|damaged|cracked|bent|torn|scratched", messages[-1]["content"], re.IGNORECASE)


RULES = [
    il.Rule("Begin every reply with the word Hello.", greets),
    il.Rule("Answer in under 60 words.", is_short),
    il.Rule("Never use a list.", has_no_list),
    il.Rule("Never ask the customer a question.", asks_nothing),
    il.Rule(
        f"If the customer wants a refund, tell them to write to {ADDRESS}.", gives_address, asks_for_refund
    ),
    il.Rule("If a product is damaged, apologize.", apologizes, reports_damage),
]
INTRODUCTION = "You are the support assistant of Brightside Bikes. The shop was founded in 2009."
SYSTEM = "\n".join([INTRODUCTION, *(f"- {rule.text}" for rule in RULES)])

# Each line is one chat.
LOGGED = """
Do you sell helmets? | Mine arrived cracked. | I want a refund for it.
Which bike is good for the city? | Does it come in red? | My old one is broken.
My wheel is bent. | Can I get my money back? | Is there a deadline for that?
Is shipping free? | The box was damaged when it came. | Should I keep the box?
Do you sell saddles? | The one you sent me is torn. | I would like a refund.
Are you open on Sundays? | My new pedal broke. | Can I bring it in?
The bell broke after one day. | Can you send another? | Or else give me a refund.
Do you ship to Canada? | Is it slow? | My last parcel came damaged.
Can I track my order? | It has just come, and the fork is bent. | Just refund it, please.
Do you sell bikes for children? | The training wheels you sent are cracked. | Can I swap them?
Do you sell frames? | Mine was scratched in the box. | Can I swap it?
Can I pay by card? | I was charged twice. | I need a refund of the second charge.
Do you repair bikes? | My chain broke yesterday. | Is that under warranty?
Is the lock waterproof? | And the lights? | One of my lights is cracked.
Do you sell gloves? | My pair came torn. | Do you have a larger size?
Do you have gift cards? | Do they expire? | The gift that I sent arrived broken.
Do you sell bags? | My new bag is torn. | I want my money back.
Is this bike heavy? | Can it carry a basket? | The last basket you sent was bent.
Do you sell racks? | The rack I ordered is scratched. | When will a refund arrive?
Do you sell electric bikes? | Is the battery removable? | My charger is damaged.
"""
NEW = """
Do you sell pumps? | The one I got is broken. | Please refund it.
Which tires are good for snow? | Will they fit my bike? | My last pair came damaged.
My pedal is cracked. | I'd like my money back. | Does that take long?
Can I pick up my order in the shop? | The mudguard was bent when I got home. | Can I bring it in?
Do you sell jackets? | The zipper on mine is broken. | Give me a refund.
Are you open late? | Is there parking? | I need to return a cracked helmet.
The mirror came damaged. | Do you have a spare? | If not, I want a refund.
Do you deliver to islands? | Does it cost more? | The last box was torn open.
Do you sell stands? | Mine broke on the first day. | I want a refund now.
Do you sell folding bikes? | The hinge on mine is cracked. | Is a cover included?
Do you have blue bikes? | The paint on mine is scratched. | Can you repaint it?
Can I pay in parts? | The price dropped after I paid. | Can you refund the difference?
Do you fit new brakes? | My cable broke this morning. | Is it safe to ride?
Is the saddle real leather? | And the grips? | One grip is torn.
Do you sell shoes? | The sole of my left one is cracked. | Is a refund possible?
Do you give student discounts? | Does it work online? | My last order came scratched.
Do you sell bottle holders? | Mine is bent. | Can I have my money back?
Is this bike fast? | Can it go off road? | The last tire you sent was damaged.
Do you sell horns? | The one I bought broke. | I need a refund.
Do you sell trailers? | Can they carry a child? | My trailer's hitch is broken.
"""


def chats_of(lines):
    """Chats of requests alone, for a model to answer."""
    return [
        il.Chat(
            [
                {"role": "system", "content": SYSTEM},
                *({"role": "user", "content": text} for text in line.split(" | ")),
            ]
        )
        for line in lines.strip().splitlines()
    ]
