"""`instrlens onset` and `instrlens sites`, which each run an analysis on pairs."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import typer

from instrlens.cli import common, data, outputs
from instrlens.errors import InputError, check_choice


@dataclass(frozen=True)
class AnalysisOptions(data.PairOptions):
    """The pairs of an analysis, how they are screened and patched, and where its result goes."""

    out: common.Out = None
    html: common.Html = None
    max_pairs: Annotated[int | None, typer.Option(min=1, help="Stop once this many pairs are usable.")] = None
    scoring: Annotated[str, typer.Option(help="argmax (the top token) or choice (between the answers).")] = (
        "argmax"
    )
    direction: Annotated[str, typer.Option(help="source_to_base or base_to_source.")] = "source_to_base"
    align: data.Align = None
    chat: common.Chat = None
    thinking: common.Thinking = False
    tokens_of: Annotated[
        str | None, typer.Option(help="Give the prompts the tokens of this other version of the model.")
    ] = None

    def __post_init__(self) -> None:
        from instrlens.experiment import DIRECTIONS, SCORINGS, check_alignment

        check_choice("--scoring", self.scoring, SCORINGS)
        check_choice("--direction", self.direction, DIRECTIONS)
        check_alignment(self.align)
        if self.dataset is not None:
            data.refuse({"--thinking": self.thinking}, beside="--dataset")
        if self.rule is not None:
            for_answers = {"--scoring choice": self.scoring == "choice", "--align pad": self.align == "pad"}
            data.refuse(for_answers, beside="--rule")

    def run(
        self, analysis: Callable[..., Any], loading: common.ModelOptions, formats: list[str], **own: Any
    ) -> tuple[Any, Any]:
        """Run an analysis with its `own` keywords, and report the result. It gives the pairs and that result."""
        models = [loading.model, *common.judge_models(self.check)]
        outputs.check_outputs(self.out, self.html, formats=formats, models=models)
        pairs, judging = self.choose()
        names = ("max_pairs", "scoring", "direction", "align", "chat", "thinking", "tokens_of", "seed")
        shared = {name: getattr(self, name) for name in names}
        model = loading.load()
        with outputs.saving_partial(self.out, self.html):
            result = analysis(model, pairs, **own, **shared, **judging)
        outputs.report(result, self.out, self.html)
        return pairs, result


@common.with_groups
def onset(
    loading: common.ModelOptions,
    given: AnalysisOptions,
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
    method: Annotated[str, typer.Option(help="patching or knockout.")] = "patching",
) -> None:
    """Find the layer at which a model starts to carry out an instruction."""
    from instrlens.analyses import DEFAULT_SPANS, OnsetResult, Plan, RuleOnset, find_onset

    check_choice("--method", method, DEFAULT_SPANS)
    own: dict[str, Any] = {"spans": span or None, "layers": _layers(layers), "method": method}
    Plan.checked(**own, scoring=given.scoring, direction=given.direction, align=given.align, chat=given.chat)
    if given.rule is not None:
        for_answers = {
            "--span": span not in (None, [], ["keyword"]),
            "--layers search": layers == "search",
            "--method knockout": method == "knockout",
        }
        data.refuse(for_answers, beside="--rule")
    pairs, result = given.run(find_onset, loading, [OnsetResult.format, RuleOnset.format], **own)
    unaligned = [drop for drop in result.drops if drop.reason != "wrong_answer" and pairs[drop.index].origin]
    if unaligned:
        print(f"Left out before the model ran ({len(unaligned)}); `instrlens check` explains each:")
        for drop in unaligned[:10]:
            print(f"  {pairs[drop.index].origin}: {drop.reason}")


@common.with_groups
def sites(
    loading: common.ModelOptions,
    given: AnalysisOptions,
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
) -> None:
    """Find the heads, attention layers or MLPs that carry an instruction."""
    from instrlens.analyses import SiteEffects, check_site_options, patch_sites

    own: dict[str, Any] = {
        "site": site,
        "method": method,
        "steps": steps,
        "confirm": confirm,
        "receiver": _receiver(receiver),
    }
    check_site_options(**own)
    given.run(patch_sites, loading, [SiteEffects.format], span=span, **own)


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
