"""Text in, tokens and span masks out."""

from instrlens.prompts.answers import (
    Answer,
    Spelling,
    accepted,
    answer_text,
    as_typed,
    checked_answer,
    is_spelt,
    spellings,
)
from instrlens.prompts.continuations import (
    as_reply,
    decode_after,
    encode_after,
    reply_pieces,
    turn_controls,
    without_controls,
)
from instrlens.prompts.encoded import (
    Encoded,
    MissingSpanError,
    Spans,
    insert_tokens,
    is_templated,
    own_start,
    pad_batch,
)
from instrlens.prompts.encoder import Encoder, check_fits, template_date
from instrlens.prompts.locating import is_in_another_turn, locate
from instrlens.prompts.markup import (
    INSTRUCTION,
    JOIN,
    SYSTEM_ROLES,
    Chat,
    Mark,
    Prompt,
    PromptLike,
    Turn,
    as_prompt_list,
    describe,
    to_turns,
    without_instruction,
)
from instrlens.prompts.rules import check_roles, with_rule, without_history, without_rule
from instrlens.prompts.spans import SpanMask, is_same_text, marked_text, marks_other_text, prompt_tokens
from instrlens.prompts.turns import next_turn, turn_marks
from instrlens.prompts.words import ends_before
