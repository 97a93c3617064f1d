from dataclasses import replace

import numpy as np
import pytest

from jaxlm.data import DataConfig, pack
from jaxlm.data.documents import TokenizedDocuments
from jaxlm.data.mixture import Mixture
from jaxlm.data.sources import single_pass
from jaxlm.errors import UserError

ENGLISH, CHINESE = 1, 2


def source(id, sizes, bytes_per_token=1):
    documents = TokenizedDocuments.from_lists([[id] * size for size in sizes])
    return replace(documents, text_bytes=bytes_per_token * sum(sizes))


def counting(sizes, first=1):
    ids = np.arange(first, first + sum(sizes))
    return TokenizedDocuments.from_lists(np.split(ids, np.cumsum(sizes)[:-1]))


def chats(sizes):
    return TokenizedDocuments.from_lists(
        [[3] * n for n in sizes], [[False] + [True] * (n - 1) for n in sizes]
    )


TWO = {"eng_Latn": source(ENGLISH, [30] * 90, 4), "zho_Hant": source(CHINESE, [6] * 50, 1)}


@pytest.mark.parametrize("layout", ["windows", "packed", "buckets"])
@pytest.mark.parametrize(
    ("settings", "chinese_share"),
    [
        ({}, 0.1),
        ({"temperature": 2}, 0.25),
        ({"weights": {"en": 1, "zh-TW": 1}}, 0.5),
        ({"weights": {"en": 1, "zh-TW": 1}, "weigh_by": "bytes"}, 0.8),
        ({"weights": {"eng_Latn": 1, "zho_Hant": 0}}, 0),
    ],
)
def test_tokens_are_drawn_in_the_proportions_asked_for_and_reported(layout, settings, chinese_share):
    mixture = Mixture(TWO, DataConfig(layout=layout, **settings), length=32, batch_size=8)
    drawn = np.concatenate([(b := mixture[step]).inputs[b.segment_ids > 0] for step in range(64)])
    assert np.mean(drawn == CHINESE) == pytest.approx(chinese_share, abs=0.015)
    chinese = mixture.shares(64)[1]
    assert chinese.share == pytest.approx(chinese_share)
    assert chinese.epochs == pytest.approx(np.sum(drawn == CHINESE) / 300, rel=0.05)


@pytest.mark.parametrize("layout", ["windows", "packed", "buckets"])
def test_a_batch_depends_on_seed_and_step_alone_and_hosts_take_contiguous_parts(layout):
    split = {"a": counting([9, 40, 3, 17] * 8), "b": counting([5] * 30, first=5000)}
    first, second, other = (Mixture(split, DataConfig(layout=layout), 32, 4, seed) for seed in (0, 0, 1))
    in_order = [first[step] for step in range(70)]
    for step in (69, 3, 40):
        np.testing.assert_array_equal(second[step], in_order[step])
        np.testing.assert_array_equal(
            np.hstack([second.part(step, host, 2) for host in (0, 1)]), in_order[step]
        )
    assert any(not np.array_equal(other[step].inputs, in_order[step].inputs) for step in range(3))


def test_each_epoch_holds_every_row_once_in_a_new_order():
    mixture = Mixture({"a": counting([97])}, DataConfig(), length=8, batch_size=4)
    starts = np.concatenate([mixture[step].inputs[:, 0] for step in range(6)]).reshape(2, 12)
    assert sorted(starts[0]) == sorted(starts[1]) == list(range(1, 97, 8))
    assert starts[0].tolist() != starts[1].tolist()


def test_buckets_pad_less_than_fixed_rows_and_the_share_is_the_true_one():
    sizes = [10, 12, 14, 100] * 32
    shares = {
        layout: Mixture({"a": source(1, sizes)}, DataConfig(layout=layout), 128, 4).real_token_share()
        for layout in ("packed", "buckets")
    }
    assert shares["packed"] > 0.9 > shares["buckets"] > 2 * np.mean(sizes) / 128
    assert shares["buckets"] == pytest.approx(sum(sizes) / (96 * 16 + 32 * 128))


def test_without_isolation_a_row_is_one_document():
    batch = Mixture({"a": source(1, [3] * 11)}, DataConfig(isolate=False), 8, 2)[0]
    assert batch.positions.tolist() == [list(range(8))] * 2
    assert batch.weights.all()


@pytest.mark.parametrize("layout", ["windows", "packed", "buckets"])
def test_a_single_pass_scores_every_label_once(layout):
    split = {"a": counting([11, 3, 2]), "b": counting([20], first=100)}
    config = DataConfig(layout=layout, stride=2 if layout == "windows" else None)
    labels = np.concatenate([b.labels[b.weights > 0] for b in single_pass(split, config, 5, 3)])
    assert sorted(labels) == [*range(2, 12), 13, 14, 16, *range(101, 120)]


def test_chats_longer_than_a_row_are_refused_or_counted():
    with pytest.raises(UserError, match="50 of the 51 chats"):
        Mixture({"a": chats([20] * 50 + [4])}, DataConfig(), 8, 2)
    dropping = DataConfig(drop_long_chats=True)
    assert Mixture({"a": chats([20] * 50 + [4])}, dropping, 8, 2).shares(1)[0].dropped == 50
    with pytest.raises(UserError, match="nothing to train on"):
        Mixture({"a": chats([20] * 50)}, dropping, 8, 2)


def test_weights_must_name_the_sources():
    with pytest.raises(UserError, match="holds eng_Latn, zho_Hant"):
        Mixture(TWO, DataConfig(weights={"en": 1, "fr": 1}), 8, 2)


@pytest.mark.parametrize("weigh_by", ["tokens", "bytes"])
def test_chats_that_are_left_out_count_in_no_share_and_no_epoch(weigh_by):
    split = {"a": chats([8] * 10 + [40] * 10), "b": chats([8] * 10), "c": chats([40])}
    split = {name: replace(each, text_bytes=len(each.tokens)) for name, each in split.items()}
    mixture = Mixture(split, DataConfig(drop_long_chats=True, weigh_by=weigh_by), 8, 2)
    found = [(each.share, each.epochs, each.dropped) for each in mixture.shares(10)]
    np.testing.assert_allclose(found, [(0.5, 1, 10), (0.5, 1, 0), (0, 0, 1)])


@pytest.mark.parametrize("drop", [False, True])
def test_long_text_among_chats_is_split_and_not_taken_for_a_chat(drop):
    mixed = TokenizedDocuments.from_lists([range(1, 21), [21, 22, 23]], [[True] * 20, [False, False, True]])
    batches = single_pass({"a": mixed}, DataConfig(drop_long_chats=drop), 8, 2)
    assert sorted(np.concatenate([b.labels[b.weights > 0] for b in batches])) == [*range(2, 21), 23]


def test_packing_in_memory_never_cuts_a_reply_from_its_prompt():
    with pytest.raises(UserError, match="such as number 1"):
        pack([[1, 2], [1, 2, 3, 4]], 2, scored=[[False, True], [False, False, False, True]])


def test_a_source_is_packed_once_for_each_kind_of_row():
    split, packed = {"en": source(ENGLISH, [3, 5, 4])}, DataConfig(layout="packed")

    def rows(config, length):
        return Mixture(split, config, length, 2).sources[0].layout

    assert rows(packed, 8) is rows(DataConfig(layout="packed", weights={"en": 1}), 8)
    assert [len(rows(packed, 8)), len(rows(packed, 12)), len(rows(DataConfig(layout="buckets"), 8))] == [
        2,
        1,
        3,
    ]
