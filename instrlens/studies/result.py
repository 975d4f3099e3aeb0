"""What `run_study` returns."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from importlib.resources import files
from pathlib import Path
from typing import Any, ClassVar, Literal, get_args
from urllib.parse import quote

import jinja2
import pandas as pd
from plotly.graph_objects import Figure

from instrlens.analyses import (
    OnsetGrid,
    OnsetResult,
    Panel,
    SiteEffects,
    WhichPairs,
    describe_fairness,
    name_differences,
    on_pairs,
    panel_of,
)
from instrlens.errors import InputError, check_choice
from instrlens.evaluation import Comparison
from instrlens.results import (
    ImageFormat,
    Result,
    add_title,
    check_images,
    figure_html,
    page_head,
    save_csv,
    write_atomic,
    write_images,
)
from instrlens.stats import MIN_PAIRS
from instrlens.studies.outcomes import Cell, ComparisonCell, OnsetCell, SitesCell
from instrlens.tables import as_path

Table = Literal["onsets", "curves", "comparisons", "sites"]
TABLES: tuple[Table, ...] = get_args(Table)


@dataclass(frozen=True, eq=False, repr=False)
class Study(Result):
    """A grid of results. `run_study` returns it.

    Each cell holds its model's own pairs. The summary, tables and figures compare the models of a dataset on the
    pairs that all of them can use.

    Attributes:
        name: The report's title.
        onsets: A cell for each model and dataset, with its `status` and its `result` or `error`.
        comparisons: A cell for each model and steering task.
        settings: The options that all onset cells share, such as `spans` and `seed`.
        sites: With `sites=`, a cell for each model and dataset.

    Examples:
        >>> study = il.run_study({"small": "gpt2"}, {"kv": "key_value"}, out="out/gpt2")
        >>> study.to_frame()[["model", "dataset", "status", "layer"]]
        >>> study.onset("small", "kv").plot()
    """

    format: ClassVar[str] = "instrlens.study"
    format_version: ClassVar[int] = 7

    name: str
    onsets: list[OnsetCell]
    comparisons: list[ComparisonCell]
    settings: dict[str, Any]
    sites: list[SitesCell] = field(default_factory=list)

    @property
    def failures(self) -> list[Cell]:
        """The cells that ended in an error. Running the study again retries them."""
        return [cell for cell in self._cells if cell.error is not None]

    @property
    def _cells(self) -> list[Cell]:
        return [*self.onsets, *self.comparisons, *self.sites]

    def onset(self, model: str, dataset: str) -> OnsetResult:
        """One cell's result, by its labels.

        Args:
            model: The model's label in the study.
            dataset: The dataset's label in the study.

        Returns:
            What `find_onset` gives for that model and dataset.

        Raises:
            InputError: The study has no datasets, a label is unknown, or that cell failed.
        """
        return _result(self.onsets, model, "dataset", dataset)

    def comparison(self, model: str, task: str) -> Comparison:
        """One steering comparison, by its labels.

        Args:
            model: The model's label in the study.
            task: The task's label in the study.

        Returns:
            What `compare` gives for that model and task.

        Raises:
            InputError: The study has no tasks, a label is unknown, or that cell failed.
        """
        return _result(self.comparisons, model, "task", task)

    def effects(self, model: str, dataset: str) -> SiteEffects:
        """One result of `patch_sites`, by its labels.

        Args:
            model: The model's label in the study.
            dataset: The dataset's label in the study.

        Returns:
            The effect of patching each site, for that model and dataset.

        Raises:
            InputError: The study patched no sites, a label is unknown, or that cell failed.
        """
        if not self.sites:
            raise InputError("This study patched no sites. Run it with sites={'site': 'head'}.")
        return _result(self.sites, model, "dataset", dataset)

    def _finding(self) -> str:
        parts = [f"Study: {self.name}"]
        if self.onsets:
            cells = self._compared()
            parts.append(pd.DataFrame(cell._in_words() for cell in cells).to_string(index=False))
            parts += ["\n".join([f"On {dataset}:", *lines]) for dataset, lines in _notes(cells).items()]
        parts += [cell.result._finding() for cell in self.comparisons if cell.result]
        parts += [cell.result._finding() for cell in self.sites if cell.result]
        return "\n\n".join([*parts, *self._failure_lines()])

    def to_frame(self, *, table: Table = "onsets", pairs: WhichPairs = "shared") -> pd.DataFrame:
        """One of the study's tables.

        Args:
            table: "onsets" has a row for each cell, "curves" for each span and layer, "comparisons" for each method,
                and "sites" for each site.
            pairs: "shared" compares the models of a dataset on the pairs that all can use; "own" gives each its own.
                It bears on "onsets" and "curves".

        Returns:
            The rows of all models, with their labels. Only "onsets" has rows for cells that failed.

        Raises:
            InputError: An option is unknown.
        """
        check_choice("table", table, TABLES)
        onsets = self._compared(pairs)
        if table == "onsets":
            apart = {dataset: name_differences(models) for dataset, models in _by_dataset(onsets).items()}
            frame = pd.DataFrame(
                [cell._row() | {"differences": apart.get(cell.dataset, "")} for cell in onsets]
            )
            layers = ("layer", "low", "high", "gradual_first", "gradual_last")
            counts = ("n_layers", "n_measured", "n_pairs", "n_own", "n_screened")
            return frame.astype(dict.fromkeys(layers + counts, "Int64")) if onsets else frame
        cells: Any = {"curves": onsets, "comparisons": self.comparisons, "sites": self.sites}[table]
        second = "task" if table == "comparisons" else "dataset"
        frames = {
            (cell.model, getattr(cell, second)): cell.result.to_frame().drop(columns=second, errors="ignore")
            for cell in cells
            if cell.result
        }
        if not frames:
            return pd.DataFrame()
        return pd.concat(frames, names=["model", second]).reset_index([0, 1]).reset_index(drop=True)

    def plot(self, *, pairs: WhichPairs = "shared") -> Figure:
        """Every span's curve, with a row for each dataset and a column for each model.

        Args:
            pairs: Which pairs the curves rest on, as in `to_frame`.

        Returns:
            A Plotly figure with each curve's band and each cell's onset.

        Raises:
            InputError: No onset cell has a result.
        """
        grid = _grid(self._compared(pairs), self.settings["spans"])
        return grid.side_by_side(f"{grid.measure.capitalize()} by layer")

    def plot_overlay(self, models: Sequence[str] | None = None, *, pairs: WhichPairs = "shared") -> Figure:
        """The first span's curves over each other against relative depth, with a panel for each dataset.

        Args:
            models: The labels of the models to compare. By default all.
            pairs: Which pairs the curves rest on, as in `to_frame`.

        Returns:
            A Plotly figure, as from `il.plot_overlay`.

        Raises:
            InputError: A label is unknown, or no onset cell has a result.
        """
        return _grid(self._compared(pairs, models), self.settings["spans"][:1]).overlay()

    def plot_checkpoints(
        self, models: Sequence[str] | None = None, *, pairs: WhichPairs = "shared"
    ) -> Figure:
        """The first span's curves and the onsets along a list of checkpoints, with a row for each dataset.

        Args:
            models: The checkpoints' labels, in order. By default all models, in the study's order.
            pairs: Which pairs the curves rest on, as in `to_frame`.

        Returns:
            A Plotly figure, as from `il.plot_checkpoints`.

        Raises:
            InputError: A label is unknown, or no onset cell has a result.
        """
        return _grid(self._compared(pairs, models), self.settings["spans"][:1]).checkpoints()

    def figures(self) -> dict[str, Figure]:
        """All of the report's figures, by a name that suits a file."""
        results = [cell.result for cell in self.onsets if cell.result]
        found = {"curves": self.plot()} if results else {}
        drawn = [result for result in results if result.n_pairs >= MIN_PAIRS]
        if drawn and len({cell.model for cell in self.onsets}) > 1:
            found["overlay"] = self.plot_overlay()
        names = {result.provenance.model for result in results}
        revisions = {result.provenance.revision for result in results}
        if drawn and len(names) == 1 and len(revisions) > 1:
            found["checkpoints"] = self.plot_checkpoints()
        for span in self.settings["spans"]:
            if any(span in result.curves and not result.curves[span].zero_by_causality for result in drawn):
                found[f"heatmap-{quote(span, safe='')}"] = _grid(self._compared(), [span]).heatmap()
        for number, cell in enumerate(self.comparisons, 1):
            if cell.result:
                found[f"comparison-{number}"] = add_title(cell.result.plot(), None, cell._name)
        for number, patched in enumerate(self.sites, 1):
            if patched.result and len(patched.result.pair_indices):
                found[f"sites-{number}"] = patched.result.plot()
        return found

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Write the report, one page that opens offline.

        Args:
            path: The file to write or replace.

        Raises:
            InputError: The file can't be written.
        """
        source = files(__package__).joinpath("report.html").read_text(encoding="utf-8")
        # The template escapes all text; only Plotly's own markup goes in as it is.
        template = jinja2.Template(source, autoescape=True, undefined=jinja2.StrictUndefined)
        figures = {name: figure_html(figure, name) for name, figure in self.figures().items()}
        onsets = self._compared()
        head = page_head(self.name, has_figures=bool(figures))
        page = template.render(
            vars(self), study=self, onsets=onsets, notes=_notes(onsets), figures=figures, head=head
        )
        write_atomic(path, page.encode(errors="backslashreplace"))

    def save_csv(
        self, path: str | os.PathLike[str], *, table: Table = "onsets", pairs: WhichPairs = "shared"
    ) -> None:
        """Write a table of `to_frame`. Text that a spreadsheet would run as a formula gets a leading `'`.

        Args:
            path: The file to write or replace.
            table: Which table to write, as in `to_frame`.
            pairs: Which pairs it rests on, as in `to_frame`.

        Raises:
            InputError: An option is unknown, or the file can't be written.
        """
        save_csv(self.to_frame(table=table, pairs=pairs), path)

    def save_figures(self, folder: str | os.PathLike[str], *, format: ImageFormat = "pdf") -> list[Path]:
        """Write `figures()` as images. It needs the `figures` extra.

        Args:
            folder: Where to write a file for each figure, under its name.
            format: The files' format and extension.

        Returns:
            The files' paths.

        Raises:
            InputError: The format is unknown, no cell has a result, a file can't be written, or kaleido or Chrome
                is missing.
        """
        check_images(format)
        figures = {as_path(folder) / f"{name}.{format}": figure for name, figure in self.figures().items()}
        if not figures:
            raise InputError("No cell of this study has a result, so there are no figures. See its failures.")
        write_images(figures, format)
        return list(figures)

    def _failure_lines(self) -> list[str]:
        return [f"Failed: {cell._name}: {cell.error}" for cell in self.failures]

    def _compared(self, pairs: WhichPairs = "shared", models: Sequence[str] | None = None) -> list[OnsetCell]:
        """The onset cells of some models, or of all, with their results on the pairs that they are compared on."""
        cells = self.onsets
        if models is not None:
            models = [models] if isinstance(models, str) else list(models)
            for model in models:
                check_choice("model", model, dict.fromkeys(cell.model for cell in cells))
            cells = [cell for model in models for cell in cells if cell.model == model]
        fair = {dataset: on_pairs(results, pairs) for dataset, results in _by_dataset(cells).items()}
        return [
            replace(cell, result=fair[cell.dataset][cell.model]) if cell.result else cell for cell in cells
        ]


def _by_dataset(cells: list[OnsetCell]) -> dict[str, dict[str, OnsetResult]]:
    """The cells' results, by dataset and then by model."""
    found: dict[str, dict[str, OnsetResult]] = {}
    for cell in cells:
        if cell.result:
            found.setdefault(cell.dataset, {})[cell.model] = cell.result
    return found


def _notes(cells: list[OnsetCell]) -> dict[str, list[str]]:
    """For each dataset with several results, which pairs they rest on and what else differs."""
    notes = {dataset: describe_fairness(results) for dataset, results in _by_dataset(cells).items()}
    return {dataset: lines for dataset, lines in notes.items() if lines}


def _grid(cells: list[OnsetCell], spans: list[str]) -> OnsetGrid:
    """A curve from fewer pairs than an onset needs would look surer than it is, so it is left out."""
    measures = [cell.result.quantity for cell in cells if cell.result]
    if not measures:
        raise InputError("No onset cell of this study has a result to plot. See its failures or comparisons.")
    panels = {}
    for cell in cells:
        own = [span for span in spans if cell.result and span in cell.result.curves]
        panel = panel_of(cell.result, *own) if cell.result else Panel({})
        curves = panel.curves if own and panel.n >= MIN_PAIRS else {}
        panels[cell.dataset, cell.model] = panel._replace(curves=curves, note=cell.status)
    return OnsetGrid(panels, measures[0], _by_dataset(cells))


def _result(cells: list[Any], model: str, kind: str, label: str) -> Any:
    if not cells:
        raise InputError(f"This study has no {kind}s.")
    check_choice("model", model, dict.fromkeys(cell.model for cell in cells))
    by_label = {getattr(cell, kind): cell for cell in cells if cell.model == model}
    check_choice(kind, label, by_label)
    if by_label[label].error is not None:
        raise InputError(f"{model} on {label} has no result, because: {by_label[label].error}")
    return by_label[label].result
