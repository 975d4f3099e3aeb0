"""Grids of models and datasets, run in resumable shards."""

from instrlens.studies.config import read_config
from instrlens.studies.result import Study
from instrlens.studies.run import run_study
