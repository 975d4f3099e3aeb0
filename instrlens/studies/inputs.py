"""A study's models, datasets and tasks by label, checked before any work is done."""

import json
import os
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from inspect import signature
from typing import Any, NamedTuple, TypeVar

import pandas as pd
from torch import nn

from instrlens import datasets, tasks
from instrlens.analyses import check_site_options
from instrlens.datasets import BUILT_IN, ContrastPair, Dataset
from instrlens.engine import Lens, as_lens
from instrlens.errors import InputError, check_choice, check_count, faults_in
from instrlens.evaluation import METHODS, TuningOptions, by_label
from instrlens.models import DTYPES, load_encoder, parse_device
from instrlens.prompts import Encoded, to_turns
from instrlens.results import digest, short_name
from instrlens.scoring import Scorer, chosen_questions
from instrlens.studies.jobs import Source
from instrlens.studies.judged import Judged

T = TypeVar("T")
LOAD_OPTIONS = ("revision", "device", "dtype", "device_map")
_ONE_DATASET = str | os.PathLike | Dataset | pd.DataFrame


def labelled_models(given: Any, defaults: Mapping[str, Any]) -> dict[str, Source]:
    """Models by label. One that has none is known by its name, with as much more as tells it apart."""

    def names(source: Source) -> list[str]:
        options = (str(value) for key, value in source.options.items() if value != defaults.get(key))
        return [short_name(source.name), source.name, " ".join([short_name(source.name), *options])]

    if isinstance(given, Mapping) and "name" in given and given.keys() <= {"name", *LOAD_OPTIONS}:
        given = [given]  # One model's arguments, and not labels.
    single = str | os.PathLike | nn.Module | Lens
    return _labelled("models", given, single, lambda item: _source(item, defaults), names)


def labelled_datasets(given: Any, seed: int) -> dict[str, Dataset]:
    """Datasets by label."""
    if isinstance(given, Iterable) and not isinstance(given, _ONE_DATASET | Mapping):
        given = list(given)
    if isinstance(given, list) and given and all(isinstance(item, ContrastPair) for item in given):
        given = [given]
    found = _labelled(
        "datasets", given, _ONE_DATASET, lambda item: _dataset(item, seed), lambda one: [one.name]
    )
    for label, dataset in found.items():
        _check_pairs(label, dataset)
    return {
        label: Dataset(one.pairs, name=label, seed=one.seed, rule=one.rule) for label, one in found.items()
    }


def labelled_checks(given: Any, max_new_tokens: int | None, data: Mapping[str, Dataset]) -> dict[str, Judged]:
    """How each dataset that has a check is judged, by its label."""
    checks = given if isinstance(given, Mapping) else dict.fromkeys(data if given is not None else (), given)
    checks = {label: dataset.rule for label, dataset in data.items() if dataset.rule} | dict(checks)
    for label in checks:
        check_choice("A label in check", label, data)
    for label, dataset in data.items():
        if label not in checks and not all(pair.has_answers for pair in dataset):
            raise InputError(
                f"The pairs of {label!r} have no answers. Give check=, as one function or as a mapping from labels."
            )
    if not checks and (given is not None or max_new_tokens is not None):
        raise InputError(
            "check and max_new_tokens apply to the datasets that a check judges, and there are none."
        )
    if max_new_tokens is not None:
        check_count("max_new_tokens", max_new_tokens)
    for check in checks.values():
        Scorer.of(check)
    return {label: Judged(check, max_new_tokens and int(max_new_tokens)) for label, check in checks.items()}


def labelled_tasks(given: Any, seed: int) -> dict[str, tasks.Task]:
    """Steering tasks by label."""

    def task(item: Any) -> tasks.Task:
        return item if isinstance(item, tasks.Task) else tasks.get(item, seed=seed)

    return _labelled("tasks", given, str | tasks.Task, task, lambda one: [one.name])


def compare_options(given: Any) -> dict[str, Any]:
    """The options for `compare`. What can be checked without a model is checked now."""
    ours = ("checkpoint", "seed", "progress")
    accepted = ["methods", "strengths", "n_test", "questions", "n_questions", *TuningOptions.__annotations__]
    known = [option for option in accepted if option not in ours]
    options = _options("compare", {} if given is None else given, known, example={"quick": True})
    for switch in ("quick", "exhaustive", "sound"):
        # In a study's file, "false" in quotes would count as true.
        if options.get(switch) not in (None, True, False):
            raise InputError(f"{switch} in compare must be true or false, not {options[switch]!r:.60}.")
    chosen_questions(options.get("questions"), options.get("n_questions"), quick=False)
    if options.get("methods") is not None:
        options["methods"] = by_label(options["methods"])
        for method in options["methods"].values():
            if isinstance(method, str):
                check_choice("A method", method, METHODS)
    return options


def sites_options(given: Any) -> dict[str, Any] | None:
    """The options for `patch_sites`, if the study is to run it."""
    if given is None:
        return None
    checked = signature(check_site_options).parameters
    given = _options("sites", given, [*checked, "span", "max_pairs"], example={"site": "head"})
    check_site_options(**{option: value for option, value in given.items() if option in checked})
    check_count("max_pairs in sites", 1 if given.get("max_pairs") is None else given["max_pairs"])
    if not isinstance(given.get("span", ""), str):
        raise InputError(
            "The span in sites must be a name. Mark your own in the prompts: [SPAN name]…[/SPAN]."
        )
    return given


def _options(what: str, given: Any, known: list[str], example: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(given, Mapping):
        raise InputError(f"{what} must map options to values, as in {example}; not {given!r:.80}.")
    for option in given:
        check_choice(f"An option in {what}", option, known)
    return dict(given)


def _labelled(
    what: str, given: Any, single: Any, make: Callable[[Any], T], names: Callable[[T], list[str]]
) -> dict[str, T]:
    if isinstance(given, Mapping):
        if not all(isinstance(label, str) and label.strip() for label in given):
            raise InputError(f"The labels of {what} must be text, not {list(given)!r:.80}.")
        return {label: make(item) for label, item in given.items()}
    if not isinstance(given, single | Iterable):
        raise InputError(f"{what} must be a list, or a mapping from labels; not {given!r:.80}.")
    items = [make(item) for item in ([given] if isinstance(given, single) else given)]
    for labels in zip(*map(names, items), strict=True):
        if len(set(labels)) == len(items):
            return dict(zip(labels, items, strict=True))
    if items:
        [(label, count)] = Counter(names(item)[-1] for item in items).most_common(1)
        raise InputError(f"{count} {what} would be labelled {label!r}. Give a mapping from labels to {what}.")
    return {}


def _source(item: Any, defaults: Mapping[str, Any]) -> Source:
    if isinstance(item, nn.Module | Lens):
        if any(value is not None for value in defaults.values()):
            raise InputError(
                "device and dtype can't apply to a loaded model. Give its name, or leave them out."
            )
        return Source(as_lens(item).name, lens=as_lens(item))
    options = dict(item) if isinstance(item, Mapping) else {"name": item}
    name = options.pop("name", None)
    if not isinstance(name, str | os.PathLike) or not str(name).strip():
        raise InputError(
            "A model is a hub id, a folder, a loaded model, or the arguments of il.load, as in "
            f"{{'name': 'gpt2', 'dtype': 'float16'}}; not {item!r:.80}."
        )
    for key in options:
        check_choice("A model's option", key, LOAD_OPTIONS)
    name = os.path.expanduser(name)
    # A worker's working folder need not be ours.
    is_folder = os.path.exists(name) or name.startswith(".") or isinstance(item, os.PathLike)
    if "device_map" in options:
        defaults = {"dtype": defaults["dtype"]}
    options = {**defaults, **options}
    if options.get("dtype") is not None:
        check_choice("dtype", str(options["dtype"]).removeprefix("torch."), DTYPES)
    if options.get("device") is not None:
        parse_device(options["device"])
    return Source(os.path.abspath(name) if is_folder else name, options)


def _dataset(item: Any, seed: int) -> Dataset:
    if isinstance(item, str) and item in BUILT_IN:
        return BUILT_IN[item](seed=seed)
    if isinstance(item, str) and not os.path.splitext(item)[1] and not os.path.exists(item):
        check_choice("A dataset that is not a file", item, BUILT_IN)
    if isinstance(item, str | os.PathLike):
        return datasets.read(item)
    if not isinstance(item, Iterable) or isinstance(item, Mapping | pd.DataFrame):
        raise InputError(
            f"A dataset is a built-in's name, a file or a sequence of pairs, not a {type(item).__name__}. "
            "Make one with il.datasets, as in key_value(n=8) or from_frame(frame)."
        )
    name = getattr(item, "name", None) or "custom"
    return Dataset(tuple(item), name=name, seed=getattr(item, "seed", None), rule=getattr(item, "rule", None))


def _check_pairs(label: str, dataset: Dataset) -> None:
    if not dataset:
        raise InputError(f"The dataset {label!r} is empty. Give it at least one pair.")
    for index, pair in enumerate(dataset):
        with faults_in(f"Pair {index} of {label!r}"):
            if not isinstance(pair, ContrastPair):
                raise InputError(f"It is a {type(pair).__name__}. Give il.ContrastPair values.")
            for prompt in (pair.base, pair.source):
                if isinstance(prompt, Encoded):
                    raise InputError("A study encodes prompts for each model. Give their text.")
                to_turns(prompt)


class TokenOptions(NamedTuple):
    """A study's `tokens_of` as keywords for its analyses, and all of that model that decides a prompt's tokens."""

    keywords: dict[str, Any]
    identity: list[Any]


def token_options(name: Any) -> TokenOptions:
    """Both are empty if each model reads its own tokens."""
    if name is None:
        return TokenOptions({}, [])
    if not isinstance(name, str):
        raise InputError(f"tokens_of must be a hub id or a folder, not {name!r:.80}.")
    encoder = load_encoder(name)
    tokenizer = encoder.tokenizer
    rules = digest(json.loads(tokenizer.backend_tokenizer.to_str()))
    identity = [rules, repr(tokenizer.chat_template), repr(tokenizer.special_tokens_map), encoder.prepend_bos]
    return TokenOptions({"tokens_of": name}, identity)
