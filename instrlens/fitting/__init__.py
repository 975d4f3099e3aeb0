"""Train a method with the model's weights frozen, and measure what it gains and costs."""

from instrlens.fitting.fit import fit_head_boost
from instrlens.fitting.rows import Lesson, reply_lessons
from instrlens.fitting.training import BATCH, batches_of
