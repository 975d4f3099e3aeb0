"""What does each sentence of a system prompt do? Take it out, and see how far the replies' log-probability moves."""

from collections.abc import Callable, Iterable, Sequence
from difflib import get_close_matches
from functools import partial

from instrlens.auditing.log import Log
from instrlens.auditing.records import UNTRIED, AuditedTurn
from instrlens.models import Tokens
from instrlens.prompts import (
    SYSTEM_ROLES,
    Chat,
    Encoded,
    Places,
    after_reasoning,
    places_of,
    sentences_in,
    to_turns,
    with_systems,
    without_places,
)
from instrlens.results import progress_bar
from instrlens.scoring import Replier
from instrlens.steering import turn_tokens

ALIKE = 0.6  # Sentences that begin alike and share this much are one, with a date or a name filled in.


def wordings_in(chats: Iterable[Chat]) -> dict[str, set[str]]:
    """Each sentence of the chats' system turns as it is first met, with the wordings that other chats have for it."""
    wordings: dict[str, set[str]] = {}
    for chat in chats:
        systems = [turn.text for turn in to_turns(chat) if turn.role in SYSTEM_ROLES]
        own = [sentence for text in systems for sentence in sentences_in(text)]
        lacking = [first for first, known in wordings.items() if known.isdisjoint(own)]
        for sentence in own:
            if not any(sentence in known for known in wordings.values()):
                begun_alike = [other for other in lacking if other[:3] == sentence[:3]]
                [first] = get_close_matches(sentence, begun_alike, 1, ALIKE) or [sentence]
                wordings.setdefault(first, set()).add(sentence)
                lacking = [other for other in lacking if other != first]
    return wordings


def tokens_of(turn: AuditedTurn, prompt: Encoded, replier: Replier) -> Tokens:
    """A turn's reply as the model reads it, with the token that ends it. A rule of length acts on that one."""
    text = after_reasoning(turn.reply) if turn.is_logged else turn.reply
    return turn_tokens(replier.engine.model, prompt, text, ends=not (turn.is_cut_off and text))


def weigh(log: Log, replier: Replier, turns: Sequence[AuditedTurn], wordings: dict[str, set[str]]) -> None:
    """Record each sentence's effect on some turns, and each rule's pull."""
    rows = []
    for turn in turns:
        chat = log.prompt(turn)
        reader = replier.reading(is_logged=turn.is_logged)
        reply = tokens_of(turn, reader.encoder(chat), replier)
        turn.n_tokens = len(reply)
        if prompt := reader.encode(chat, len(reply)):
            rows.append((turn, chat, prompt, reply))
    log.left_out[UNTRIED] += len(turns) - len(rows)
    whole = replier.log_probs([row[2] for row in rows], [row[3] for row in rows])
    known: dict[tuple[int, str], float] = {}  # A rule that is one sentence is read once.

    def effects(places: Callable[[str], Places]) -> list[tuple[AuditedTurn, float]]:
        changed: dict[tuple[int, str], Encoded] = {}
        for at, (turn, chat, _, reply) in enumerate(rows):
            messages = with_systems(chat, lambda text: without_places(text, places(text)))
            if messages != chat.messages:
                prompt = replier.reading(is_logged=turn.is_logged).encode_changed(chat, messages, len(reply))
                changed |= {(at, prompt.text): prompt} if prompt else {}
                log.left_out[UNTRIED] += prompt is None
        new = [key for key in changed if key not in known]
        found = replier.log_probs([changed[key] for key in new], [rows[at][3] for at, _ in new])
        known.update(zip(new, found, strict=True))
        return [(rows[at][0], whole[at] - known[at, text]) for at, text in changed]

    for sentence in progress_bar(wordings, len(wordings), "sentence", replier.progress):
        for turn, effect in effects(partial(_places_of_any, wordings[sentence])):
            turn.effects[sentence] = effect
        log.wordings[sentence] = len(wordings[sentence])
    for rule in log.scorers:
        for turn, effect in effects(partial(places_of, rule)):
            turn.rules[rule].pull = effect


def _places_of_any(sentences: set[str], text: str) -> Places:
    return sorted(place for sentence in sentences for place in sentences_in(text).get(sentence, []))
