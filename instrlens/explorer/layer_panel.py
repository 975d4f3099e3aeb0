"""The widget's panel of layers: the reply with the rule patched out at each, and what that shows."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

from instrlens.engine import running
from instrlens.experiment import Prepared, RuleScreen
from instrlens.explorer.scene import Scene
from instrlens.results import shortened, visible
from instrlens.scoring import FAILS, PASSES, describe_limit
from instrlens.steering import continue_prompts, instruction_in


def replies_by_layer(scene: Scene, pair: Prepared) -> dict[str, Any]:
    """The base's reply, the source's, and the base's with the source's instruction patched in at each layer."""
    screen = RuleScreen.of({"check": scene.check, "max_new_tokens": scene.max_new_tokens})
    with running(scene.lens) as engine:
        own = continue_prompts(engine, [pair.base, pair.source], None, screen.max_new_tokens)
        [patched] = screen.patched_replies(engine, [pair], range(scene.lens.n_layers))
    base, source, *layers = (
        {"text": visible(reply.text), "verdict": screen.verdict(reply, pair.base)}
        for reply in (*own, *patched)
    )
    rule = shortened(instruction_in(pair.base))
    other = shortened(instruction_in(pair.source))
    change = f"replaced by “{other}”" if other else "taken out"
    name = screen.settings["check"]
    check = "your check" if name == "<lambda>" else name
    return {
        "base": base,
        "source": source,
        "patched": layers,
        "title": f"The unsteered reply, with “{rule}” {change} from one layer upward",
        "source_title": "With the other rule" if other else "Without the rule",
        "finding": finding_of(base["verdict"], source["verdict"], [one["verdict"] for one in layers], change),
        "check": f"Judged by {check}, on {describe_limit(screen.max_new_tokens)}.",
        "source_prompt": pair.source.text,
    }


def finding_of(base: str, source: str, layers: Sequence[str], change: str) -> str:
    """What the verdicts show, in a sentence or two."""
    if base != PASSES:
        return f"The reply doesn't keep the rule to begin with ({base}), so the layers can't show where it is read."
    if source != FAILS:
        return f"With the rule {change} the reply doesn't fail ({source}), so the layers can't show where it is read."
    by_verdict = groupby(range(len(layers)), key=layers.__getitem__)
    runs = [list(run) for verdict, run in by_verdict if verdict == FAILS]
    if not runs:
        return f"At no layer does the reply break the rule when that is {change}."
    places = ", ".join(f"{run[0]} to {run[-1]}" if run[1:] else str(run[0]) for run in runs)
    noun = "layer" if places.isdigit() else "layers"
    found = f"The reply breaks the rule if that is {change} at {noun} {places}."
    later = layers[runs[-1][-1] + 1 :]
    if later and set(later) == {PASSES}:
        found += f" By layer {len(layers) - len(later)} the model has read the rule, and no longer needs it."
    return f"{found} This is one prompt: il.find_onset gives an onset over many."
