"""Edits to a forward pass, and the two paths that run them: hooks, and one fast walk through the blocks."""

from instrlens.engine.activations import Activation, Activations, spread_like
from instrlens.engine.attached import AttachedScope, Attachment
from instrlens.engine.attached_cache import RowSpans
from instrlens.engine.cancelling import stop_if_cancelled, until
from instrlens.engine.edits import (
    ABSENT,
    Constant,
    Edit,
    Edits,
    KeyBias,
    Place,
    Scores,
    SpanRows,
    Steering,
    attention_pattern,
    bind,
)
from instrlens.engine.following import followers
from instrlens.engine.kv_change import KVChange, NumberedSpans, changed_heads
from instrlens.engine.lens import Lens, Model, adapter_of, as_lens, encode
from instrlens.engine.logits import check_finite_logits, not_finite
from instrlens.engine.prefixes import Prefix, sharing_order
from instrlens.engine.running import Engine, EngineOptions, RunBatch, check_memory, memory_limit, running
from instrlens.engine.runs import Group, PatchBranch, PromptContinuation, Rerun, Runs, first_true
from instrlens.engine.scope import Scope
from instrlens.engine.session import Logits
from instrlens.engine.splicing import Splice
from instrlens.engine.steered import steered_copy
from instrlens.engine.sweep import clean_runs, sweep
from instrlens.engine.walk import Variant, backward_bytes
