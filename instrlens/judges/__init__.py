"""Judges of generated text: classifiers, chat models, and measures of fluency and relevance."""

from instrlens.judges.base import ChatJudge, Judge
from instrlens.judges.base import named_check as named_check
from instrlens.judges.base import without_cached as without_cached
from instrlens.judges.classifiers import Classifier, ZeroShot
from instrlens.judges.endpoint import Endpoint
from instrlens.judges.local import ChatModel
from instrlens.judges.measures import Measure, Quality, quality
from instrlens.judges.measures import identity_of as identity_of
from instrlens.judges.rubric import Rubric
from instrlens.judges.spec import parse
from instrlens.judges.spec import resolve as resolve

# The public names. Those that are imported "as" themselves are for other packages of ours.
__all__ = [
    "ChatJudge",
    "ChatModel",
    "Classifier",
    "Endpoint",
    "Judge",
    "Measure",
    "Quality",
    "Rubric",
    "ZeroShot",
    "parse",
    "quality",
]
