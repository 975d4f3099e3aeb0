"""`instrlens onset`."""

import re
from typing import Annotated, Any, Literal

import typer

from instrlens.cli import common, data, outputs
from instrlens.errors import InputError, check_choice


def onset(
    model: common.ModelName,
    dataset: data.OptionalName = None,
    rule: data.Rule = None,
    requests: data.Requests = None,
    check: data.Check = None,
    trait: data.Trait = None,
    against: data.Against = None,
    max_new_tokens: data.MaxNewTokens = None,
    out: common.Out = None,
    html: common.Html = None,
    n: data.Size = None,
    shots: data.Shots = 0,
    wording: data.Wording = "default",
    column: data.Column = None,
    encoding: data.Encoding = None,
    match_case: data.MatchCase = False,
    token_ids: data.TokenIds = None,
    max_pairs: data.MaxPairs = None,
    scoring: data.Scoring = "argmax",
    span: Annotated[
        list[str] | None,
        typer.Option(
            help="keyword, content_control, after_control or answer_bottleneck. "
            "Repeat it for several; the first gives the onset."
        ),
    ] = None,
    layers: Annotated[
        str | None,
        typer.Option(
            help="Only these layers, as in 0,8,16-23; or search, to choose a few from coarse to fine."
        ),
    ] = None,
    direction: data.Direction = "source_to_base",
    method: Annotated[str, typer.Option(help="patching or knockout.")] = "patching",
    align: data.Align = None,
    chat: common.Chat = None,
    seed: common.Seed = 0,
    device: common.Device = None,
    dtype: common.Dtype = None,
    revision: common.Revision = None,
) -> None:
    """Find the layer at which a model starts to carry out an instruction."""
    from instrlens.analyses import DEFAULT_SPANS, OnsetResult, Plan, RuleOnset, find_onset
    from instrlens.experiment import DIRECTIONS, SCORINGS

    check_choice("--scoring", scoring, SCORINGS)
    check_choice("--direction", direction, DIRECTIONS)
    check_choice("--method", method, DEFAULT_SPANS)
    options: dict[str, Any] = {
        "spans": span or None,
        "layers": _layers(layers),
        "scoring": scoring,
        "direction": direction,
        "method": method,
        "align": align,
        "chat": chat,
    }
    Plan.checked(**options)
    for_answers = {
        "--span": span not in (None, [], ["keyword"]),
        "--layers search": layers == "search",
        "--scoring choice": scoring == "choice",
        "--method knockout": method == "knockout",
        "--align pad": align == "pad",
    }
    if rule is not None:
        data.refuse(for_answers, beside="--rule")
    outputs.check_outputs(
        out,
        html,
        formats=[OnsetResult.format, RuleOnset.format],
        models=[model, *common.judge_models(check)],
        labels=[outputs.PARTIAL],
    )
    pairs, judging = data.choose(
        dataset,
        rule=rule,
        requests=requests,
        check=check,
        trait=trait,
        against=against,
        max_new_tokens=max_new_tokens,
        n=n,
        seed=seed,
        column=column,
        encoding=encoding,
        match_case=match_case,
        token_ids=token_ids,
        shots=shots,
        wording=wording,
    )
    loaded = common.load_model(model, device, dtype, revision)
    with outputs.saving_work(lambda partial: outputs.report_partial(partial, out, html)):
        result = find_onset(loaded, pairs, max_pairs=max_pairs, seed=seed, **options, **judging)
    outputs.report(result, out, html)
    unaligned = [drop for drop in result.drops if drop.reason != "wrong_answer" and pairs[drop.index].origin]
    if unaligned:
        print(f"Left out before the model ran ({len(unaligned)}); `instrlens check` explains each:")
        for drop in unaligned[:10]:
            print(f"  {pairs[drop.index].origin}: {drop.reason}")


def _layers(text: str | None) -> list[int] | Literal["search"] | None:
    if text is None:
        return None
    if text == "search":
        return "search"
    layers: list[int] = []
    for part in text.split(","):
        match = re.fullmatch(r"(\d{1,4})(?:-(\d{1,4}))?", part.strip())
        if not match or not (some := range(int(match[1]), int(match[2] or match[1]) + 1)):
            raise InputError(
                f"--layers must be search, or layers and rising ranges such as 0,8,16-23; not {text!r}."
            )
        layers += some
    return layers
