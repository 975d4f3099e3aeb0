"""Train the learned reasoner from a seed, and keep its weights in the user's cache."""

import contextlib
import dataclasses
import hashlib
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from jaxtyping import Float, UInt8
from torch import Tensor
from torch.nn import functional

from instrlens.errors import InputError, ModelError, check_count, check_positive, warn
from instrlens.results import cache_folder, check_writable, digest, progress_bar, write_atomic
from instrlens.theory.learned import LearnedReasoner
from instrlens.theory.problems import CLEAN_STATES, NAMES, sample_problems

# Raise it with any change to the model, the problems or the training loop: old weights then go unused.
CACHE_VERSION = 2
WARM_UP = 0.1


@dataclasses.dataclass(frozen=True, kw_only=True)
class Training:
    """The size of a learned reasoner and of its training. The defaults are the paper's.

    Attributes:
        n: The number of propositions, at least 8.
        width: The width of the residual stream, at least 2.
        steps: The number of AdamW steps, each on fresh problems.
        batch_size: The number of problems in a step.
        learning_rate: The peak rate. The rate rises linearly for a tenth of the steps, then falls linearly.

    Raises:
        InputError: A size is too small or not a whole number, or the learning rate is not above 0.

    Examples:
        >>> il.theory.train_reasoner(il.theory.Training(n=16, width=32, steps=1000))
    """

    n: int = 64
    width: int = 128
    steps: int = 8192
    batch_size: int = 512
    learning_rate: float = 5e-4

    def __post_init__(self) -> None:
        for name, minimum in (("n", len(NAMES)), ("width", 2), ("steps", 1), ("batch_size", 1)):
            check_count(name, getattr(self, name), minimum=minimum)
            object.__setattr__(self, name, int(getattr(self, name)))
        check_positive("learning_rate", self.learning_rate)
        object.__setattr__(self, "learning_rate", float(self.learning_rate))


def train_reasoner(
    training: Training | None = None, *, seed: int = 0, cache: bool = True, progress: bool = True
) -> LearnedReasoner:
    """Train a reasoner on the CPU, or load it from the cache.

    Args:
        training: The size of the reasoner and of its training. By default the paper's.
        seed: Decides the initial weights, the problems and the dropout.
        cache: Whether to reuse and keep the trained weights in the user's cache, which INSTRLENS_CACHE moves.
        progress: Whether to show a progress bar.

    Returns:
        The reasoner, in eval mode and with its gradients off.

    Raises:
        InputError: An option is malformed, or the cache can't be written.
        ModelError: The training diverged.

    Examples:
        >>> reasoner = il.theory.train_reasoner(il.theory.Training(n=16, width=32, steps=1000), seed=1)
    """
    training = Training() if training is None else training
    if not isinstance(training, Training):
        raise InputError(f"training must be a Training, such as Training(n=16, width=32), not {training!r}.")
    check_count("seed", seed, minimum=0)
    seed = int(seed)
    path = cache_path(training, seed)
    # Notebooks often switch gradients off for the whole process.
    with torch.inference_mode(False), torch.enable_grad(), on_cpu():
        model = LearnedReasoner(training.n, training.width, seed=seed)
        if not (cache and _load(model, path)):
            if cache:
                _check_cache(path)
            _fit(model, training, seed, progress)
            if cache:
                write_atomic(path, _serialise(model, path))
    return model.requires_grad_(False).eval()


def on_cpu() -> contextlib.AbstractContextManager[object]:
    """Override another default device. The override slows every call to torch, so it is used only then."""
    return contextlib.nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu")


def cache_path(training: Training, seed: int) -> Path:
    """Where these weights are kept. The libraries are in the key because their random streams may change."""
    libraries = {"torch": torch.__version__, "numpy": np.__version__}
    key = digest(dataclasses.asdict(training) | libraries | {"seed": seed})
    return cache_folder() / "reasoners" / f"v{CACHE_VERSION}-n{training.n}-{key[:16]}.safetensors"


def _fit(model: LearnedReasoner, training: Training, seed: int, progress: bool) -> None:
    rng = np.random.default_rng([seed, 0])
    optimiser = torch.optim.AdamW(model.parameters(), weight_decay=0.01, fused=True)
    warm_up = WARM_UP * training.steps
    bar = progress_bar(range(training.steps), training.steps, "step", progress)
    for step in bar:
        share = min((step + 1) / warm_up, (training.steps - step) / (training.steps - warm_up), 1.0)
        optimiser.param_groups[0]["lr"] = share * training.learning_rate
        problems = sample_problems(rng, training.batch_size, n=training.n)
        logits = model(problems.rules, problems.facts("a"), dropout=rng)
        loss = functional.binary_cross_entropy_with_logits(logits, problems.states(CLEAN_STATES))
        if not loss.isfinite():
            raise ModelError(f"Training diverged at step {step}. Lower learning_rate.")
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        bar.set_postfix(loss=f"{loss.item():.2e}", refresh=False)
    optimiser.zero_grad()


def _check_cache(path: Path) -> None:
    try:
        check_writable(path)
    except InputError as error:
        advice = "Set INSTRLENS_CACHE to a writable folder."
        raise InputError(f"Can't cache the weights as {path}. {advice}") from error


def _checksum(weights: dict[str, Float[Tensor, "..."]], path: Path) -> UInt8[Tensor, "32"]:
    """Safetensors doesn't notice a changed value, nor a file that was given another's name."""
    checksum = hashlib.sha256(path.name.encode() + safetensors.torch.save(weights)).digest()
    return torch.tensor(list(checksum), dtype=torch.uint8)


def _serialise(model: LearnedReasoner, path: Path) -> bytes:
    weights = dict(model.state_dict())
    metadata = {"format": "instrlens.reasoner", "format_version": str(CACHE_VERSION)}
    return safetensors.torch.save(weights | {"checksum": _checksum(weights, path)}, metadata)


def _load(model: LearnedReasoner, path: Path) -> bool:
    """Fill `model` from the cache if it can be; otherwise leave `model` as it was."""
    if not path.is_file():
        return False
    try:
        weights = safetensors.torch.load(path.read_bytes())
        if weights.pop("checksum").tolist() != _checksum(weights, path).tolist():
            raise ValueError("wrong checksum")
    except (OSError, KeyError, ValueError, safetensors.SafetensorError) as error:
        warn(f"The cached reasoner {path} is damaged ({error}). Training it again.")
        return False
    model.load_state_dict(weights)
    return True
