"""Does a reply keep a rule? One scorer gives the verdict, and one `evaluate` measures a method by it."""

from instrlens.scoring.calls import conversations_in
from instrlens.scoring.constraints import WHOLES, Constraint, accuracy_frame
from instrlens.scoring.evaluating import evaluate, evaluate_rules
from instrlens.scoring.examples import (
    Demonstration,
    Example,
    History,
    check_types,
    is_list_of,
    system_text,
    transcript,
)
from instrlens.scoring.harm import ANY_REPLY, is_sound, measure_harm
from instrlens.scoring.questions import (
    OPEN,
    Questions,
    checked_questions,
    chosen_questions,
    find_answer,
    in_examples,
    in_prompts,
    not_asked,
    open_requests,
    split_questions,
)
from instrlens.scoring.replying import Replier, write_missing
from instrlens.scoring.rules import Check, Rule, ask, name_of
from instrlens.scoring.scorer import Reply, Score, Scorer
from instrlens.scoring.trials import MEASURES, Answer, ScoredReply, Trial, reply_frame, without_nan
from instrlens.scoring.turns import Conversation, checked_chats, checked_rules
from instrlens.scoring.verdicts import (
    BROKEN,
    CUT_OFF,
    FAILS,
    LOOPS,
    NOT_APPLICABLE,
    PASSES,
    RECITES,
    UNSOUND,
    describe_limit,
)
