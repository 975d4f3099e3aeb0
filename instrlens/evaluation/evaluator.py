"""Generate and score one task's replies under one setting."""

import os
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cache, partial
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from instrlens import judges
from instrlens.engine import Lens, Model, adapter_of, as_lens, running
from instrlens.errors import InputError, check_count, check_finite
from instrlens.evaluation.checkpoint import Checkpoint
from instrlens.evaluation.neutral import divergences
from instrlens.evaluation.settings import INSTRUCTED, Setting
from instrlens.evaluation.trials import Majority, Reply, TaskRecord, Trial
from instrlens.judges import identity_of
from instrlens.prompts import Encoded, check_fits
from instrlens.steering import flags_of, generate, to_recipe
from instrlens.tasks import Example, Task, has_judge, instruction_of

QUICK_VALIDATION = 8
QUICK_TEST = 16
FEWEST_TO_DROP = 8  # No setting is dropped on fewer examples.
MAJORITY_SHARE = 0.2  # One reply that is right this often is a baseline.
QualityJudge = judges.Judge | judges.Quality | str | None


@dataclass(frozen=True)
class Options:
    """What `tune` and `compare` share."""

    quick: bool
    n_validation: int | None
    n_test: int | None
    fluency_floor: float | None
    relevance_floor: float | None
    seed: int
    exhaustive: bool = False

    def __post_init__(self) -> None:
        check_count("seed", self.seed, minimum=0)
        if self.quick and self.exhaustive:
            raise InputError("quick takes coarse grids and exhaustive fine ones. Choose one.")
        for name, check in [("n_validation", check_count), ("n_test", check_count)] + [
            (f"{measure}_floor", check_finite) for measure in ("fluency", "relevance")
        ]:
            if getattr(self, name) is not None:
                check(name, getattr(self, name))


class Evaluator:
    """One task on one model."""

    def __init__(
        self, lens: Lens, task: Task, quality: judges.Quality, options: Options, store: Checkpoint, bar: tqdm
    ) -> None:
        self.lens = lens
        self.task = task
        self.options = options
        self.store = store
        self.bar = bar
        self.measures = {"fluency": quality.fluency, "relevance": quality.relevance}
        # A template may print the date, which must not change when a run resumes on another day.
        started = datetime.fromisoformat(store.step("started", datetime.now().isoformat))
        self.encoder = adapter_of(lens).encoder(task.chat, now=started)
        validation = task.validation[: options.n_validation or (QUICK_VALIDATION if options.quick else None)]
        test = task.test[: options.n_test or (QUICK_TEST if options.quick else None)]
        self.examples = {"profile": validation, "validation": validation, "test": test}
        # How many validation examples a setting has met each time that half of the settings are dropped.
        early = [size for size in (len(validation) // 4, len(validation) // 2) if size >= FEWEST_TO_DROP]
        self.stages = [*([] if options.exhaustive else early), len(validation)]
        self.check_room(INSTRUCTED)
        texts = lens.tokenizer([example.text for example in test], add_special_tokens=False)["input_ids"]
        floors = {"fluency": options.fluency_floor, "relevance": options.relevance_floor}
        for name, floor in floors.items():
            if floor is not None and floor > (top := self.measures[name].scale[1]):
                raise InputError(
                    f"{name}_floor is {floor}, but {self.measures[name].name} is at most {top}. Lower it."
                )
        if not any(example.relevance for example in validation):
            del floors["relevance"]
        self.record = TaskRecord(
            label=task.name,
            name=task.name,
            instruction=task.instruction,
            options=task.options,
            max_new_tokens=task.max_new_tokens,
            context_tokens=float(np.mean([len(ids) for ids in texts])),
            judges={"success": task.judge_name} | {name: m.judge for name, m in self.measures.items()},
            measures={name: measure.name for name, measure in self.measures.items()},
            floors={
                name: self.measures[name].floor if floor is None else floor for name, floor in floors.items()
            },
        )

    def try_judges(self) -> None:
        """Load and ask each of our judges once, so that one that can't be reached fails before the work."""
        example = self.task.validation[0]
        if getattr(self.task.scorer, "identity", None):
            self._success([example], ["Yes."])
        for name in self.record.floors:
            if identity_of(self.measures[name]):
                self._rate(name, [example.request], ["Yes."])

    def prompt(self, example: Example, setting: Setting = INSTRUCTED) -> Encoded:
        """What the model reads."""
        return setting.prompt(self.encoder, self.task, example)

    def check_room(self, setting: Setting) -> None:
        """Refuse a setting under which some prompt and its reply wouldn't fit the context."""
        for example in (*self.examples["validation"], *self.examples["test"]):
            check_fits(
                len(self.prompt(example, setting).tokens), self.lens.n_ctx, new=self.task.max_new_tokens
            )

    def majority(self) -> Majority | None:
        """The commonest right reply on validation, if it often succeeds there, and its success on test."""

        def success(reply: str, split: str) -> float:
            examples = self.examples[split]
            return float(np.mean([score or 0 for score in self._success(examples, [reply] * len(examples))]))

        rights = [one.reply or one.answer for one in self.examples["validation"]]
        counts = Counter(right for right in rights if isinstance(right, str) and right)
        for reply, count in counts.most_common(1):
            is_common = count >= max(MAJORITY_SHARE * len(rights), 2)
            if is_common and success(reply, "validation") >= MAJORITY_SHARE:
                return Majority(reply, success(reply, "test"))
        return None

    def test(self, method: str, setting: Setting) -> Trial:
        """The trial on the test split, with what the setting costs on neutral prompts."""
        drifts = divergences(self.lens, self.encoder, self.task, setting, self.store)
        return replace(self.trial(method, setting, "test"), divergences=drifts)

    def trial(self, method: str, setting: Setting, split: str, part: slice = slice(None)) -> Trial:
        """Greedy replies to a split or a `part` of it, scored. Profiling needs only their success."""
        self.bar.set_description(f"{self.record.label}, {method}, {split}", refresh=False)
        examples = self.examples[split][part]
        prompts = [self.prompt(example, setting) for example in examples]
        seconds, answers = self._generate(setting, prompts)
        texts, stop_reasons, sizes = zip(*answers, strict=True)
        check = getattr(self.task.scorer, "checks", None) if split == "test" else None
        scores = {"success": self._success(examples, texts)}
        asked = {
            "fluency": [e.text for e in examples],
            "relevance": [e.request if e.relevance else "" for e in examples],
        }
        for name in self.measures if split != "profile" else ():
            scores[name] = self._rate(name, asked[name], texts)
        replies = []
        for at, example in enumerate(examples):
            found = {name: values[at] for name, values in scores.items()}
            unparsed = [
                name for name in found if found[name] is None and (name != "relevance" or example.relevance)
            ]
            if "success" in unparsed and not has_judge(self.task):
                found["success"] = 0.0
                unparsed[0] = "answer"
            values = (found["success"], found.get("fluency"), found.get("relevance"))
            reply = Reply(
                example.text,
                example.kind,
                texts[at],
                stop_reasons[at],
                *values,
                tuple(unparsed),
                instruction=example.instruction,
                prompt_tokens=len(prompts[at].tokens),
                new_tokens=sizes[at],
                flags=flags_of(texts[at], self.prompt(example), _texts_in([example.reply, example.answer])),
                checks=tuple(check(example, texts[at])) if check else (),
            )
            replies.append(reply)
        self.bar.update()
        described = self.record.label, method, split, setting.label, setting.strength, setting.layer
        return Trial(*described, replies, seconds if split == "test" else None)

    def _generate(self, setting: Setting, prompts: Sequence[Encoded]) -> list[Any]:
        """The seconds that it took, and each answer's text, stop reason and number of tokens."""
        task = self.task
        stop = [*task.stop, *setting.stops(self.encoder)]

        def run() -> list[Any]:
            limits: dict[str, Any] = {"max_new_tokens": task.max_new_tokens, "stop": stop}
            with running(self.lens):  # The checks of a model's first use are not timed.
                start = time.perf_counter()
                answers = generate(self.lens, prompts, steer=setting.steer, progress=False, **limits)
                seconds = time.perf_counter() - start
            return [seconds, [[answer.text, answer.stop_reason, len(answer.tokens)] for answer in answers]]

        if (recipe := to_recipe(setting.steer)) is None:
            return run()
        rows = [[prompt.tokens.tolist(), repr(prompt.spans)] for prompt in prompts]
        return self.store.step(["generate", recipe, rows, task.max_new_tokens, stop], run)

    def _success(self, examples: Sequence[Example], texts: Sequence[str]) -> list[float | None]:
        run = partial(self.task.score, examples, texts)
        if (identity := getattr(self.task.scorer, "identity", None)) is None:
            return run()  # Rules are cheap, and a user's function may have changed since the last run.
        inputs = [identity, self.task.name, [[instruction_of(self.task, e), e.text] for e in examples], texts]
        return self.store.step(["success", *inputs], run)

    def _rate(self, name: str, requests: Sequence[str], texts: Sequence[str]) -> list[float | None]:
        """Scores for the replies whose request isn't blank."""
        measure = self.measures[name]
        wanted = [at for at, request in enumerate(requests) if request]
        pairs = [requests[at] for at in wanted], [texts[at] for at in wanted]
        inputs = [measure.name, identity_of(measure), self.task.chat, pairs]
        run = partial(self._rate_new, name, *pairs)
        values = self.store.step(inputs, run) if wanted and identity_of(measure) else run()
        self._seen(name).update(zip(zip(*pairs, strict=True), values, strict=True))
        found = dict(zip(wanted, values, strict=True))
        return [found.get(at) for at in range(len(texts))]

    def _seen(self, name: str) -> dict[tuple[str, str], float | None]:
        return self.store.memory.setdefault(repr((name, self.task.chat)), {})

    def _rate_new(self, name: str, requests: Sequence[str], texts: Sequence[str]) -> list[float | None]:
        """Neighbouring settings often give the same reply, which is judged only once."""
        seen = self._seen(name)
        pairs = list(zip(requests, texts, strict=True))
        if new := [pair for pair in pairs if pair not in seen]:
            values = self.measures[name].measure([pair[0] for pair in new], [pair[1] for pair in new])
            seen.update(zip(new, (None if value is None else float(value) for value in values), strict=True))
        return [seen[pair] for pair in pairs]


def _texts_in(value: Any) -> list[str]:
    """All the text in a value, such as the phrases among an IFEval example's arguments."""
    if isinstance(value, dict):
        return _texts_in(list(value.values()))
    if isinstance(value, list | tuple):
        return [text for item in value for text in _texts_in(item)]
    return [value] if isinstance(value, str) else []


@contextmanager
def evaluators(
    model: Model,
    tasks: Iterable[Task],
    judge: QualityJudge,
    options: Options,
    checkpoint: str | os.PathLike[str] | None,
    progress: bool,
) -> Iterator[list[Evaluator]]:
    """An evaluator for each task, all checked before any work is done."""
    lens = as_lens(model)
    listed = list(tasks)
    if not listed or not all(isinstance(task, Task) for task in listed):
        raise InputError("Give a task or a list of them, such as il.tasks.get('privacy').")
    chosen = judges.parse(judge) if isinstance(judge, str) else judge
    quality: Callable[[bool | None], judges.Quality] = cache(
        lambda chat: chosen if isinstance(chosen, judges.Quality) else judges.quality(chosen, lens, chat=chat)
    )
    store = Checkpoint(lens, checkpoint)
    with tqdm(unit=" settings", delay=2, leave=False, disable=not progress) as bar:
        prepared = [Evaluator(lens, task, quality(task.chat), options, store, bar) for task in listed]
        if options.relevance_floor is not None and not any(
            "relevance" in one.record.floors for one in prepared
        ):
            raise InputError("Relevance applies to none of these examples. Leave out relevance_floor.")
        for one in prepared:
            one.try_judges()
        yield prepared
