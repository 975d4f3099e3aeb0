"""Examples, interventions and a metric in; measurements out."""

from instrlens.experiment.batch import Batch, Intervention, Logits, Metric
from instrlens.experiment.examples import (
    DIRECTIONS,
    Align,
    Direction,
    Drop,
    Examples,
    Pairs,
    Prepared,
    check_alignment,
    prepare,
    prepare_all,
)
from instrlens.experiment.interventions import BASE, SOURCE, Boost, Knockout, Patch, ReadOut, Transplant
from instrlens.experiment.labels import best_logit
from instrlens.experiment.measurements import (
    ExperimentResult,
    Measurements,
    describe_pairs,
    describe_unscreened,
    with_pair_indices,
)
from instrlens.experiment.metrics import (
    Flips,
    NextLogits,
    NextToken,
    OwnAnswer,
    PairFunction,
    TowardSource,
    UsersMetric,
)
from instrlens.experiment.run import Options, run
from instrlens.experiment.scoring import along
from instrlens.experiment.screening import SCORINGS, Check, Scoring
from instrlens.experiment.spans import LAST, Span, check_span, name_of

__all__ = [
    "BASE",
    "DIRECTIONS",
    "LAST",
    "SCORINGS",
    "SOURCE",
    "Align",
    "Batch",
    "Boost",
    "Check",
    "Direction",
    "Drop",
    "Examples",
    "ExperimentResult",
    "Flips",
    "Intervention",
    "Knockout",
    "Logits",
    "Measurements",
    "Metric",
    "NextLogits",
    "NextToken",
    "Options",
    "OwnAnswer",
    "PairFunction",
    "Pairs",
    "Patch",
    "Prepared",
    "ReadOut",
    "Scoring",
    "Span",
    "TowardSource",
    "Transplant",
    "UsersMetric",
    "along",
    "best_logit",
    "check_alignment",
    "check_span",
    "describe_pairs",
    "describe_unscreened",
    "name_of",
    "prepare",
    "prepare_all",
    "run",
    "with_pair_indices",
]
