"""Tasks for comparing steering methods: your own, generated rule-keeping ones, IFEval, and the InstABoost paper's."""

from instrlens.scoring import Demonstration, Example
from instrlens.tasks.catalog import NAMES, TaskName, get, options
from instrlens.tasks.check_specs import import_code, is_code, parse_check
from instrlens.tasks.constraints import ifeval_check
from instrlens.tasks.emotions import emotion
from instrlens.tasks.files import read, read_replies
from instrlens.tasks.instructions import ifeval, system_ifeval
from instrlens.tasks.knowledge import triviaqa, truthfulqa
from instrlens.tasks.personas import persona
from instrlens.tasks.prompting import prompt_of
from instrlens.tasks.rules import rule_keeping
from instrlens.tasks.scorers import judged, scorer_of
from instrlens.tasks.task import Task, instruction_of
from instrlens.tasks.toxic import toxicity

# The public names. The others are for other packages of ours.
__all__ = [
    "NAMES",
    "Demonstration",
    "Example",
    "Task",
    "emotion",
    "get",
    "ifeval",
    "ifeval_check",
    "judged",
    "options",
    "persona",
    "read",
    "rule_keeping",
    "system_ifeval",
    "toxicity",
    "triviaqa",
    "truthfulqa",
]
