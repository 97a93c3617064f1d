"""Mistakes are planted in a NumPy model of a few lines, which shares no code with the decoder."""

import functools

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from jaxlm.data import DataConfig, pack, windows
from jaxlm.data.documents import TokenizedDocuments
from jaxlm.data.mixture import Mixture
from jaxlm.errors import UserError
from jaxlm.inspect import Pipeline, check

PAD, BOS, EOS, VOCAB, LENGTH = 0, 1, 2, 40, 24
RNG = np.random.default_rng(0)
EMBEDDING, PLACES, HEAD = (RNG.normal(size=shape) for shape in [(VOCAB, 8), (64, 8), (8, VOCAB)])
DOCUMENTS = [[BOS, *RNG.integers(3, VOCAB, size).tolist(), EOS] for size in (14, 12, 9, 8, 7, 6, 5, 4, 3)]
SCORED = [[at >= 3 for at in range(len(ids))] for ids in DOCUMENTS]
TEXT, CHATS = pack(DOCUMENTS, LENGTH), pack(DOCUMENTS, LENGTH, SCORED)
STREAM = np.concatenate(DOCUMENTS)


def causal(query, key):
    return key <= query


def attend(x, allowed):
    scores = np.exp(np.where(allowed, x @ x.swapaxes(-1, -2) / 8, -1e9))
    return x + scores / (scores.sum(-1, keepdims=True) + 1e-30) @ x


def model(batch, reads=causal, segments=lambda batch: batch.segment_ids, after=lambda x: x, places=PLACES):
    time, ids = np.arange(batch.inputs.shape[1]), segments(batch)
    allowed = reads(time[:, None], time) & (ids[:, :, None] == ids[:, None])
    return after(attend(EMBEDDING[batch.inputs] + places[batch.positions], allowed)) @ HEAD


def planted(**changes):
    return functools.partial(model, **changes)


def losses(logits, labels):
    return np.log(np.exp(logits).sum(-1)) - np.take_along_axis(logits, labels[..., None].clip(0), -1)[..., 0]


def loss(batch):
    return (losses(model(batch), batch.labels) * batch.weights).sum(), batch.weights.sum()


def shifting_loss(batch):
    return (losses(model(batch)[:, :-1], batch.labels[:, 1:]) * batch.weights[:, 1:]).sum()


def one_long_row(batch):
    x = EMBEDDING[batch.inputs].reshape(-1, 8)
    segments = batch.segment_ids.ravel()
    allowed = np.tri(len(x), dtype=bool) & (segments[:, None] == segments)
    return attend(x, allowed).reshape(*batch.inputs.shape, 8)


def examine(batch=TEXT, model=model, **known):
    return check(Pipeline(batch, model, **{"documents": DOCUMENTS} | known))


def statuses(checkup):
    return {finding.name: finding.status for finding in checkup.findings}


REAL = TEXT.segment_ids != 0
INSIDE = TEXT.weights * (TEXT.segment_ids == np.roll(TEXT.segment_ids, -1, 1))
UNBROKEN = windows(STREAM, np.ones_like(STREAM), LENGTH)
WRAPPED = windows(STREAM, np.cumsum(STREAM == BOS), 12)
TIME = np.arange(LENGTH)

PLANTED = {
    "labels are the inputs": ("shift", "copy", {"batch": TEXT._replace(labels=TEXT.inputs, weights=INSIDE)}),
    "labels are shifted twice": (
        "shift",
        "twice",
        {"batch": TEXT._replace(labels=np.roll(TEXT.labels, -1, 1), weights=INSIDE)},
    ),
    "labels are shifted backwards": (
        "shift",
        "wrong way",
        {"batch": TEXT._replace(labels=np.roll(TEXT.inputs, 1, 1), weights=INSIDE)},
    ),
    "the loss shifts again": ("shift", "twice", {"batch": CHATS, "loss": shifting_loss}),
    "the last label wraps round": (
        "shift",
        "not what follows",
        {"batch": WRAPPED._replace(labels=np.roll(WRAPPED.inputs, -1, 1))},
    ),
    "no causal mask": ("future", "moved", {"model": planted(reads=lambda query, key: True)}),
    "the mask is off by one": ("future", "moved", {"model": planted(reads=lambda q, k: k <= q + 1)}),
    "the mask is transposed": ("future", "moved", {"model": planted(reads=lambda q, k: k >= q)}),
    "blocks see all of themselves": (
        "future",
        "moved",
        {"model": planted(reads=lambda q, k: k // 4 <= q // 4)},
    ),
    "a faint leak outside attention": (
        "future",
        "moved",
        {"model": planted(after=lambda x: x + 1e-3 * np.pad(x[:, 1:], ((0, 0), (0, 1), (0, 0))))},
    ),
    "the model ignores segments": (
        "boundary",
        "earlier documents",
        {"model": planted(segments=lambda batch: np.ones_like(batch.inputs))},
    ),
    "only neighbours are kept apart": (
        "boundary",
        "earlier documents",
        {"model": planted(segments=lambda batch: batch.segment_ids % 2)},
    ),
    "a convolution crosses": (
        "boundary",
        "earlier documents",
        {"model": planted(after=lambda x: x + np.pad(x[:, :-1], ((0, 0), (1, 0), (0, 0))))},
    ),
    "a row is one segment": ("boundary", "earlier documents", {"batch": UNBROKEN}),
    "a row is one segment, by its end token": (
        "boundary",
        "earlier documents",
        {"batch": UNBROKEN, "documents": None, "end_id": EOS},
    ),
    "a label crosses": (
        "boundary",
        "in the next document",
        {"batch": TEXT._replace(weights=np.maximum(TEXT.weights, TEXT.labels == BOS))},
    ),
    "positions run on": (
        "boundary",
        "Positions",
        {"batch": TEXT._replace(positions=np.broadcast_to(TIME, REAL.shape))},
    ),
    "padding has weight": ("scoring", "padding", {"batch": TEXT._replace(weights=TEXT.weights + ~REAL)}),
    "the first padding is a label": (
        "scoring",
        "padding",
        {"batch": TEXT._replace(weights=TEXT.weights + REAL * (TEXT.labels == PAD))},
    ),
    "prompts have weight": ("scoring", "prompt", {"scored": SCORED}),
    "the prompt's mask is off by one": (
        "scoring",
        "prompt",
        {"batch": pack(DOCUMENTS, LENGTH, [[*flags[1:], True] for flags in SCORED]), "scored": SCORED},
    ),
    "the loss masks only document ends": (
        "scoring",
        "ignores the weights",
        {
            "batch": CHATS,
            "scored": SCORED,
            "loss": lambda batch: losses(model(batch), batch.labels)[batch.inputs != EOS].mean(),
        },
    ),
    "a batch norm": ("rows", "other rows", {"model": planted(after=lambda x: x - x.mean(0))}),
    "rows are flattened into one": ("rows", "other rows", {"model": one_long_row}),
    "one row reads one other": (
        "rows",
        "row 1",
        {"model": planted(after=lambda x: x + (np.arange(len(x)) == 1)[:, None, None] * x[3])},
    ),
}


@pytest.mark.parametrize("way", PLANTED)
def test_a_planted_mistake_is_named_and_no_other(way):
    name, words, arguments = PLANTED[way]
    checkup = examine(**arguments)
    assert checkup.mistakes == [name] and not checkup
    (finding,) = (finding for finding in checkup.findings if finding.name == name)
    assert words in finding.evidence and finding.remedy in str(checkup)


def test_all_five_at_once_are_all_named():
    batch = TEXT._replace(labels=TEXT.inputs, weights=np.ones(REAL.shape))
    broken = planted(after=lambda x: x - x.mean())
    assert examine(batch, broken).mistakes == ["shift", "future", "boundary", "scoring", "rows"]


CORRECT = {
    "packed text": {},
    "packed chats with their loss": {"batch": CHATS, "scored": SCORED, "loss": loss},
    "segments alone": {"documents": None},
    "marker tokens alone": {"documents": None, "end_id": EOS, "pad_id": PAD},
    "a sliding window": {"model": planted(reads=lambda q, k: (k <= q) & (k > q - 3))},
    "boundaries found by token": {"model": planted(segments=lambda batch: np.cumsum(batch.inputs == BOS, 1))},
    "positions that run on and do not matter": {
        "batch": TEXT._replace(positions=np.broadcast_to(TIME, REAL.shape)),
        "model": planted(places=0 * PLACES),
    },
    "a loss that shifts unshifted labels": {
        "batch": CHATS._replace(labels=CHATS.inputs, weights=np.pad(CHATS.weights[:, :-1], ((0, 0), (1, 0)))),
        "scored": SCORED,
        "loss": shifting_loss,
    },
}


@pytest.mark.parametrize("way", CORRECT)
def test_a_correct_pipeline_passes_all_five(way):
    assert set(statuses(examine(**CORRECT[way])).values()) == {"passed"}


@given(
    bodies=st.lists(st.lists(st.sampled_from([0, 3, 4]), min_size=1, max_size=30), min_size=3, max_size=9),
    start=st.sampled_from([BOS, EOS]),
    layout=st.sampled_from(["windows", "packed", "buckets", "chats"]),
    isolate=st.booleans(),
    seed=st.integers(0, 99),
)
@example(  # a row ends in a single input from the middle of a document
    bodies=[[3, 3, 0, 0, 4], [3], [0, 0, 0, 3, 0, 3, 0, 4], [0, 0, 3, 4, 4, 3, 4, 3, 3, 0, 4]],
    start=BOS,
    layout="packed",
    isolate=False,
    seed=77,
)
@pytest.mark.slow
def test_no_layout_raises_a_false_alarm_on_repetitive_text_that_holds_the_pad_id(
    bodies, start, layout, isolate, seed
):
    documents = [[start, *body, 5, EOS] for body in bodies]
    scored = [[at > (seed + n) % len(ids) // 2 for at in range(len(ids))] for n, ids in enumerate(documents)]
    layout, length, scored = ("packed", 40, scored) if layout == "chats" else (layout, 7 + seed % 9, None)
    source = {"text": TokenizedDocuments.from_lists(documents, scored)}
    batch = Mixture(source, DataConfig(layout=layout, isolate=isolate), length, 5, seed)[0]
    checkup = examine(batch, documents=documents, scored=scored, isolate=isolate, loss=loss)
    assert checkup.passed, str(checkup)


def test_documents_that_are_meant_to_read_each_other_are_no_mistake():
    checkup = examine(UNBROKEN, isolate=False)
    assert checkup.passed and statuses(checkup)["boundary"] == "chosen"
    assert "data.isolate=false" in str(checkup)


def test_what_a_batch_cannot_show_is_untested_not_passed():
    found = statuses(examine(pack(DOCUMENTS[:1], len(DOCUMENTS[0]) - 1)))
    assert [name for name in found if found[name] == "untested"] == ["boundary", "scoring", "rows"]
    assert "taken on trust" in str(examine(UNBROKEN, documents=None))


def padded(side, pad_id):
    """As a collator for transformers makes it."""

    def pad(ids, filler):
        padding = [filler] * (LENGTH - len(ids))
        return padding + ids if side == "left" else ids + padding

    return {
        "input_ids": np.array([pad(ids[:-1], pad_id) for ids in DOCUMENTS]),
        "labels": np.array([pad(ids[1:], -100) for ids in DOCUMENTS]),
        "attention_mask": np.array([pad([1] * len(ids[1:]), 0) for ids in DOCUMENTS]),
    }


def dict_model(batch, masks_padding=True):
    keys = batch["attention_mask"][:, None] == 1 if masks_padding else True
    return attend(EMBEDDING[batch["input_ids"]], np.tri(LENGTH, dtype=bool) & keys)


@pytest.mark.parametrize("known", [{}, {"documents": None, "end_id": EOS, "pad_id": EOS}])
@pytest.mark.parametrize("side", ["left", "right"])
def test_a_dict_padded_with_the_end_token(side, known):
    batch = padded(side, EOS)
    assert examine(batch, dict_model, **known).passed
    unmasked = functools.partial(dict_model, masks_padding=False)
    assert examine(batch, unmasked, **known).mistakes == (["boundary"] if side == "left" else [])
    scored = {"input_ids": batch["input_ids"], "labels": np.where(batch["labels"] < 0, EOS, batch["labels"])}
    assert "scoring" in examine(scored, unmasked, **known).mistakes


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"batch": (TEXT.inputs, TEXT.labels)}, "is a tuple"),
        ({"batch": {"inputs": TEXT.inputs}}, "no labels"),
        ({"batch": TEXT._replace(labels=TEXT.labels[:, 1:])}, "labels has the shape"),
        ({"model": lambda batch: model(batch)[:, -1]}, "every position"),
        ({"model": lambda batch: model(TEXT)}, "does not depend"),
        ({"model": lambda batch: model(batch) * np.nan}, "not finite"),
        ({"model": lambda batch: model(batch) * RNG.random()}, "dropout"),
        ({"model": None}, "no model"),
        ({"documents": [ids[1:-1] for ids in DOCUMENTS]}, "start and end tokens"),
        ({"scored": SCORED[1:]}, "one flag"),
    ],
)
def test_a_pipeline_that_cannot_be_judged_is_refused(arguments, cause):
    with pytest.raises(UserError, match=cause):
        examine(**arguments)
