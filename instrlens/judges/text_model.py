"""A classifier or an embedder that loads on first use and never cuts a text short."""

import json
import os
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
from huggingface_hub.errors import RemoteEntryNotFoundError
from jaxtyping import Float
from torch import Tensor

from instrlens.errors import InputError, ModelError, check_count
from instrlens.judges.base import without_cached
from instrlens.models import clearing_bars

_BATCH = 16
_SENTENCE_CONFIG = "sentence_bert_config.json"


class TextModel:
    """A model with or without a classification head, and its tokenizer. It runs on the CPU in float32."""

    def __init__(self, name: str | os.PathLike[str], *, head: bool) -> None:
        if not isinstance(name, str | os.PathLike) or not str(name).strip():
            raise InputError(f"A judge's model must be a hub name or a folder, not {name!r}.")
        self.name = os.fspath(name)
        self._head = head

    __getstate__ = without_cached

    @cached_property
    def config(self) -> Any:
        return self._load("AutoConfig")

    @cached_property
    def tokenizer(self) -> Any:
        return self._load("AutoTokenizer", padding_side="right")

    @cached_property
    def model(self) -> Any:
        auto = "AutoModelForSequenceClassification" if self._head else "AutoModel"
        model, report = self._load(auto, dtype="float32", output_loading_info=True)
        if missing := sorted(key for key in report["missing_keys"] if self._head or "pooler" not in key):
            raise ModelError(
                f"{self.name} has no weights for {missing[0]}, so its scores would be random. "
                f"Choose a trained {'classifier' if self._head else 'embedding model'}."
            )
        return model.eval()

    @cached_property
    def limit(self) -> int:
        """The most tokens that the model reads at once. An embedder's own window comes before its tokenizer's."""
        stated = self.tokenizer.model_max_length
        if not self._head:
            stated = _sentence_window(self.name) or stated
        return min(stated, getattr(self.config, "max_position_embeddings", stated))

    def logits(self, texts: Sequence[str], hypothesis: str | None = None) -> Float[Tensor, "text label"]:
        """The head's logits for each text, or for each text followed by `hypothesis`."""
        second = None if hypothesis is None else [hypothesis] * len(texts)
        # Split, or a "</s>" in a text would end the premise early.
        rows = self.tokenizer(list(texts), second, split_special_tokens=True, verbose=False)
        for text, ids in zip(texts, rows["input_ids"], strict=True):
            if len(ids) > self.limit:
                raise InputError(
                    f"The text {text[:40]!r}… has {len(ids)} tokens and the judge {self.name} reads "
                    f"{self.limit}. Lower max_new_tokens, or choose a judge with a longer context."
                )
        logits = torch.cat([output.logits for output, _ in self._run(rows)])
        if not logits.isfinite().all():
            raise ModelError(f"The judge {self.name} gave non-finite logits. Choose another judge.")
        return logits

    def embed(self, texts: Sequence[str]) -> Float[Tensor, "text width"]:
        """The mean over tokens, at unit length. A long text is read in windows."""
        rows = self.tokenizer(
            list(texts),
            split_special_tokens=True,
            truncation=True,
            max_length=self.limit,
            return_overflowing_tokens=True,
        )
        owners = torch.tensor(rows.pop("overflow_to_sample_mapping"))
        sums = torch.cat([(out.last_hidden_state * mask[..., None]).sum(1) for out, mask in self._run(rows)])
        pooled = sums.new_zeros(len(texts), sums.shape[1]).index_add(0, owners, sums)
        return torch.nn.functional.normalize(pooled, dim=1)

    def _run(self, rows: Any) -> Iterator[tuple[Any, Any]]:
        model = self.model
        for start in range(0, len(rows["input_ids"]), _BATCH):
            part = {key: values[start : start + _BATCH] for key, values in rows.items()}
            batch = self.tokenizer.pad(part, return_tensors="pt")
            with torch.no_grad():
                output = model(**batch)
            yield output, batch["attention_mask"]

    def _load(self, auto: str, **options: Any) -> Any:
        import transformers

        try:
            with clearing_bars():
                return getattr(transformers, auto).from_pretrained(os.path.expanduser(self.name), **options)
        except (OSError, ValueError) as error:
            reason = str(error).strip().partition("\n")[0]
            raise ModelError(
                f"Can't load the judge {self.name} ({reason}). Check the name and the network, or choose "
                "another model (for a classifier, 'zero-shot' can stand in)."
            ) from error


def _sentence_window(name: str) -> int | None:
    """The window that a model's sentence-transformers configuration gives, if any."""
    folder = Path(name).expanduser()
    file = folder / _SENTENCE_CONFIG if folder.is_dir() else _download_sentence_config(name)
    if file is None or not file.exists():
        return None
    try:
        window = json.loads(file.read_bytes()).get("max_seq_length")
        if window is not None:
            check_count("max_seq_length", window)
    except (OSError, ValueError, AttributeError) as error:
        raise ModelError(f"Can't read the judge's window from {file} ({error}). Mend that file.") from error
    return window


def _download_sentence_config(name: str) -> Path | None:
    """None if the model is known to have no such file. Being unable to ask the hub doesn't show that."""
    try:
        return Path(huggingface_hub.hf_hub_download(name, _SENTENCE_CONFIG))
    except RemoteEntryNotFoundError:
        return None
    except Exception as error:  # The hub's errors come from several libraries and share no base.
        if huggingface_hub.try_to_load_from_cache(name, _SENTENCE_CONFIG) is huggingface_hub._CACHED_NO_EXIST:
            return None
        raise ModelError(
            f"Can't get {_SENTENCE_CONFIG}, which gives the window of the judge {name}. "
            "Run this once with the hub in reach, or give the model's folder."
        ) from error
