"""Tune steering methods on validation examples, and compare them on test examples."""

from instrlens.evaluation.comparing import compare
from instrlens.evaluation.comparison import Comparison
from instrlens.evaluation.fixing import fix
from instrlens.evaluation.methods import METHODS, MethodName, by_label
from instrlens.evaluation.options import TuningOptions
from instrlens.evaluation.repair import Repair
from instrlens.evaluation.repairs import Repairs
from instrlens.evaluation.tuning import Tuning, tune
from instrlens.fitting import Lora
