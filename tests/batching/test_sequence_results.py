"""Runs with `per_token` of models that return something for each sequence, or read otherwise."""

import pytest
import torch
from torch import nn
from transformers import CLIPConfig, CLIPModel, LlamaConfig, LlamaForCausalLM

import trainprobe
from support.decoder import PAD, VOCABULARY, WIDTH, Decoder, padded, recorded, texts, whole


class Scorer(nn.Module):
    """Pools in its own code, and perhaps over the padding."""

    def __init__(self, pooling, width=None, is_faulty=False):
        super().__init__()
        self.body, self.pooling, self.is_faulty = Decoder(), pooling, is_faulty
        self.head = nn.Linear(VOCABULARY, width) if width else nn.Identity()

    def forward(self, ids, attention_mask):
        x = self.body(ids, attention_mask)
        mask = torch.ones_like(ids) if self.is_faulty else attention_mask
        if self.pooling == "last":
            return self.head(x[torch.arange(len(x)), mask.sum(1) - 1]).squeeze(-1)
        if self.pooling == "mean":
            return self.head((x * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)).squeeze(-1)
        chosen = x.log_softmax(-1)[:, :-1].gather(-1, ids[:, 1:, None])[..., 0] * mask[:, 1:]
        return {"sum": chosen.sum(1), "each": chosen, "loss": chosen.mean()}[self.pooling]


def one_by_one(model, sequences):
    for each in sequences:
        whole(model, [each])


def compare(tmp_path, models, works=(one_by_one, whole), sequences=None):
    sides = zip(("reference", "suspect"), works, models, strict=True)
    return trainprobe.compare(*(recorded(tmp_path / n, w, m, sequences) for n, w, m in sides))


@pytest.mark.parametrize("lengths", [(9, 14, 6, 12), (700, 900, 400)])
@pytest.mark.parametrize("is_faulty", [False, True])
@pytest.mark.parametrize("head", [("last", 1), ("last", 3), ("mean", 3), ("mean", 0), ("sum", 0)])
def test_pooling_over_padding_is_found(tmp_path, head, is_faulty, lengths):
    models = Scorer(*head), Scorer(*head, is_faulty)
    verdict = compare(tmp_path, models, sequences=texts(lengths))
    if is_faulty:
        assert verdict.culprit.module == "" and "sequences differ" in verdict.culprit.reason
    else:
        assert verdict.passed, verdict


@pytest.mark.parametrize("pooling", ["each", "loss"])
def test_outputs_that_were_not_compared_do_not_pass(tmp_path, pooling):
    verdict = compare(tmp_path, (Scorer(pooling), Scorer(pooling, is_faulty=True)))
    assert verdict.status == "inconclusive" and "output was not compared" in str(verdict)


@pytest.mark.parametrize("padding_idx", [PAD, None])
def test_a_bag_of_tokens(tmp_path, padding_idx):
    def bag():
        torch.manual_seed(0)
        layer = nn.EmbeddingBag(VOCABULARY, WIDTH, padding_idx=padding_idx)
        return nn.Sequential(layer, nn.Linear(WIDTH, 3))

    works = (lambda m, own: [m(x[None]) for x in own]), (lambda m, own: m(padded(own)[0]))
    verdict = compare(tmp_path, (bag(), bag()), works)
    assert verdict.culprit.module == "0" if padding_idx is None else verdict.passed


@pytest.mark.parametrize("fault", ["", "no mask"])
def test_masked_logits_hide_nothing(tmp_path, fault):
    def forbid(module, args, out):
        return out.index_fill(-1, torch.arange(5), torch.finfo(out.dtype).min)

    models = Decoder(), Decoder()
    for each in models:
        each.register_forward_hook(forbid)
    if fault:
        models[1].register_forward_hook(lambda m, a, out: out + torch.arange(VOCABULARY) % 2)
    assert compare(tmp_path, models).passed == (not fault)


class Recurrent(nn.Module):
    def __init__(self, is_time_first):
        torch.manual_seed(0)
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.rnn = nn.GRU(WIDTH, WIDTH, batch_first=not is_time_first)
        self.head = nn.Linear(WIDTH, 20)

    def forward(self, ids, lengths=None):
        if lengths is None:
            return self.head(self.rnn(self.embed(ids))[0])
        order = lengths.argsort(descending=True)
        x = self.rnn(self.embed(ids[order]))[0][torch.arange(len(ids)), lengths[order] - 1]
        return self.head(x[order.argsort()])


def test_time_before_batch(tmp_path):
    works = [
        lambda model, own, size=size: [model(x.T) for x in padded(own)[0].split(size)]
        for size in (4, 2)
    ]
    assert compare(tmp_path, (Recurrent(True), Recurrent(True)), works).passed


def test_rows_that_the_model_sorts(tmp_path):
    def work(model, sequences, size):
        for ids in padded(sequences)[0].split(size):
            model(ids, (ids != PAD).sum(1))

    works = [lambda model, own, size=size: work(model, own, size) for size in (1, 4)]
    verdict = compare(tmp_path, (Recurrent(False), Recurrent(False)), works)
    assert verdict.passed, verdict


def test_a_sample_without_a_batch(tmp_path):
    model, samples = nn.Sequential(nn.Linear(9, 20), nn.Tanh()), torch.randn(5, 9)
    works = (lambda m, _: [m(each) for each in samples]), (lambda m, _: m(samples))
    assert compare(tmp_path, (model, model), works).passed


def test_two_towers(tmp_path):
    sizes = {
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    text, vision = {"vocab_size": VOCABULARY, "eos_token_id": 2}, {"image_size": 8, "patch_size": 4}
    model = CLIPModel(CLIPConfig(text_config=sizes | text, vision_config=sizes | vision)).eval()
    (ids, mask), images = padded(texts()), torch.randn(4, 3, 8, 8)

    def work(rows):
        return lambda model, _: [
            model(input_ids=ids[x], attention_mask=mask[x], pixel_values=images[x]) for x in rows
        ]

    verdict = compare(tmp_path, (model, model), (work([[0, 1, 2, 3]]), work([[3, 1], [0, 2]])))
    assert verdict.passed, verdict


@pytest.mark.parametrize(
    ("search", "seed", "status"),
    [
        ({"prompt_lookup_num_tokens": 3}, 0, "rounding"),
        ({"prompt_lookup_num_tokens": 3}, 11, "inconclusive"),  # its last drafts are rejected
        *(({"num_beams": 4}, seed, "inconclusive") for seed in range(3)),
    ],
)
def test_tokens_that_a_search_drops_are_no_finding(tmp_path, search, seed, status):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}
    config = LlamaConfig(
        vocab_size=12, num_hidden_layers=2, initializer_range=0.1, eos_token_id=None, **sizes
    )
    model = LlamaForCausalLM(config).eval()
    with trainprobe.record(model, tmp_path / "suspect", per_token=True):
        tokens = model.generate(texts((14,), seed, 12)[0][None], max_new_tokens=12, **search)
    with trainprobe.record(model, tmp_path / "reference", per_token=True), torch.no_grad():
        model(tokens)
    verdict = trainprobe.compare(tmp_path / "reference", tmp_path / "suspect")
    assert verdict.status == status, verdict


def test_two_requests_side_by_side_are_no_rejected_draft(tmp_path):
    def served(model, sequences):
        for each in sequences:
            model(each[None, :-3], position_ids=torch.arange(len(each) - 3)[None])
        for back in 3, 2, 1:
            ids = torch.stack([each[-back] for each in sequences])
            model(ids[None], position_ids=torch.tensor([[len(each) - back for each in sequences]]))

    class Table(nn.Embedding):
        def forward(self, ids, position_ids=None):
            return super().forward(ids)

    model = Table(VOCABULARY, WIDTH)
    works = (lambda model, own: [model(each[None]) for each in own]), served
    assert compare(tmp_path, (model, model), works, texts((9, 10))).passed
