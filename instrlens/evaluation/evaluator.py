"""Generate and score one task's replies under one setting."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
from tqdm import tqdm

from instrlens.engine import Lens, Model, adapter_of, as_lens, memory_limit
from instrlens.errors import InputError
from instrlens.evaluation.checkpoint import FinishedSteps, prompt_keys
from instrlens.evaluation.neutral import divergences
from instrlens.evaluation.options import RecordedOptions
from instrlens.evaluation.settings import INSTRUCTED, Setting
from instrlens.evaluation.task_record import RAW, SOUND, Majority, TaskRecord
from instrlens.judges import Judge, Quality, identity_of, parse, quality
from instrlens.prompts import Encoded, after_reasoning, check_fits, using_date
from instrlens.results import progress_bar
from instrlens.scoring import Answer, Reply, ScoredReply, Scorer, Trial, evaluate, find_answer, in_examples
from instrlens.tasks import Example, Task, instruction_of, scorer_of

QUICK_VALIDATION = 8
QUICK_TEST = 16
QUESTION_TOKENS = 64
FEWEST_TO_DROP = 8  # No setting is dropped on fewer examples.
MAJORITY_SHARE = 0.2  # One reply that is right this often is a baseline.


class Evaluator:
    """One task on one model."""

    def __init__(
        self,
        lens: Lens,
        task: Task,
        measures: Quality,
        options: RecordedOptions,
        checkpoint: FinishedSteps,
        bar: tqdm,
        questions: Sequence[Example],
    ) -> None:
        self.lens = lens
        self.task = task
        self.options = options
        self.checkpoint = checkpoint
        self.bar = bar
        self.measures = {"fluency": measures.fluency, "relevance": measures.relevance}
        self.scorer = self._remembered(scorer_of(task.scorer))
        self.encoder = adapter_of(lens).encoder(task.chat)
        validation = task.validation[: options.n_validation or (QUICK_VALIDATION if options.quick else None)]
        test = task.test[: options.n_test or (QUICK_TEST if options.quick else None)]
        self.examples = {"profile": validation, "validation": validation, "test": test}
        self.questions = questions
        # A task's limit may be too short for a wordy answer to a question, which would hide harm.
        self.question_limit = task.max_new_tokens and max(task.max_new_tokens, QUESTION_TOKENS)
        self.asked = in_examples(questions, test)
        # How many validation examples a setting has met each time that half of the settings are dropped.
        early = [size for size in (len(validation) // 4, len(validation) // 2) if size >= FEWEST_TO_DROP]
        self.stages = [*([] if options.exhaustive else early), len(validation)]
        self.check_room(INSTRUCTED)
        for split in ("validation", "test"):
            if not any(self.scorer.applies(example.messages) for example in self.examples[split]):
                raise InputError(
                    f"The rule of {task.name} applies to none of its {split} examples. Add some."
                )
        texts = lens.tokenizer([one.transcript for one in test], add_special_tokens=False)["input_ids"]
        floors = {}
        for name, measure in self.measures.items():
            floor = getattr(options, f"{name}_floor")
            if floor is not None and floor > (top := measure.scale[1]):
                raise InputError(f"{name}_floor is {floor}, but {measure.name} is at most {top}. Lower it.")
            floors[name] = measure.floor if floor is None else floor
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
            measures={name: measure.name for name, measure in self.measures.items()}
            | {"success": SOUND if options.sound else RAW},
            floors=floors,
        )

    def try_judges(self) -> None:
        """Load and ask each of our judges once, so that one that can't be reached fails before the work."""
        example = self.task.validation[0]
        if self.scorer.identity:
            self.scorer(example, "Yes.")
        for name in self.record.floors:
            if identity_of(self.measures[name]):
                self._rate(name, [example.request], ["Yes."])

    def prompt(self, example: Example, setting: Setting = INSTRUCTED) -> Encoded:
        """What the model reads."""
        return setting.prompt(self.encoder, self.task, example)

    def check_room(self, setting: Setting) -> None:
        """Refuse a setting under which some prompt and its reply wouldn't fit the context."""
        for example in (*self.examples["validation"], *self.examples["test"]):
            length = len(self.prompt(example, setting).tokens)
            check_fits(length, self.lens.n_ctx, new=self.task.max_new_tokens or 1)
        for example in self.asked:
            try:
                length = len(self.prompt(example, setting).tokens)
                check_fits(length, self.lens.n_ctx, new=self.question_limit or 1)
            except InputError as error:
                raise InputError(
                    f"The unrelated question {example.request!r:.80} can't be asked. {error} To ask none, pass "
                    "n_questions=0."
                ) from error

    def majority(self) -> Majority | None:
        """The commonest right reply on validation, if it often succeeds there, and its success on test."""

        def success(reply: str, split: str) -> float:
            replies = [Reply(reply, one.messages, example=one) for one in self.examples[split]]
            return float(np.mean([score or 0 for score in self.scorer.values(replies)]))

        rights = [one.reply or one.answer for one in self.examples["validation"]]
        counts = Counter(right for right in rights if isinstance(right, str) and right)
        for reply, count in counts.most_common(1):
            is_common = count >= max(MAJORITY_SHARE * len(rights), 2)
            if is_common and success(reply, "validation") >= MAJORITY_SHARE:
                return Majority(reply, success(reply, "test"))
        return None

    def test(self, method: str, setting: Setting) -> Trial:
        """The trial on the test split, with what the setting costs on neutral prompts and unrelated questions."""
        drifts = divergences(self.lens, self.encoder, self.task, setting, self.checkpoint)
        trial = self.trial(method, setting, "test")
        return replace(trial, divergences=drifts, answers=self._answers(setting))

    def _answers(self, setting: Setting) -> list[Answer]:
        if not self.questions:
            return []
        # The task's scorer has nothing to say of these.
        trial = self.evaluate(setting, self.asked, Scorer.of(lambda _: True), self.question_limit)
        return [
            Answer(question.request, question.answer, reply.text, bool(find_answer(question, reply.text)))
            for question, reply in zip(self.questions, trial.replies, strict=True)
        ]

    def trial(self, method: str, setting: Setting, split: str, part: slice = slice(None)) -> Trial:
        """Greedy replies to a split or a `part` of it, scored. Profiling needs only their success."""
        self.bar.set_description_str(f"{self.record.label}, {method}, {split}", refresh=False)
        examples = self.examples[split][part]
        trial = self.evaluate(setting, examples, self.scorer, self.task.max_new_tokens)
        replies = trial.replies if split == "profile" else self._with_quality(examples, trial.replies)
        if split == "test" and (constraints := self.scorer.constraints):
            both = zip(examples, replies, strict=True)
            replies = [
                replace(reply, checks=tuple(constraints(one, after_reasoning(reply.text))))
                for one, reply in both
            ]
        self.bar.update()
        described = self.record.label, method, split, setting.label, setting.strength, setting.layer
        return Trial(*described, replies, trial.seconds if split == "test" else None)

    def evaluate(
        self, setting: Setting, examples: Sequence[Example], scorer: Scorer, max_new_tokens: int | None
    ) -> Trial:
        """Greedy replies to any examples, under any scorer. They are written once, however many scorers judge them."""
        prompts = [self.prompt(example, setting) for example in examples]
        stop = [*self.task.stop, *setting.stops(self.encoder)]
        recipe = setting.key
        step = partial(self.checkpoint.step, ["generate", recipe, prompt_keys(prompts), max_new_tokens, stop])
        return evaluate(
            self.lens if setting.lora is None else setting.lora.model,
            prompts,
            scorer,
            examples=examples,
            max_new_tokens=max_new_tokens,
            sound=self.options.sound,
            remember=(lambda write: write()) if recipe is None else step,
            steer=setting.steer,
            stop=stop,
            progress=False,
        )

    def _with_quality(self, examples: Sequence[Example], replies: Sequence[ScoredReply]) -> list[ScoredReply]:
        texts = [reply.text for reply in replies]
        fluencies = self._rate("fluency", [one.text for one in examples], texts)
        requests = [one.request if one.relevance else "" for one in examples]
        relevances = self._rate("relevance", requests, texts)
        rated = []
        for example, reply, fluency, relevance in zip(examples, replies, fluencies, relevances, strict=True):
            is_garbled = {"fluency": fluency is None, "relevance": relevance is None and example.relevance}
            unparsed = (*reply.unparsed, *filter(is_garbled.get, is_garbled))
            rated.append(replace(reply, fluency=fluency, relevance=relevance, unparsed=unparsed))
        return rated

    def _remembered(self, scorer: Scorer) -> Scorer:
        """The task's scorer. Only a judge of ours is remembered, since a user's function may have changed."""

        def batch(replies: Sequence[Reply]) -> Sequence[Any]:
            asked = [
                [instruction_of(self.task, one.example), one.example.transcript, one.text] for one in replies
            ]
            inputs = ["success", scorer.identity, self.task.name, asked]
            return self.checkpoint.step(inputs, lambda: scorer.values(replies))

        rule = scorer.rule or self.task.instruction  # A baseline's prompt may lack it.
        return replace(scorer, rule=rule, batch=batch if scorer.identity else scorer.batch)

    def _rate(self, name: str, requests: Sequence[str], replies: Sequence[str]) -> list[float | None]:
        """Scores for the replies whose request isn't blank."""
        measure = self.measures[name]
        pairs = list(zip(requests, replies, strict=True))
        wanted = [(request, reply) for request, reply in pairs if request]
        # Neighbouring settings often give the same reply, which is judged only once.
        rated = self.checkpoint.memory.setdefault(repr((name, self.task.chat)), {})

        def run() -> list[float | None]:
            if new := [pair for pair in wanted if pair not in rated]:
                for pair, score in zip(new, measure(*zip(*new, strict=True)), strict=True):
                    rated[pair] = None if score is None else float(score)
            return [rated[pair] for pair in wanted]

        inputs = [measure.name, identity_of(measure), self.task.chat, list(zip(*wanted, strict=True))]
        scores = self.checkpoint.step(inputs, run) if wanted and identity_of(measure) else run()
        rated.update(zip(wanted, scores, strict=True))
        return [rated.get(pair) for pair in pairs]


@contextmanager
def evaluators(
    model: Model,
    tasks: Iterable[Task],
    *,
    judge: Judge | Quality | str | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    memory_mb: float | None = None,
    progress: bool = True,
    questions: Sequence[Example] = (),
    **recorded: Any,
) -> Iterator[list[Evaluator]]:
    """An evaluator for each task, all checked before any work is done."""
    options = RecordedOptions(**recorded)
    lens = as_lens(model)
    listed = list(tasks)
    if not listed or not all(isinstance(task, Task) for task in listed):
        raise InputError("Give a task or a list of them, such as il.tasks.get('privacy').")
    chosen = parse(judge) if isinstance(judge, str) else judge
    measures = cache(lambda chat: chosen if isinstance(chosen, Quality) else quality(chosen, lens, chat=chat))
    steps = FinishedSteps(lens, checkpoint)
    with (
        memory_limit(memory_mb),
        using_date(steps.date),
        progress_bar(None, None, " settings", progress) as bar,
    ):
        prepared = [
            Evaluator(lens, task, measures(task.chat), options, steps, bar, questions) for task in listed
        ]
        has_relevance = any("relevance" in one.record.floors for one in prepared)
        if options.relevance_floor is not None and not has_relevance:
            raise InputError("Relevance applies to none of these examples. Leave out relevance_floor.")
        for one in prepared:
            one.try_judges()
        yield prepared
