"""Figures over several onset results."""

from collections.abc import Iterable, Mapping

from plotly.graph_objects import Figure

from instrlens.analyses.curves import OnsetCurve, panel_of
from instrlens.analyses.fairness import WhichPairs, model_labels, on_pairs
from instrlens.analyses.grid_drawing import OnsetGrid
from instrlens.analyses.onset_result import OnsetResult
from instrlens.errors import InputError

Results = Iterable[OnsetCurve] | Mapping[str, OnsetCurve]


def plot_grid(results: Results, *, span: str = "keyword", pairs: WhichPairs = "shared") -> Figure:
    """Draw one span's curves, with a row for each dataset and a column for each model.

    Args:
        results: Results of `find_onset` or of `knockout_sweep`, which all measure the same thing. Give a list,
            or a mapping from your labels for the models.
        span: The name of the curve to draw. Every result of `find_onset` must have it.
        pairs: "shared" compares the models of a dataset on the pairs that all can use; "own" gives each its own.

    Returns:
        A Plotly figure with each curve's band and each result's onset. It says what differs beside the weights.

    Raises:
        InputError: There are no results, one is of another kind or lacks `span`, or they measure different things.

    Examples:
        >>> datasets = [il.datasets.key_value(), il.datasets.letter_selection()]
        >>> il.plot_grid([il.find_onset(model, dataset) for dataset in datasets])
    """
    grid = _grid(results, span, pairs)
    return grid.side_by_side(f"{grid.subject} by layer")


def plot_heatmap(
    results: Results, *, span: str = "answer_bottleneck", pairs: WhichPairs = "shared"
) -> Figure:
    """Draw one span's flip rate as colour, with a row for each result and its onset marked.

    Args:
        results: Results of `find_onset` or of `knockout_sweep`, as in `plot_grid`.
        span: The name of the curve to draw. Every result of `find_onset` must have it. The default is
            that of the last token.
        pairs: Which pairs the curves rest on, as in `plot_grid`.

    Returns:
        A Plotly figure with a column for each layer. Layers that were not measured are grey.

    Raises:
        InputError: There are no results, one is of another kind or lacks `span`, or they measure different things.

    Examples:
        >>> datasets = [il.datasets.key_value(), il.datasets.letter_selection()]
        >>> il.plot_heatmap([il.find_onset(model, dataset) for dataset in datasets], span="keyword")
    """
    return _grid(results, span, pairs).heatmap()


def plot_overlay(results: Results, *, span: str = "keyword", pairs: WhichPairs = "shared") -> Figure:
    """Draw the models' curves over each other against relative depth, with a panel for each dataset.

    Args:
        results: Results of `find_onset` or of `knockout_sweep`, as in `plot_grid`. The models may differ in depth.
        span: The name of the curve to draw. Every result of `find_onset` must have it.
        pairs: Which pairs the curves rest on, as in `plot_grid`.

    Returns:
        A Plotly figure with each curve's band, and a diamond at each onset.

    Raises:
        InputError: There are no results, one is of another kind or lacks `span`, or they measure different things.

    Examples:
        >>> il.plot_overlay({"small": il.find_onset(small, dataset), "large": il.find_onset(large, dataset)})
    """
    return _grid(results, span, pairs).overlay()


def plot_checkpoints(results: Results, *, span: str = "keyword", pairs: WhichPairs = "shared") -> Figure:
    """Draw the curves of a list of checkpoints from dark to light, and beside them the onsets in that order.

    Args:
        results: Results of `find_onset` or of `knockout_sweep`, as in `plot_grid`, in the checkpoints' order.
        span: The name of the curve to draw. Every result of `find_onset` must have it.
        pairs: Which pairs the curves rest on, as in `plot_grid`.

    Returns:
        A Plotly figure with a row for each dataset. It counts in layers, or in relative depth if the depths differ.

    Raises:
        InputError: There are no results, one is of another kind or lacks `span`, or they measure different things.

    Examples:
        >>> steps = ["step1000", "step8000", "step143000"]
        >>> models = (il.load("EleutherAI/pythia-410m", revision=step) for step in steps)
        >>> il.plot_checkpoints({step: il.find_onset(model, dataset) for step, model in zip(steps, models)})
    """
    return _grid(results, span, pairs).checkpoints()


def _grid(results: Results, span: str, pairs: WhichPairs) -> OnsetGrid:
    given = results.values() if isinstance(results, Mapping) else results
    found = list(given) if isinstance(given, Iterable) else [given]
    if not found or not all(isinstance(result, OnsetCurve) for result in found):
        raise InputError(
            "Give a list of results from find_onset or knockout_sweep, or a mapping from labels."
        )
    if len(quantities := sorted({result.quantity for result in found})) > 1:
        raise InputError(f"These results measure different things, {quantities}. Plot them apart.")
    labels = list(map(str, results)) if isinstance(results, Mapping) else model_labels(found)
    rows: dict[str, dict[str, OnsetCurve]] = {}
    places = []
    for model, result in zip(labels, found, strict=True):
        if isinstance(result, OnsetResult) and span not in result.curves:
            raise InputError(
                f"The result for {result.dataset} has no {span!r}. Pass span= one of {[*result.curves]}."
            )
        dataset = result._data_name() or "custom"
        row = dataset
        repeat = 1
        while model in rows.setdefault(row, {}):
            repeat += 1
            row = f"{dataset} ({repeat})"
        rows[row][model] = result
        places.append((row, model))
    rows = {row: on_pairs(models, pairs) for row, models in rows.items()}
    panels = {}
    for row, model in places:
        result = rows[row][model]
        panels[row, model] = panel_of(result, span) if isinstance(result, OnsetResult) else panel_of(result)
    return OnsetGrid(panels, found[0].quantity, rows)
