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
from instrlens.prompts.chat import THOUGHT
from instrlens.prompts.continuations import (
    as_reply,
    decode_after,
    encode_after,
    reply_pieces,
    turn_controls,
    without_controls,
)
from instrlens.prompts.dates import prints_date, set_template_date, template_date, using_date
from instrlens.prompts.encoded import (
    Encoded,
    MissingSpanError,
    Spans,
    insert_tokens,
    instruction_places,
    is_templated,
    own_start,
    pad_batch,
    without_span,
)
from instrlens.prompts.encoder import Encoder, check_fits
from instrlens.prompts.locating import locate
from instrlens.prompts.markup import (
    JOIN,
    SYSTEM_ROLES,
    Chat,
    Mark,
    Prompt,
    PromptLike,
    Turn,
    as_prompt_list,
    as_tagged,
    describe,
    to_turns,
)
from instrlens.prompts.reasoning import after_reasoning, answer_in, is_thinking, open_tag, reasoning_length
from instrlens.prompts.roles import is_in_system_turn
from instrlens.prompts.rules import (
    as_source,
    check_roles,
    differ_only_in_instruction,
    places_of,
    rule_as_held,
    with_reminder,
    with_rule,
    with_systems,
    without_history,
    without_places,
    without_rule,
    without_text,
)
from instrlens.prompts.sentences import Places, sentence_starts, sentences_in, split_at
from instrlens.prompts.spans import INSTRUCTION, SpanMask, marked_text, prompt_tokens, span_tokens
from instrlens.prompts.tool_calls import decoded_arguments
from instrlens.prompts.turns import next_turn, turn_marks
from instrlens.prompts.wordings import (
    Passage,
    TurnName,
    Wording,
    checked_turn,
    is_said_in,
    is_worded,
    marks_other_text,
    text_of,
    wordings_of,
)
from instrlens.prompts.words import ends_before, is_whole
