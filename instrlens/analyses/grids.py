"""Figures over several onset results."""

from collections.abc import Iterable, Mapping

from plotly.graph_objects import Figure

from instrlens.analyses.curves import OnsetCurve, panel_of
from instrlens.analyses.figures import Panel, grid_figure, heatmap_figure
from instrlens.analyses.onset_result import OnsetResult
from instrlens.errors import InputError
from instrlens.results import short_name


def plot_grid(results: Iterable[OnsetCurve], *, span: str = "keyword") -> Figure:
    """Draw one span's curves, with a row for each dataset and a column for each model.

    Args:
        results: Results of `find_onset` or of `knockout_sweep`, which all measure the same thing.
        span: The name of the curve to draw. Every result of `find_onset` must have it.

    Returns:
        A Plotly figure with each curve's band and each result's onset.

    Raises:
        InputError: There are no results, one is of another kind or lacks `span`, or they measure different things.

    Examples:
        >>> datasets = [il.datasets.key_value(), il.datasets.letter_selection()]
        >>> il.plot_grid([il.find_onset(model, dataset) for dataset in datasets])
    """
    panels, measure = _panels(results, span)
    return grid_figure(panels, f"{_title(panels, measure)} by layer", measure)


def plot_heatmap(results: Iterable[OnsetCurve], *, span: str = "answer_bottleneck") -> Figure:
    """Draw one span's flip rate as colour, with a row for each result and its onset marked.

    Args:
        results: Results of `find_onset` or of `knockout_sweep`, which all measure the same thing.
        span: The name of the curve to draw. Every result of `find_onset` must have it. The default is
            that of the last token.

    Returns:
        A Plotly figure with a column for each layer. Layers that were not measured are grey.

    Raises:
        InputError: There are no results, one is of another kind or lacks `span`, or they measure different things.

    Examples:
        >>> datasets = [il.datasets.key_value(), il.datasets.letter_selection()]
        >>> il.plot_heatmap([il.find_onset(model, dataset) for dataset in datasets], span="keyword")
    """
    panels, measure = _panels(results, span)
    return heatmap_figure(panels, f"{_title(panels, measure)}; lines mark the onset", measure)


def _title(panels: Mapping[tuple[str, str], Panel], measure: str) -> str:
    spans = " or ".join(dict.fromkeys(span for panel in panels.values() for span in panel.lines))
    is_rate = all(panel.is_rate for panel in panels.values())
    return f"{measure.capitalize()} of {spans}" if is_rate else f"{measure.capitalize()} without {spans}"


def _panels(results: Iterable[OnsetCurve], span: str) -> tuple[dict[tuple[str, str], Panel], str]:
    found = list(results) if isinstance(results, Iterable) else [results]
    if not found or not all(isinstance(result, OnsetCurve) for result in found):
        raise InputError("Give a list of results from find_onset or knockout_sweep.")
    if len(quantities := sorted({result.quantity for result in found})) > 1:
        raise InputError(f"These results measure different things, {quantities}. Plot them apart.")
    models = {result.provenance.model for result in found}
    short = len(set(map(short_name, models))) == len(models)
    panels: dict[tuple[str, str], Panel] = {}
    for result in found:
        if isinstance(result, OnsetResult) and span not in result.curves:
            raise InputError(
                f"The result for {result.dataset} has no {span!r}. Pass span= one of {[*result.curves]}."
            )
        model = short_name(result.provenance.model) if short else result.provenance.model
        dataset = (
            result.dataset if isinstance(result, OnsetResult) else result.settings.get("dataset", "custom")
        )
        row = dataset
        repeat = 1
        while (row, model) in panels:
            repeat += 1
            row = f"{dataset} ({repeat})"
        panels[row, model] = panel_of(result, span) if isinstance(result, OnsetResult) else panel_of(result)
    return panels, found[0].quantity
