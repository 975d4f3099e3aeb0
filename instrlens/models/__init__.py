"""Loading, and one adapter for each kind of model. Only this package knows the libraries' insides."""

from instrlens.models.adapter import NOT_CAUSAL, Adapter, Tokens, unsupported
from instrlens.models.blocks import Block, acting, open_entries, passing
from instrlens.models.calls import FOR_LIFE, follow_calls, generate_prompts, stand_in, whole_pass
from instrlens.models.copying import sharing_copy
from instrlens.models.identity import (
    are_alike,
    fingerprint,
    of_buffers,
    of_loaded,
    of_source,
    of_tokenizer,
    weights_state,
)
from instrlens.models.interception import NoScoresError, intercept
from instrlens.models.interface import Keys, Term, attention_module
from instrlens.models.kinds import adapt
from instrlens.models.load import DTYPES, Dtype, load, load_encoder, parse_device
from instrlens.models.loading_bars import clearing_bars
from instrlens.models.lora_copy import LoraWeights, check_takes_lora, with_lora
from instrlens.models.mixers import CHUNK, mixer_modules
from instrlens.models.peft_adapters import adapters_differ
from instrlens.models.points import ATTENTION_INPUTS, INSIDE_ATTENTION, PROJECTIONS, Site, attach
from instrlens.models.precision import HALF, InFloat32, coarse_arithmetic, rounding_step
from instrlens.models.quantised import quantisation
from instrlens.models.shape import Shape
from instrlens.models.sharing import (
    ScopedHook,
    evaluating,
    has_user_hooks,
    hooks_state,
    uncompiled,
    user_hooks_paused,
)
from instrlens.models.stack import (
    Attend,
    AttentionSpec,
    DoneError,
    Heads,
    Mix,
    Mixer,
    Resid,
    Stack,
    State,
    UnsupportedError,
)
from instrlens.models.survey import survey
