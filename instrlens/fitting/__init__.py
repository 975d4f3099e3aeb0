"""Train a method with the model's weights frozen, and measure what it gains and costs. Begin with `fit`."""

from instrlens.fitting.fit import Fit
from instrlens.fitting.lora import ALPHA, LEARNING_RATE, RANK, Lora, train_lora
from instrlens.fitting.options import FitOptions
