"""The onset of a rule of any length, against hand-written uncached loops."""

import functools
import itertools
import zlib
from dataclasses import replace

import numpy as np
import pytest
import reference
import tiny
import torch

import instrlens as il
from instrlens.analyses.onset_result import Curve

NEW = 6
REQUESTS = [f"{first} {second}" for first in tiny.WORDS[:6] for second in tiny.WORDS[6:12]]
RULE = "be brief and say the word now"
AGAINST = {
    "none": None,
    "shorter": "say red",
    "longer": "please be brief and then pick the last animal name now",
}


def coin(reply):
    """A check that a random model passes half of the time."""
    return zlib.crc32(reply.encode()) % 2 == 0


def only_with_the_rule(model, pairs, length):
    """A check that the replies pass which some base gives, and no source."""
    with_rule, without = (
        {reply.text for reply in il.generate(model, prompts, max_new_tokens=length)}
        for prompts in ([pair.base for pair in pairs], [pair.source for pair in pairs])
    )
    return (with_rule - without).__contains__


def chat_tokens(model, rule, request):
    system = [{"role": "system", "content": rule}] if rule else []
    text = model.tokenizer.apply_chat_template(
        [*system, {"role": "user", "content": request}], tokenize=False, add_generation_prompt=True
    )
    return torch.tensor(model.tokenizer(text, add_special_tokens=False)["input_ids"])


def by_hand(model, request, against, rule=RULE):
    """The two prompts, the rule's positions in each, and the length of the ending that they share."""
    base = chat_tokens(model, rule, request)
    source = chat_tokens(model, against, request)
    start = 4  # After <bos>, <|start|>, "system" and a line break.
    places = [range(start, start + len(text.split()) if text else 0) for text in (rule, against)]
    # With no system turn, the source's opening is the <bos> and <|start|> that both begin with.
    ending = len(base) - places[0].stop if against else len(source) - 2
    return base, source, places, ending


@torch.no_grad()
def patched_logits(model, base, source, ending, hooks=((), ())):
    """Run the base, and put its residuals at the ending into the source's run. Row i is patched at layer i."""
    kept = {}

    def keep(layer, values, hook):
        kept[layer] = values[layer, -ending:].clone()

    def put(layer, values, hook):
        values = values.clone()
        values[layer, -ending:] = kept[layer]
        return values

    for tokens, own, edit in ((base, hooks[0], keep), (source, hooks[1], put)):
        edits = [(reference.resid(layer), functools.partial(edit, layer)) for layer in range(tiny.LAYERS)]
        logits = model.run_with_hooks(tokens.expand(tiny.LAYERS, -1), fwd_hooks=[*own, *edits])
    return logits


def written(model, next_logits):
    """The greedy reply's tokens, with any that ends it."""
    tokens = []
    while len(tokens) < NEW and not (
        tokens and tokens[-1] < 4
    ):  # The first four tokens are the control ones.
        tokens.append(int(next_logits(torch.tensor(tokens, dtype=torch.long))[-1].argmax()))
    return torch.tensor(tokens)


def text_of(model, tokens):
    return model.tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)


def total(logits, reply):
    return float(logits[-len(reply) :].log_softmax(-1)[range(len(reply)), reply].sum())


@functools.cache
def the_loop(model, request, against, bias, swap):
    """For each layer, the patched reply and the change in the clean reply's log-probability."""
    base, source, places, ending = by_hand(model, request, against)
    hooks = [reference.boost_hooks(some, bias, range(tiny.LAYERS)) if bias else () for some in places]
    if swap:
        base, source, hooks = source, base, hooks[::-1]

    def clean(new):
        return reference.logits(model, torch.cat([base, new]), hooks[0])

    def patched(new):
        prompts = [torch.cat([one.expand(tiny.LAYERS, -1), new], dim=1) for one in (base, source)]
        return patched_logits(model, *prompts, ending + new.shape[1], hooks)

    new = torch.zeros(tiny.LAYERS, 0, dtype=torch.long)
    for _ in range(NEW):
        new = torch.cat([new, patched(new)[:, -1:].argmax(-1)], dim=1)
    texts = [text_of(model, list(itertools.takewhile(lambda token: token >= 4, row))) for row in new.tolist()]
    reply = written(model, clean)
    unpatched = total(clean(reply[:-1]), reply)
    changes = [total(logits, reply) - unpatched for logits in patched(reply[:-1].expand(tiny.LAYERS, -1))]
    return list(zip(texts, changes, strict=True))


def assert_equals_the_loop(model, result, against, bias=None, swap=False, requests=REQUESTS):
    assert result.n_pairs == 2
    table = result.replies().set_index(["pair", "layer"])
    for row, index in enumerate(result.pair_indices):
        for layer, (reply, change) in enumerate(the_loop(model, requests[index], against, bias, swap)):
            assert table.loc[(index, layer), "reply"] == reply
            assert result.log_prob_change[row, layer] == pytest.approx(change, abs=2e-3)
    assert table["reply"].nunique() > 1


def onset(model, against=None, **options):
    is_slow = options.get("fast") is False  # The plain path screens every pair with a pass for each token.
    pairs = il.datasets.from_rule(RULE, REQUESTS[: 12 if is_slow else None], against)
    return il.find_onset(model, pairs, **{"check": coin, "max_new_tokens": NEW, "max_pairs": 2} | options)


@pytest.mark.model
@pytest.mark.parametrize("against", AGAINST.values(), ids=AGAINST)
def test_patched_replies_and_the_graded_curve_equal_an_uncached_loop(model, against):
    pairs = il.datasets.from_rule(RULE, REQUESTS[::5], against)
    result = il.find_onset(
        model, pairs, check=only_with_the_rule(model, pairs, NEW), max_new_tokens=NEW, max_pairs=2
    )
    assert result.path == "fast"
    assert_equals_the_loop(model, result, against, requests=REQUESTS[::5])


@pytest.mark.parametrize("against", AGAINST.values(), ids=AGAINST)
@pytest.mark.parametrize("options", [{"fast": False}, {"memory_mb": 0.05}], ids=["plain", "small batches"])
def test_the_plain_path_and_small_batches_do_too(shared, against, options):
    assert_equals_the_loop(shared("gpt2"), onset(shared("gpt2"), against, **options), against)


class Written(il.InstABoost):
    """The same boost, as a method of the user's own."""

    def edit(self, scores, site):
        return scores + self.bias * site.span


@pytest.mark.parametrize("against", AGAINST.values(), ids=AGAINST)
@pytest.mark.parametrize(("method", "fast"), [(il.InstABoost, True), (Written, True), (il.InstABoost, False)])
def test_each_prompt_is_steered_on_its_own_rule(llama, against, method, fast):
    assert_equals_the_loop(llama, onset(llama, against, steer=method(1.5), fast=fast), against, bias=1.5)


@pytest.mark.parametrize("against", AGAINST.values(), ids=AGAINST)
def test_the_other_direction_patches_the_rule_in(llama, against):
    result = onset(llama, against, direction="base_to_source", steer=il.InstABoost(1.5))
    assert_equals_the_loop(llama, result, against, bias=1.5, swap=True)
    table = result.replies()
    assert (result.by_pair.ravel() == (table["verdict"] == "passes")).all()


def test_for_equal_lengths_it_is_the_patch_of_the_instruction(llama):
    other = "be gold and say the cat now"
    result = onset(llama, other)
    for index, layer, reply, _ in result.replies().itertuples(index=False):
        base, source, places, _ = by_hand(llama, REQUESTS[index], other)

        def patched(new, base=base, source=source, places=places, layer=layer):
            prompts = torch.cat([base, new]), torch.cat([source, new])
            return reference.patched(llama, *prompts, list(places[0]), layers=[layer])[0]

        assert reply == text_of(llama, written(llama, patched))
    assert result.n_pairs == 2


def test_a_pair_is_usable_if_its_base_passes_and_its_source_fails(llama):
    pairs = il.datasets.from_rule(RULE, REQUESTS[:12])
    result = il.find_onset(llama, pairs, check=coin, max_new_tokens=NEW, layers=[1])
    reasons = {(1, 0): "usable", (1, 1): "both_pass", (0, 0): "both_fail", (0, 1): "only_source_passes"}
    found = dict.fromkeys(result.pair_indices, "usable") | {drop.index: drop.reason for drop in result.drops}
    for index, request in enumerate(REQUESTS[:12]):
        prompts = by_hand(llama, request, None)[:2]
        replies = [
            written(llama, lambda new, one=one: reference.logits(llama, torch.cat([one, new])))
            for one in prompts
        ]
        assert found[index] == reasons[tuple(coin(text_of(llama, reply)) for reply in replies)]
    assert len(set(found.values())) > 2
    assert result.replies()["layer"].unique().tolist() == [1]


def test_a_check_that_ignores_the_rule_gives_no_usable_pairs(llama):
    result = onset(llama, check=lambda reply: True)
    assert (result.n_pairs, result.layer, result.dropped) == (0, None, {"both_pass": len(REQUESTS)})
    assert "doesn't tell the two prompts apart" in result.summary()
    assert result.replies().empty and len(result.to_frame()) == tiny.LAYERS and result.plot()


def test_pairs_that_pass_by_chance_give_no_onset(llama):
    """Their flip rate starts at 1 whatever the model does, so only the pairs that go the other way can tell."""
    result = onset(llama, max_pairs=None)
    assert result.n_pairs >= 5 and result.by_pair[:, 0].mean() > 0.8
    assert (result.layer, result.steps, result.graded_steps) == (None, [], [])
    assert "no clear difference" in result.reason


def test_the_onset_of_a_planted_layer(planted_model):
    pairs = il.datasets.from_rule(RULE, REQUESTS, "say red")
    check = only_with_the_rule(planted_model, pairs, 3)
    result = il.find_onset(planted_model, pairs, check=check, max_new_tokens=3, max_pairs=8)
    assert (result.layer, result.interval) == (4, (4, 4))
    assert [step.layer for step in result.steps] == [step.layer for step in result.graded_steps] == [4]
    below, above = (result.replies().query(f"layer == {layer}")["reply"] for layer in (4, 5))
    [note] = next(trace for trace in result.plot().data if trace.hoverinfo == "text").hovertext
    assert any(one.strip() in note and other.strip() in note for one, other in zip(below, above, strict=True))
    assert "onset 4" in il.plot_grid([result]).to_json()


def staircase(model, *, ends_in_loops=False):
    """A result in which 28 pairs flip up to layer 15, and 12 up to layer 22."""
    flips = np.arange(32) <= np.repeat([15, 22], [28, 12])[:, None]
    unsound = np.zeros_like(flips)
    unsound[28:, 23:] = ends_in_loops
    result = replace(
        onset(model, max_pairs=1),
        curves={"keyword": Curve(flips, np.full(flips.shape, np.nan), False, unsound)},
        log_prob_change=np.zeros(flips.shape),
        pair_indices=np.arange(40),
        pair_keys=list(map(str, range(40))),
        drops=[],
    )
    return result._fitted()


def test_a_later_fall_into_loops_is_no_step(llama):
    result = staircase(llama, ends_in_loops=True)
    assert [step.layer for step in result.steps] == [15] and result.layer is None
    assert "after layer 22, but into replies that loop" in result.reason


def test_figures_of_several_models_mark_every_step(llama):
    results = {"a": staircase(llama)}
    on_curve, _key, *beside = (
        trace for trace in il.plot_checkpoints(results).data if trace.mode == "markers"
    )
    assert (on_curve.x, on_curve.y) == ((15, 22), (1, 0.3))
    assert [(trace.y, trace.marker.symbol) for trace in beside] == [((15,), "diamond"), ((22,), "diamond")]
    marks, _key = (trace for trace in il.plot_overlay(results).data if trace.mode == "markers")
    assert marks.x == (15 / 32, 22 / 32)


def test_a_knockout_of_the_rule_is_of_the_same_span_as_its_patch(llama):
    knockout = il.knockout_sweep(llama, il.datasets.from_rule(RULE, REQUESTS[0]), max_new_tokens=NEW)
    summary = il.compare_onsets(onset(llama, max_pairs=1), knockout).summary()
    assert "measure of" in summary and "span of" not in summary


@pytest.mark.parametrize(
    ("reply", "verdict"),
    [
        ("Bonjour.", "passes"),
        ("Hello.", "fails"),
        ("👍", "fails"),
        ("Cut off in 日\ufffd", "fails"),
        ("Bonjour " * 14, "loops"),
        ("the cat " * 8, "loops"),
        ("", "broken"),
        (" ,.\n", "broken"),
        ("He\ufffdllo", "broken"),
        ("a\x00b", "broken"),
    ],
)
def test_loops_and_broken_text_are_counted_apart(llama, monkeypatch, reply, verdict):
    monkeypatch.setattr(
        "instrlens.experiment.RuleScreen.patched_replies",
        lambda self, engine, pairs, layers: [
            [il.Generation(reply, torch.ones(1), "end", pair.base, "fast")] * len(layers) for pair in pairs
        ],
    )
    result = onset(llama, check=lambda text: "Bonjour" in text if text == reply else coin(text))
    assert set(result.replies()["verdict"]) == {verdict}
    assert (result.curves["keyword"].flip_rate == (verdict == "fails")).all()
    for kind in ("loops", "broken"):
        assert (result.to_frame()[kind] == (verdict == kind)).all()


@pytest.mark.parametrize("where", ["screening", "patching"])
def test_an_error_in_the_check_names_the_reply_and_keeps_the_finished_work(llama, where):
    whole = onset(llama, max_pairs=3)
    clean = {text for pair in whole.pair_replies for text in (pair.base, pair.source)}
    last = whole.pair_replies[-1]
    bad = last.base if where == "screening" else next(text for text in last.patched if text not in clean)
    with pytest.raises(il.CheckError, match="ZeroDivisionError") as caught:
        onset(llama, max_pairs=3, check=lambda reply: 1 / 0 if reply == bad else coin(reply))
    assert repr(bad) in str(caught.value) and caught.value.reply == bad
    kept = caught.value.result
    assert kept.partial and kept.replies().equals(whole.replies().head(2 * tiny.LAYERS))


@pytest.mark.parametrize("said", [0.2, "no", [False], 2])
def test_a_check_must_say_yes_or_no(llama, said):
    with pytest.raises(il.CheckError, match="True or False") as caught:
        onset(llama, check=lambda reply: said)
    assert caught.value.result is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"check": None}, "check="),
        ({"check": "French"}, "function from a reply's text"),
        ({"layers": "search"}, "several"),
        ({"spans": ["answer_bottleneck"]}, "Leave out spans"),
        ({"method": "knockout"}, "knockout_sweep"),
        ({"scoring": "choice"}, "Leave out scoring"),
        ({"align": "pad"}, "Leave out align"),
        ({"max_new_tokens": 0}, "max_new_tokens"),
        ({"max_new_tokens": 250}, "context holds 256"),
    ],
)
def test_options_without_a_meaning_are_refused(llama, options, message):
    with pytest.raises(il.InputError, match=message):
        onset(llama, **options)


def test_analyses_that_need_answers_say_so(llama):
    pairs = il.datasets.from_rule(RULE, REQUESTS[:2])
    for analysis in (il.logit_lens, il.find_token_onsets):
        with pytest.raises(il.InputError, match="needs a right answer"):
            analysis(llama, pairs)
    with pytest.raises(il.InputError, match="needs a pair with answers"):
        il.patch_map(llama, pairs[0])


def test_a_pair_that_differs_elsewhere_is_dropped(llama):
    [one, other] = il.datasets.from_rule(RULE, ["red cat", "blue cat"])
    split = il.ContrastPair(
        "[INSTR]be[/INSTR] a [INSTR]cat[/INSTR] now", "[INSTR]say[/INSTR] a [INSTR]dog[/INSTR] now"
    )
    result = il.find_onset(llama, [il.ContrastPair(one.base, other.source), split], check=coin)
    assert [drop.reason for drop in result.drops] == ["differ_outside_span", "split_instruction"]


def test_it_saves_and_loads(llama, tmp_path):
    result = onset(llama, layers=[0, 2])
    result.save(tmp_path / "rule.json")
    loaded = il.load_result(tmp_path / "rule.json")
    assert loaded.summary() == result.summary() and loaded.replies().equals(result.replies())
    assert loaded.to_frame().equals(result.to_frame())


# The graded measure in other analyses.


def first_pair(model, against):
    base, source, places, ending = by_hand(model, REQUESTS[0], against)
    reply = written(model, lambda new: reference.logits(model, torch.cat([base, new])))
    prompts = torch.cat([base, reply[:-1]]), torch.cat([source, reply[:-1]])
    return *prompts, reply, places, ending + len(reply) - 1


@pytest.mark.parametrize("fast", [True, False])
def test_a_knockout_of_a_rule_scores_the_models_own_reply(llama, fast):
    base, _, reply, places, _ = first_pair(llama, None)

    def hide(scores, hook):
        scores = scores.clone()
        scores[:, :, places[0].stop :, list(places[0])] = -torch.inf
        return scores

    result = il.knockout_sweep(llama, il.datasets.from_rule(RULE, REQUESTS[0]), max_new_tokens=NEW, fast=fast)
    for first in range(tiny.LAYERS):
        hooks = [(reference.scores(layer), hide) for layer in range(first, tiny.LAYERS)]
        change = total(reference.logits(llama, base, hooks), reply) - total(
            reference.logits(llama, base), reply
        )
        assert result.change[0, first] == pytest.approx(change, abs=1e-3)


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize("span", ["answer_bottleneck", "all"])
@pytest.mark.parametrize("against", AGAINST.values(), ids=AGAINST)
def test_a_head_map_of_a_rule_equals_a_hook_loop(llama, against, span, fast):
    base, source, reply, _, ending = first_pair(llama, against)
    count = ending if span == "all" else len(reply)
    with torch.no_grad():
        _, cache = llama.run_with_cache(source[None], names_filter=lambda name: name.endswith("hook_z"))
    pair = il.datasets.from_rule(RULE, REQUESTS[0], against)
    result = il.patch_sites(llama, pair, span=span, max_new_tokens=NEW, fast=fast)
    for layer, head in [(0, 1), (2, 3), (3, 0)]:
        name = f"blocks.{layer}.attn.hook_z"

        def put(values, hook, name=name, head=head):
            values = values.clone()
            values[:, -count:, head] = cache[name][:, -count:, head]
            return values

        expected = -total(reference.logits(llama, base, [(name, put)]), reply)
        assert result.patched[0, layer, head] == pytest.approx(expected, abs=1e-3)
    clean = [-total(reference.logits(llama, tokens), reply) for tokens in (base, source)]
    assert result.clean[0] == pytest.approx(clean, abs=1e-3)


def test_every_graded_analysis_keeps_the_pairs_that_the_check_does(llama):
    pairs = il.datasets.from_rule(RULE, REQUESTS)
    options = {"check": coin, "max_new_tokens": NEW, "max_pairs": 2}
    results = [
        il.screen(llama, pairs, **options),
        il.knockout_sweep(llama, pairs, **options),
        il.reader_heads(llama, pairs, confirm=2, **options),
        il.boost_by_depth(llama, pairs, **options),
        il.patch_sites(llama, pairs, method="attribution", confirm=2, **options),
        il.patch_sites(llama, pairs, receiver=(3, 0, "query"), **options),
        il.faithfulness(llama, pairs, [(3, 0)], draws=1, **options),
    ]
    usable = onset(llama).pair_indices.tolist()
    for result in results:
        assert result.pair_indices.tolist() == usable
        assert result.settings["check"] == "coin" and result.summary()
    assert il.patch_sites(llama, pairs[:2], span="keyword").dropped == {"no_counterpart": 2}


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize("family", ["gpt2", "mistral"])
def test_pairs_with_answers_can_be_lined_up_at_their_ends(shared, family, fast):
    model = shared(family)
    texts = [f"sun is the word [INSTR]{rule}[/INSTR] and then say" for rule in ("red", "be a blue cat")]
    base, source = (il.encode(model, text, chat=False).tokens for text in texts)
    answers = [int(reference.logits(model, tokens)[-1].argmax()) for tokens in (base, source)]
    pair = il.ContrastPair(*texts, *answers)
    result = il.find_onset(model, pair, align="end", chat=False, fast=fast)
    for layer in range(tiny.LAYERS):
        # A patch of the last token is one of an ending of one token, in the other direction.
        runs = {"keyword": (base, source, 3), "answer_bottleneck": (source, base, 1)}
        for span, run in runs.items():
            logits = patched_logits(model, *run)[layer, -1]
            expected = float(logits[answers[1]] - logits[answers[0]])
            assert result.curves[span].logit_diff[0, layer] == pytest.approx(expected, abs=1e-3)
    lens = il.logit_lens(model, pair, align="end", chat=False, fast=fast)
    alone = il.logit_lens(model, pair.swapped(), align="end", chat=False, fast=fast)
    np.testing.assert_allclose(lens.logits[0, 1], alone.logits[0, 0, ::-1], atol=1e-3)


# Pairs from a rule.


def test_a_rule_joins_a_requests_own_system_turn(llama):
    history = [
        {"role": "system", "content": "you are a cat"},
        {"role": "user", "content": "say [INSTR]red[/INSTR] <|end|>"},
    ]
    [pair] = il.datasets.from_rule("be brief", [history])
    base, source = (il.encode(llama, prompt) for prompt in (pair.base, pair.source))
    assert source.text == llama.tokenizer.apply_chat_template(
        history, tokenize=False, add_generation_prompt=True
    )
    assert base.text == source.text.replace("a cat", "a cat\n\nbe brief") and not source.spans
    assert llama.tokenizer.decode(base.tokens[base.spans["instruction"].indices]) == "be brief"
    assert base.str_tokens.count("<|end|>") == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((" ", ["a"]), "rule must be"),
        (("be brief", ["a"], ""), "leave out against"),
        (("be brief", ["a"], "be brief "), "the same"),
        (("be brief", []), "no requests"),
        (("be brief", "data/requests.txt"), "read_requests"),
        (("be brief", ["a", [{"role": "User", "content": "a"}]]), "Request 1: role .* not 'User'"),
        (("be brief", ["a", " "]), "Request 1: It is blank"),
        (("be brief", ["a", float("nan")]), "Request 1: A request is a text"),
        (
            (
                "be brief",
                [{"role": "system", "content": "be brief be brief"}, {"role": "user", "content": "a"}],
            ),
            "2 times",
        ),
        (("be brief", [{"role": "assistant", "content": "b"}]), "no turn for the model to answer"),
    ],
)
def test_bad_rules_and_requests_are_refused(arguments, message):
    with pytest.raises(il.InputError, match=message):
        il.datasets.from_rule(*arguments)


@pytest.mark.parametrize("match_case", [True, False])
def test_a_reply_that_differs_by_case_alone_names_match_case(planted_model, planted_pairs, match_case):
    pair = planted_pairs[0]
    shouted = il.ContrastPair(
        pair.base, pair.source, pair.base_answer.upper(), pair.source_answer, match_case=match_case
    )
    for analysis in (il.find_onset, il.find_token_onsets) if match_case else (il.find_onset,):
        result = analysis(planted_model, shouted, chat=False)
        assert ("match_case" in result.summary()) == match_case == (result.n_pairs == 0)
