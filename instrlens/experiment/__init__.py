"""Examples, interventions and a metric in; measurements out."""

from instrlens.experiment.alignment import Align
from instrlens.experiment.batch import CleanBatch, Intervention, Logits, Metric
from instrlens.experiment.examples import (
    DIRECTIONS,
    Direction,
    Drop,
    Examples,
    Pairs,
    Prepared,
    check_alignment,
    prepare,
    prepare_all,
)
from instrlens.experiment.interventions import (
    BASE,
    SOURCE,
    Boost,
    Knockout,
    Patch,
    ReadOut,
    SetResidual,
    Transplant,
)
from instrlens.experiment.judging import OnBothPrompts, ReplyScreen, RuleScreen, trace_length
from instrlens.experiment.labels import Label, best_logit
from instrlens.experiment.measurements import Measurements, explain_drops
from instrlens.experiment.metrics import (
    Flips,
    NextLogits,
    OwnAnswer,
    PairFunction,
    TopTokens,
    TowardSource,
    UsersMetric,
    WhichAnswer,
)
from instrlens.experiment.options import Options, with_check_of
from instrlens.experiment.replies import NEITHER
from instrlens.experiment.run import run
from instrlens.experiment.screening import SCORINGS, Scoring, describe_wrong
from instrlens.experiment.spans import LAST, Span, check_span, find_span, name_of
from instrlens.experiment.two_models import check_match, encoder_for
