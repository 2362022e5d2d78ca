"""The moves on causal models, against `transformers`' own computations."""

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from writers import FAMILIES, RARE, example, sentences, writer

from infoprune.language.building import as_stock
from infoprune.language.head import LABELS, check_head, states_of
from infoprune.language.layerwise import Layerwise
from infoprune.language.notes import notes_of
from infoprune.language.repair import repair
from infoprune.language.trials import CausalTrials
from infoprune.language.vocabulary import by_need, tokenizer_of
from infoprune.moves import CAUSAL_MOVES
from infoprune.search.options import Option, Place, moves_on
from infoprune.stages.language.exporting import export_causal_folder
from infoprune.stages.language.passages import Passage, batch_of

WITH_HEADS = {"llama", "qwen2", "qwen3", "gemma2", "gemma3_text", "phi", "phi3"}


def move(name, model):
    return CAUSAL_MOVES[name](model, example())


def batch(count=16, seed=0):
    rng = np.random.default_rng(seed)
    rows = [rng.integers(3, 40, rng.integers(20, 32)).tolist() for _ in range(count)]
    return batch_of([Passage.of(each[:1], each[1:]) for each in rows])


def divergence(model, other, inputs):
    with torch.no_grad():
        own, wanted = (
            each(inputs["input_ids"]).logits[inputs[LABELS] >= 0].log_softmax(1) for each in (model, other)
        )
    return float((wanted.exp() * (wanted - own)).sum(1).mean())


def cut_by_all(model, sublayers=False):
    width = move("width", model)
    model = width.apply(
        {n: width.change(n, width.levels(n)[-1]) for n, why in width.candidates().items() if not why}
    )
    depth = move("depth", model)
    model = depth.apply_checked([[*depth.candidates()][1]])
    if sublayers:
        parts = move("sublayers", model)
        names = [name for name, reason in parts.candidates().items() if not reason]
        model = parts.apply_checked([names[0], names[3]])
    return model


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_is_cut_reloads_and_generates_with_its_cache(tmp_path, family):
    model = writer(tmp_path / "whole", family)
    before = {name: each.clone() for name, each in model.state_dict().items()}
    check_head(model)
    assert [*move("depth", model).candidates().values()][1:] == [None] * 3
    assert [*move("sublayers", model).candidates().values()] == [None] * 6
    reasons = move("width", model).candidates()
    assert (reasons["neurons"], reasons["heads"] is None) == (None, family in WITH_HEADS)
    for sublayers in (False, True):
        cut, folder = cut_by_all(model, sublayers), tmp_path / f"cut-{sublayers}"
        assert export_causal_folder(cut, folder)[1] == sublayers == any(folder.glob("*.py"))
        opened = as_stock(cut) if sublayers else transformers.AutoModelForCausalLM.from_pretrained(folder)
        assert opened.config.num_hidden_layers == 3 and opened.generation_config.repetition_penalty == 1.25
        ids = batch(1)["input_ids"][:, :9]
        options = {
            "max_new_tokens": 8,
            "min_new_tokens": 8,
            "output_logits": True,
            "return_dict_in_generate": True,
        }
        cached = opened.generate(ids, use_cache=True, **options)
        with torch.no_grad():
            plain = cut(cached.sequences).logits[0, 8:-1]
        torch.testing.assert_close(torch.cat(cached.logits), plain, atol=2e-4, rtol=1e-3)
    assert all(torch.equal(each, before[name]) for name, each in model.state_dict().items())


def test_a_layer_that_others_count_on_is_not_offered(tmp_path):
    model = writer(tmp_path, "gpt2", scale_attn_by_inverse_layer_idx=True)
    assert [bool(each) for each in move("depth", model).candidates().values()] == [True, True, True, False]


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2", "gpt_neox"])
def test_ranking_and_refitting_each_win_back_part_of_a_cut(tmp_path, family):
    model, sample, fresh = writer(tmp_path, family, vocab_size=64), [batch(64)], batch(seed=1)
    before, width = states_of(model, fresh["input_ids"]), move("width", model)
    unranked = width.apply({"neurons": width.change("neurons", 64)})
    walks = (Layerwise(model, width.layout, each) for each in (sample, [fresh]))
    *_, surveyed = width.survey(*walks, {"neurons": [96, 64]})
    trials = CausalTrials({"width": width}, [fresh], 2, surveyed)
    light, priced = (trials(Option(Place("width", "neurons"), level))[0, 0] for level in (96, 64))
    cut = width.apply({"neurons": width.change("neurons", 64)})
    ranked = divergence(cut, model, fresh)
    list(repair(cut, move("width", cut).layout, model, width.layout, sample))
    repaired = divergence(cut, model, fresh)
    assert repaired < 0.9 * ranked and ranked < divergence(unranked, model, fresh)
    assert light < priced and 0.5 * repaired < priced < 1.5 * repaired
    assert torch.equal(states_of(model, fresh["input_ids"]), before)


@pytest.mark.parametrize("family", [each for each in FAMILIES if "gemma" not in each])
def test_an_idle_mlp_takes_over_the_neurons_of_a_removed_layer(tmp_path, family):
    model, fresh = writer(tmp_path, family, vocab_size=64), batch(seed=1)
    whole = move("depth", model).layout
    _, host, donor, _ = whole.layers
    torch.manual_seed(0)
    for name, weight in model.named_parameters():
        if weight.ndim == 1 and name.startswith(donor):  # Its norms are its own, and its biases count.
            weight.data += 0.3 * torch.randn_like(weight)
    for part in (whole.attentions[host], whole.mlps[host], whole.attentions[donor]):
        model.get_submodule(part.reader.module).apply(
            lambda each: [p.data.zero_() for p in each.parameters()]
        )
    if (bias := model.get_submodule(whole.mlps[donor].reader.module).bias) is not None:
        bias.data.zero_()
    before = {name: each.clone() for name, each in model.state_dict().items()}
    cut = move("depth", model).apply([donor])
    lost = divergence(cut, model, fresh)
    list(repair(cut, move("depth", cut).layout, model, whole, [batch(64)]))
    assert divergence(cut, model, fresh) < 0.02 * lost
    assert all(torch.equal(each, before[name]) for name, each in model.state_dict().items())


def test_a_trial_gives_the_divergence_of_the_model_without_that_layer(tmp_path):
    model, inputs = writer(tmp_path, vocab_size=64), batch()
    moves = moves_on(model, example(), ["depth", "sublayers"])
    trials = CausalTrials(moves, [inputs], 4, {})
    for kind, name in [("depth", "model.layers.2"), ("sublayers", "model.layers.1.mlp")]:
        wanted = divergence(moves[kind].apply([name]), model, inputs)
        assert trials(Option(Place(kind, name), 0))[0, 0] == pytest.approx(wanted, rel=1e-3)


@pytest.fixture(scope="module", params=[False, True], ids=["bytes", "pieces"])
def spelling(request, tmp_path_factory):
    model = writer(tmp_path_factory.mktemp("hub"), pieces=request.param)
    whole, vocabulary = notes_of(model).tokenizer, move("vocabulary", model)
    vocabulary.order, vocabulary.needed = by_need(whole, whole(" ".join(sentences(200)))["input_ids"])
    return model, vocabulary.apply({"tokens": vocabulary.change("tokens", vocabulary.needed)})


@given(st.text() | st.sampled_from(RARE))
def test_any_text_tokenises_with_fewer_tokens(spelling, text):
    whole, own = map(tokenizer_of, spelling)
    ids = own(text)["input_ids"]
    assert own.decode(ids) == whole.decode(whole(text)["input_ids"])
    assert all(each < spelling[1].config.vocab_size for each in ids)


def test_used_tokens_keep_their_spelling_and_their_logits(spelling):
    (model, cut), text = spelling, sentences(200)[7]
    kept, (before, after) = notes_of(cut).kept, (tokenizer_of(each)(text)["input_ids"] for each in spelling)
    assert kept[after].tolist() == before
    assert len(tokenizer_of(cut).tokenize(RARE[0])) > len(tokenizer_of(model).tokenize(RARE[0]))
    torch.testing.assert_close(
        cut(torch.tensor([after])).logits, model(torch.tensor([before])).logits[..., kept]
    )
    assert cut.lm_head.weight is cut.model.embed_tokens.weight
