"""`instrlens sites`."""

from typing import Annotated, Any

import typer

from instrlens.cli import common, data, outputs
from instrlens.errors import InputError, check_choice


def sites(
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
    site: Annotated[str, typer.Option(help="head, attn_out, mlp_out or resid_pre.")] = "head",
    span: Annotated[
        str, typer.Option(help="A span as in `onset`, or all. The default is the last token.")
    ] = "answer_bottleneck",
    method: Annotated[str, typer.Option(help="exact or attribution.")] = "exact",
    steps: Annotated[
        int | None, typer.Option(min=1, help="For attribution: steps of integrated gradients.")
    ] = None,
    confirm: Annotated[
        int | None, typer.Option(min=0, help="For attribution: cells to patch exactly.")
    ] = None,
    receiver: Annotated[
        str | None, typer.Option(help="Only the paths to logits, or to such as 9.6.query.")
    ] = None,
    n: data.Size = None,
    shots: data.Shots = 0,
    wording: data.Wording = "default",
    column: data.Column = None,
    encoding: data.Encoding = None,
    match_case: data.MatchCase = False,
    token_ids: data.TokenIds = None,
    max_pairs: data.MaxPairs = None,
    scoring: data.Scoring = "argmax",
    direction: data.Direction = "source_to_base",
    align: data.Align = None,
    chat: common.Chat = None,
    seed: common.Seed = 0,
    device: common.Device = None,
    dtype: common.Dtype = None,
    revision: common.Revision = None,
) -> None:
    """Find the heads, attention layers or MLPs that carry an instruction."""
    from instrlens.analyses import SiteEffects, check_site_options, patch_sites
    from instrlens.experiment import DIRECTIONS, SCORINGS, check_alignment

    check_choice("--scoring", scoring, SCORINGS)
    check_choice("--direction", direction, DIRECTIONS)
    check_alignment(align)
    if rule is not None:
        data.refuse({"--scoring choice": scoring == "choice", "--align pad": align == "pad"}, beside="--rule")
    options: dict[str, Any] = {
        "site": site,
        "method": method,
        "steps": steps,
        "confirm": confirm,
        "receiver": _receiver(receiver),
    }
    check_site_options(**options)
    outputs.check_outputs(
        out,
        html,
        formats=[SiteEffects.format],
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
    options |= {
        "span": span,
        "scoring": scoring,
        "direction": direction,
        "max_pairs": max_pairs,
        "align": align,
    }
    loaded = common.load_model(model, device, dtype, revision)
    with outputs.saving_work(lambda partial: outputs.report_partial(partial, out, html)):
        result = patch_sites(loaded, pairs, chat=chat, seed=seed, **options, **judging)
    outputs.report(result, out, html)


def _receiver(text: str | None) -> str | tuple[int, int, str] | None:
    if text in (None, "logits"):
        return text
    try:
        layer, head, part = str(text).split(".")
        return int(layer), int(head), part
    except ValueError as error:
        raise InputError(
            f"--receiver takes logits or layer.head.input, as in 9.6.query, not {text!r}."
        ) from error
