"""Estimates with their intervals, tests of differences, and the step that an onset is."""

from instrlens.stats.clusters import (
    Counts,
    change_over_chats,
    change_p,
    higher_p,
    mean_over_chats,
    rate_over_chats,
)
from instrlens.stats.intervals import (
    Estimate,
    Values,
    difference_interval,
    estimate,
    estimate_mean,
    estimate_rate,
    rate_interval,
    resample,
    wilson,
)
from instrlens.stats.search import coarse_layers, search_path
from instrlens.stats.significance import holm, paired_p
from instrlens.stats.staircase import find_steps
from instrlens.stats.step import (
    MIN_PAIRS,
    Onset,
    describe_shape,
    fit_step,
    locate_onset,
    resampled_bounds,
    unless_into_neither,
    whole_interval,
)
