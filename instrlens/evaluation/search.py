"""Find one method's best setting on validation examples, within a budget that is alike for all methods."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from instrlens.errors import InputError, check_choice
from instrlens.evaluation.evaluator import Evaluator
from instrlens.evaluation.fitted_grids import FitGrid, LatentGrid, LoraGrid, PastaGrid
from instrlens.evaluation.grids import CandidateGrid, Grid, ShotGrid, UntunedGrid
from instrlens.evaluation.methods import LATENT, METHODS, STRENGTHS, UNTUNED, Candidates
from instrlens.evaluation.settings import Setting
from instrlens.evaluation.task_record import TaskRecord
from instrlens.scoring import Trial
from instrlens.steering import Method, Recipe, from_recipe, to_recipe

FOLLOW_UPS = 2  # Settings that are tried after the grid's, such as those beyond its end.
_GRIDS: dict[str, type[Grid]] = {
    **dict.fromkeys(UNTUNED, UntunedGrid),
    **dict.fromkeys(LATENT, LatentGrid),
    "examples": ShotGrid,
    "headboost": FitGrid,
    "kvboost": FitGrid,
    "lora": LoraGrid,
    "pasta": PastaGrid,
}


@dataclass(frozen=True)
class Search:
    """One method's validation trials on one task. A setting that was dropped early has fewer replies.

    Attributes:
        chosen: The index of the best trial or, if none `passed` the floors, of the nearest.
        recipe: That trial's method as plain values. None for a user's own class.
        profiled: The trials by which PASTA's heads were ranked.
        at_end: The chosen strength lies at an end of those tried, and one beyond it might be better. None in a
            file of version 1.
    """

    method: str
    strength_name: str
    trials: list[Trial]
    chosen: int
    passed: bool
    recipe: Recipe | None
    profiled: list[Trial]
    at_end: bool | None = None

    @property
    def runs(self) -> float:
        """The budget that it used, in runs of the whole validation split."""
        replies = sum(len(trial.replies) for trial in (*self.profiled, *self.trials))
        return replies / len(self.trials[self.chosen].replies)

    def rebuild(self) -> Method:
        """The chosen method."""
        setting = self.trials[self.chosen].setting
        if self.recipe is None:
            raise InputError(
                f"A saved result holds no code, so it can't rebuild your {setting}. Make it again."
            )
        if self.strength_name == STRENGTHS["lora"].name:
            raise InputError(
                f"{self.method} changes the weights, which a result doesn't hold. Its best is {setting}. To train "
                "one again, call il.train_lora."
            )
        if not self.recipe:
            raise InputError(
                f"{self.method} changes only the prompt, so it is no method. Its best is {setting}."
            )
        return from_recipe(self.recipe)


def make_grid(evaluator: Evaluator, name: str, given: Candidates, strengths: Iterable[float] | None) -> Grid:
    """The checked grid of a named method, or of the user's own candidates."""
    if isinstance(given, str):
        check_choice("The method", given, METHODS)
    if strengths is not None and not (isinstance(given, str) and given in STRENGTHS):
        raise InputError(f"{name} has no strength to tune. Leave it out of strengths.")
    if strengths is not None and not (isinstance(strengths, Iterable) and (strengths := list(strengths))):
        raise InputError(f"The strengths of {name} must be a list of numbers that isn't empty.")
    if not isinstance(given, str):
        return CandidateGrid(evaluator, name, None, given if isinstance(given, Iterable) else [given])
    return _GRIDS.get(given, Grid)(evaluator, name, given, strengths)


def search(grid: Grid, trials: list[Trial]) -> tuple[Search, Setting]:
    """Race the grid's settings, then follow up on the best. Those that the user gave all run in full.

    Each setting's trial goes into the empty list `trials` as soon as it has replies, so an error loses none.
    """
    record = grid.evaluator.record
    settings = grid.settings()
    _race(grid, settings, trials)
    for _ in range(FOLLOW_UPS if grid.is_default else 0):
        leader = settings[record.choose(trials)]
        further = grid.beyond(leader, settings) if _has_clear_best(record, trials) else None
        following = grid.beside(leader, settings) if further is None else grid.at(further, leader)
        if following is not None:
            settings.append(following)
            trials.append(grid.evaluator.trial(grid.name, following, "validation"))
    best = settings[record.choose(trials)]
    at_end = _has_clear_best(record, trials) and grid.is_at_end(best, settings)
    return replace(search_so_far(grid, trials), recipe=to_recipe(best.steer), at_end=at_end), best


def search_so_far(grid: Grid, trials: list[Trial]) -> Search:
    """Some trials and the best of them, with no method to rebuild."""
    record = grid.evaluator.record
    best = record.choose(trials)
    return Search(
        method=grid.name,
        strength_name=grid.defaults.name,
        trials=trials,
        chosen=best,
        passed=bool(record.shortfall(trials[best]) == 0),
        recipe=None,
        profiled=grid.profiled,
    )


def _has_clear_best(record: TaskRecord, trials: list[Trial]) -> bool:
    """Whether the best trial beats the others that ran in full, and doesn't just tie."""
    best = trials[record.choose(trials)]
    whole = [record.rank(trial) for trial in trials if len(trial.replies) == len(best.replies)]
    return whole.count(record.rank(best)) == 1


def _race(grid: Grid, settings: list[Setting], trials: list[Trial]) -> None:
    """Successive halving: after each stage of examples, the better half of the settings goes on."""
    evaluator = grid.evaluator
    record = grid.evaluator.record

    def run(at: int, size: int) -> None:
        before = trials[at].replies if at < len(trials) else []
        new = evaluator.trial(grid.name, settings[at], "validation", slice(len(before), size))
        trials[at : at + 1] = [replace(new, replies=before + new.replies)]  # A first trial is appended.

    running = list(range(len(settings)))
    (*early, whole) = evaluator.stages
    for size in early if grid.is_default else ():
        for at in running:
            run(at, size)
        running = _better_half({at: record.early_rank(trials[at]) for at in running})
    for at in running:
        run(at, whole)
    # If all of those miss a floor, dropped settings that hadn't are taken up again, the weakest first.
    for at in sorted(set(range(len(trials))) - set(running)):
        if all(record.shortfall(trials[one]) for one in running) and not record.shortfall(trials[at]):
            run(at, whole)
            running.append(at)


def _better_half(ranks: dict[int, tuple[bool, float]]) -> list[int]:
    """Of those that tie for the last places, the ones that go on are spread evenly over the grid."""
    count = -(-len(ranks) // 2)
    last = sorted(ranks.values())[count - 1]
    sure = [at for at in ranks if ranks[at] < last]
    tied = [at for at in ranks if ranks[at] == last]
    free = count - len(sure)
    return sorted(sure + [tied[(2 * step + 1) * len(tied) // (2 * free)] for step in range(free)])
