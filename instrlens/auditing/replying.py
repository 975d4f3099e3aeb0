"""An audited reply as the model reads it."""

import torch

from instrlens.auditing.records import AuditedTurn
from instrlens.models import Tokens
from instrlens.prompts import Encoded, after_reasoning, as_reply, encode_after, is_templated
from instrlens.scoring import Replier


def tokens_of(turn: AuditedTurn, prompt: Encoded, replier: Replier) -> Tokens:
    """A turn's reply as the model reads it, with the token that ends it. A rule of length acts on that one."""
    text = after_reasoning(turn.reply) if turn.is_logged else turn.reply
    tokens = encode_after(prompt, as_reply(prompt, text)) if text else []
    if not (turn.is_cut_off and tokens):
        tokens.append(replier.engine.model.end_of_turn(templated=is_templated(prompt)))
    return torch.tensor(tokens)
