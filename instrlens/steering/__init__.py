"""Interventions, steered generation, and views of what they did."""

from instrlens.steering.answers import SideBySide, side_by_side
from instrlens.steering.attaching import attach, steered
from instrlens.steering.attention import PASTA, InstABoost, SpotLight, add_bias
from instrlens.steering.attention_method import (
    AttentionMethod,
    AttentionSite,
    HeadMethod,
    bias_table,
    steered_heads,
)
from instrlens.steering.decoding import Decoding, PatchedFrom
from instrlens.steering.degenerate import flags_of, instruction_in, is_broken
from instrlens.steering.drift import drift
from instrlens.steering.fit_report import FEWEST_FAILURES, FitReport, ScaleResult
from instrlens.steering.fitted import FittedMethod
from instrlens.steering.gate import Gated, ungated
from instrlens.steering.generated import Generation
from instrlens.steering.generation import Draft, continue_prompts, generate, write
from instrlens.steering.guidance import Guidance
from instrlens.steering.head_boost import HeadBoost
from instrlens.steering.kv_boost import KVBoost, change_table, token_places
from instrlens.steering.latent import (
    LATENT_METHODS,
    DiffMean,
    LatentMethod,
    Linear,
    PCAct,
    PCDiff,
    Projection,
    Random,
)
from instrlens.steering.losses import FEWEST_BEFORE, RIGHT_ANSWERS, Loss, harm_of
from instrlens.steering.mass import AttentionMass, attention_mass, plot_attention, read_attention
from instrlens.steering.method import Method, parts_of
from instrlens.steering.opening import from_recipe, load_method, transferable
from instrlens.steering.profiling import HeadProfile, profile_heads, rank_heads
from instrlens.steering.reading import (
    Continuations,
    LogProb,
    check_paired,
    continuation_tokens,
    divergence,
    encode_all,
    encode_each,
    in_batches,
    last_residuals,
    log_prob,
    pair_up,
    read_replies,
    reply_logits,
    token_log_probs,
    turn_tokens,
)
from instrlens.steering.saving import METHOD, Recipe, to_recipe
from instrlens.steering.task_vector import TaskVector
from instrlens.steering.trainable import Trainable, blank_method
from instrlens.steering.vsteer import VSteer
