"""Judges of generated text: classifiers, chat models, and measures of fluency and relevance."""

from instrlens.judges.base import ChatJudge, Judge, named_check, without_cached
from instrlens.judges.classifiers import Classifier, ZeroShot
from instrlens.judges.endpoint import Endpoint
from instrlens.judges.local import ChatModel
from instrlens.judges.measures import Measure, Quality, identity_of, quality
from instrlens.judges.rubric import Rubric
from instrlens.judges.spec import parse, resolve

# The public names. The rest are for other packages of ours.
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
