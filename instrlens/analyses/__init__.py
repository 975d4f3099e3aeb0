"""One file for each question. It opens with its algorithm, lists its interventions, and reads the measurements."""

from instrlens.analyses.base import AnswerScores, ExperimentResult
from instrlens.analyses.curves import OnsetCurve, own_count, panel_of
from instrlens.analyses.depth import DepthResult, boost_by_depth
from instrlens.analyses.difference import OnsetDifference, compare_onsets
from instrlens.analyses.fairness import WhichPairs, describe_fairness, name_differences, on_pairs
from instrlens.analyses.faithfulness import Faithfulness, faithfulness
from instrlens.analyses.figures import Panel
from instrlens.analyses.grid_drawing import OnsetGrid
from instrlens.analyses.grids import plot_checkpoints, plot_grid, plot_heatmap, plot_overlay
from instrlens.analyses.knockout import KnockoutResult, knockout_sweep
from instrlens.analyses.logit_lens import LogitLens, logit_lens
from instrlens.analyses.onset import conclude, find_onset, measure_pairs
from instrlens.analyses.onset_plan import DEFAULT_SPANS, SEARCH, OnsetMethod, Plan, check_rule_plan
from instrlens.analyses.onset_result import Curve, OnsetResult
from instrlens.analyses.onset_rows import OnsetRow, OnsetRows
from instrlens.analyses.patch_map import PatchMap, aligned, cell_logits, map_of, patch_map
from instrlens.analyses.patch_sweep import patch_sweep
from instrlens.analyses.reader_heads import ReaderHeads, reader_heads
from instrlens.analyses.reply_knockout import knockout_over_reply
from instrlens.analyses.reply_result import ReplyKnockout
from instrlens.analyses.rule_result import RuleOnset
from instrlens.analyses.scaling import ScaledEffects
from instrlens.analyses.screen import Screening, screen
from instrlens.analyses.site_effects import SiteEffects
from instrlens.analyses.sites import check_site_options, patch_sites
from instrlens.analyses.task_result import TaskVectors
from instrlens.analyses.task_vectors import task_vectors
from instrlens.analyses.token_onsets import TokenOnsets, find_token_onsets
