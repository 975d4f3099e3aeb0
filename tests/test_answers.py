"""Which tokens count as an answer, against greedy decoding by plain transformers."""

import itertools

import numpy as np
import planted
import pytest
import reference
import torch
import transformers

import instrlens as il

pytestmark = pytest.mark.filterwarnings("error:Taking the slower")

IOI = "When {a} and {b} got to the station, [INSTR]{giver}[/INSTR] gave a ticket to"


@pytest.fixture(scope="module")
def plain():
    return transformers.AutoModelForCausalLM.from_pretrained("gpt2").eval()


def ioi(a, b, *answers):
    return il.ContrastPair(IOI.format(a=a, b=b, giver=a), IOI.format(a=a, b=b, giver=b), *answers or (b, a))


def token(model, text):
    [only] = model.tokenizer(text, add_special_tokens=False)["input_ids"]
    return only


@torch.no_grad()
def patched(plain, base, source, position, layer):
    """Last logits of the base, with one position of a GPT-2 block's input taken from the source."""
    donor = plain(source[None], output_hidden_states=True).hidden_states[layer]

    def put(_, args):
        resid = args[0].clone()
        resid[:, position] = donor[:, position]
        return resid, *args[1:]

    with plain.transformer.h[layer].register_forward_pre_hook(put):
        return plain(base[None]).logits[0, -1]


@pytest.mark.real
@pytest.mark.parametrize("answers", [("Theresa", "Andrea"), ("theodolite", "andiron")])
def test_a_first_piece_that_leads_elsewhere_is_a_wrong_answer(gpt2, answers):
    pair = il.ContrastPair("Go [INSTR]out into[/INSTR]", "Go [INSTR]up front[/INSTR]", *answers)
    for method in ("patching", "knockout"):
        spans = {"start": lambda prompt: prompt.find("Go")}
        result = il.find_onset(gpt2, [pair], spans=spans, method=method)
        assert result.dropped == {"wrong_answer": 1} and "answered ' the'" in result.drops[0].detail


@pytest.mark.real
def test_every_analysis_takes_the_logit_difference_of_the_two_names(gpt2, plain):
    pair, names = ioi("Theresa", "Andrea"), [token(gpt2, " Theresa"), token(gpt2, " Andrea")]
    with torch.no_grad():
        base, source = (
            plain(il.encode(gpt2, p).tokens[None]).logits[0, -1, names] for p in (pair.base, pair.source)
        )
    found = il.patch_map(gpt2, pair)
    assert found.base == pytest.approx(-3.43, abs=0.005) == float(base[0] - base[1])
    assert found.source == pytest.approx(float(source[0] - source[1]), abs=1e-3)
    assert il.knockout_sweep(gpt2, pair).clean[0] == pytest.approx((found.source - found.base) / 2, abs=1e-3)
    by_id = ioi("Theresa", "Andrea", *names[::-1])
    heads = [il.reader_heads(gpt2, given, confirm=1) for given in (pair, by_id)]
    np.testing.assert_allclose(heads[0].estimate, heads[1].estimate, atol=1e-4)
    np.testing.assert_allclose(heads[0].confirmed, heads[1].confirmed, atol=1e-4)


@pytest.mark.real
def test_go_and_goes_are_two_answers(gpt2, plain):
    pair = il.ContrastPair(
        "Every day [INSTR]they[/INSTR] often", "Every day [INSTR]she[/INSTR] often", "go", "goes"
    )
    result = il.find_onset(gpt2, [pair], scoring="choice")
    with torch.no_grad():
        logits = plain(il.encode(gpt2, pair.source).tokens[None]).logits[0, -1]
    expected = logits[token(gpt2, " goes")] - logits[token(gpt2, " go")]
    assert result.curves["keyword"].logit_diff[0, 0] == pytest.approx(float(expected), abs=1e-3)


@pytest.mark.real
def test_a_file_of_token_ids_goes_through_the_command(gpt2, plain, command, tmp_path):
    names = [("Mary", "John"), ("Anna", "Paul"), ("Kate", "Mark"), ("Laura", "David"), ("Sarah", "Tom")]
    texts = [
        [
            IOI.format(a=a, b=b, giver=giver)
            .replace("ticket", "drink")
            .replace("got to the station", "went to the store")
            for giver in (b, a)
        ]
        for a, b in names
    ]
    lines = [",clean,corrupted,correct_idx,incorrect_idx"] + [
        f'{at},"{clean}","{corrupted}",{token(gpt2, " " + a)},{token(gpt2, " " + b)}'
        for at, ((clean, corrupted), (a, b)) in enumerate(zip(texts, names, strict=True))
    ]
    (tmp_path / "ioi.csv").write_text("\n".join(lines).replace("[INSTR]", "").replace("[/INSTR]", ""))
    status, *_ = command(
        "onset", "--model", "gpt2", "--dataset", tmp_path / "ioi.csv", "--out", tmp_path / "r.json"
    )
    result = il.load_result(tmp_path / "r.json")
    assert status == 0 and result.n_pairs >= 3
    for row, index in enumerate(result.pair_indices):
        base, source = (il.encode(gpt2, text) for text in texts[index])
        right, wrong = (token(gpt2, " " + name) for name in names[index])
        for layer in range(0, 12, 2 if row == 0 else 7):
            logits = patched(plain, base.tokens, source.tokens, base.spans["instruction"].indices[0], layer)
            found = result.curves["keyword"].logit_diff[row, layer]
            assert found == pytest.approx(float(logits[wrong] - logits[right]), abs=1e-3)


def spelt_pairs(model, n):
    """Pairs whose answers are the model's own next two tokens, where a word ends and the tokenizer splits alike."""
    cases = list(itertools.product(planted.CONTENTS, planted.KEYWORDS))
    prompts = [il.encode(model, planted.text(*case), chat=False).tokens for case in cases]
    replies = {}
    for case, (*tokens, after) in zip(cases, reference.greedy_of_each(model, prompts, 3), strict=True):
        text = model.tokenizer.decode(tokens)
        if (
            text.replace(" ", "").isalpha()
            and planted.ends_word(model.tokenizer, after)
            and model.tokenizer(text, add_special_tokens=False)["input_ids"] == tokens
        ):
            replies[case] = tokens
    found = [
        (il.ContrastPair(planted.text(*a), planted.text(*b), *model.tokenizer.batch_decode(both)), both)
        for a, b in itertools.combinations(replies, 2)
        for both in [[replies[a], replies[b]]]
        if a[0] == b[0] and len({text.strip()[0] for text in model.tokenizer.batch_decode(both)}) == 2
    ]
    return found[:n]


@pytest.mark.model
@pytest.mark.parametrize("fast", [True, False])
def test_a_patched_run_flips_only_if_it_spells_the_whole_answer(llama, fast):
    found, spans, stopped_short = spelt_pairs(llama, 8), ["keyword", "answer_bottleneck"], 0
    result = il.find_onset(llama, [pair for pair, _ in found], spans=spans, chat=False, fast=fast)
    assert result.n_pairs == len(found) >= 4
    for row, (pair, (_, answer)) in enumerate(found):
        base, source = planted.encoded(llama, pair)
        longer = [torch.cat([prompt.tokens, torch.tensor(answer)]) for prompt in (base, source)]
        for name, at in zip(spans, [base.spans["instruction"].indices, [len(base.tokens) - 1]], strict=True):
            top = reference.patched(llama, *longer, at)[:, -3:].argmax(-1)
            right = top[:, :2] == torch.tensor(answer)
            ends = torch.tensor([planted.ends_word(llama.tokenizer, token) for token in top[:, 2]])
            assert result.curves[name].flips[row].tolist() == (right.all(dim=1) & ends).tolist()
            stopped_short += int((right[:, 0] & ~right[:, 1]).sum())
    assert stopped_short


@pytest.mark.model
def test_an_analysis_without_screening_warns_of_an_answer_that_the_model_does_not_spell(llama):
    pair = il.ContrastPair(planted.text("sun", "red"), planted.text("sun", "blue"), "xylophone", "quay")
    for analysis in (il.patch_map, il.knockout_sweep, il.reader_heads, il.boost_by_depth):
        with pytest.warns(UserWarning, match="'xylophone'.*doesn't go on to spell"):
            analysis(llama, pair, chat=False)
    assert il.find_onset(llama, [pair], scoring="choice", chat=False).dropped == {"wrong_answer": 1}


@pytest.mark.model
@pytest.mark.parametrize("form", ["ids", "lists"])
def test_ids_and_lists_score_as_their_text_does(planted_model, planted_pairs, planted_result, tmp_path, form):
    def answer(text, other):
        return token(planted_model, text) if form == "ids" else [other, text]

    pairs = [
        il.ContrastPair(p.base, p.source, answer(p.base_answer, "#"), answer(p.source_answer, "%%"))
        for p in planted_pairs
    ]
    result = il.find_onset(planted_model, pairs, chat=False)
    assert (result.curves["keyword"].flips == planted_result.curves["keyword"].flips).all()
    assert il.find_token_onsets(planted_model, pairs, chat=False).onsets[0].layer == planted.ONSET
    il.patch_map(planted_model, pairs[0], chat=False).save(tmp_path / "map.json")
    assert il.load_result(tmp_path / "map.json").answers[1].endswith(planted_pairs[0].source_answer)


@pytest.mark.parametrize("answer", ["", " ", True, -1, 1.0, None, [], ["a", ""], [["a"]], {"a"}])
def test_what_is_no_answer_is_refused(answer):
    with pytest.raises(il.InputError, match="base_answer must be"):
        il.ContrastPair("a", "b", answer, "c")


def test_numpy_and_torch_ids_become_plain_ones():
    pair = il.ContrastPair("a", "b", np.int64(7), torch.tensor([8, 9]))
    assert repr((pair.base_answer, pair.source_answer)) == "(7, (8, 9))"


@pytest.mark.model
def test_an_id_beyond_the_vocabulary_names_its_pair(llama):
    pair = il.ContrastPair(planted.text("sun", "red"), planted.text("sun", "blue"), 5, 50_000)
    with pytest.raises(il.InputError, match="Pair 0: The answer 50000 is not a token id"):
        il.find_onset(llama, [pair], chat=False)
