import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxlm.data import pack, pad, shift, windows
from jaxlm.data.layouts import Windows
from jaxlm.errors import UserError
from jaxlm.model import Mask

BOS, EOS, ME, LIKE, CAT, FISH = range(1, 7)
STREAM = np.array([BOS, ME, LIKE, CAT, EOS, BOS, CAT, LIKE, FISH, EOS])
OWNERS = np.repeat([1, 2], 5)

lengths = st.lists(st.integers(1, 25), min_size=1, max_size=12)


def numbered(sizes):
    """Documents in which every token is distinct, so that a label tells where it came from."""
    return [part.tolist() for part in np.split(np.arange(1, sum(sizes) + 1), np.cumsum(sizes)[:-1])]


def scored_pairs(batch):
    scored = batch.weights > 0
    return sorted(zip(batch.inputs[scored].tolist(), batch.labels[scored].tolist(), strict=True))


def true_pairs(documents):
    return sorted((ids[i], ids[i + 1]) for ids in documents for i in range(len(ids) - 1))


def test_windows_shift_and_keep_documents_apart():
    batch = windows(STREAM, OWNERS, 4)
    assert batch.inputs[:2].tolist() == [[BOS, ME, LIKE, CAT], [EOS, BOS, CAT, LIKE]]
    assert batch.labels[:2].tolist() == [[ME, LIKE, CAT, EOS], [BOS, CAT, LIKE, FISH]]
    assert batch.positions[1].tolist() == [0, 0, 1, 2]
    assert batch.segment_ids[1].tolist() == [1, 2, 2, 2]
    assert batch.weights[1].tolist() == [0, 1, 1, 1]


def test_the_tail_is_padded_and_not_lost():
    batch = windows(STREAM, OWNERS, 4)
    assert (batch.inputs[2, 0], batch.labels[2, 0]) == (FISH, EOS)
    assert batch.weights[2].tolist() == [1, 0, 0, 0]


def test_windows_are_the_same_under_jit():
    compiled = jax.jit(windows, static_argnums=(2, 3))(jnp.array(STREAM), jnp.array(OWNERS), 4, 3)
    for found, expected in zip(compiled, windows(STREAM, OWNERS, 4, 3), strict=True):
        np.testing.assert_array_equal(found, expected)


def test_a_prompt_is_read_but_only_its_answer_is_scored():
    batch = pack([[BOS, ME, LIKE, CAT, EOS]], 4, scored=[[False, False, False, True, True]])
    assert batch.segment_ids.tolist() == [[1, 1, 1, 1]]
    assert batch.labels[batch.weights > 0].tolist() == [CAT, EOS]


def test_packed_documents_restart_positions_and_share_no_target():
    batch = pack([[5, 6, 7], [8, 9]], 5)
    assert batch.positions.tolist() == [[0, 1, 2, 0, 1]]
    assert scored_pairs(batch) == [(5, 6), (6, 7), (8, 9)]


def test_token_values_never_decide_what_is_scored():
    batch = shift(np.array([[5, 0, 6, EOS, EOS, EOS]]), np.array([[1, 1, 1, 1, 0, 0]]))
    assert batch.labels[batch.weights > 0].tolist() == [0, 6, EOS]


def test_documents_longer_than_a_row_lose_no_token():
    documents = numbered([11, 3, 2])
    assert scored_pairs(pack(documents, 5)) == true_pairs(documents)


@given(lengths, st.integers(1, 9), st.data())
def test_windows_of_any_stride_score_true_next_tokens_and_miss_none(sizes, length, data):
    stride, documents = data.draw(st.integers(1, length)), numbered(sizes)
    owners = np.repeat(np.arange(len(sizes)) + 1, sizes)
    batch = windows(np.concatenate(documents), owners, length, stride)
    assert sorted(set(scored_pairs(batch))) == true_pairs(documents)
    assert stride < length or scored_pairs(batch) == true_pairs(documents)
    assert Windows(sum(sizes), length, stride).inputs == np.count_nonzero(batch.segment_ids)


@given(lengths, st.integers(1, 16))
def test_packing_scores_each_label_once_and_cuts_only_what_cannot_fit(sizes, length):
    documents = numbered(sizes)
    batch = pack(documents, length)
    assert scored_pairs(batch) == true_pairs(documents)
    for ids in documents:
        if 1 < len(ids) <= length + 1:
            assert np.isin(batch.inputs, ids[:-1]).any(axis=1).sum() == 1


@given(st.lists(st.integers(0, 3), min_size=9, max_size=9), st.sampled_from([None, 1, 3]))
def test_masks_and_positions_match_a_plain_loop(owners, window):
    batch = shift(np.arange(9)[None], np.array([owners]))
    reads = np.asarray(Mask(batch.segment_ids, window=window).dense(8))[0]
    for query in (place for place in range(8) if owners[place]):
        own = [key for key in range(query + 1) if set(owners[key : query + 1]) == {owners[query]}]
        assert np.flatnonzero(reads[query]).tolist() == own[-(window or 8) :]
        assert batch.positions[0, query] == len(own) - 1
        assert batch.weights[0, query] == (owners[query + 1] == owners[query])


def test_pack_keeps_real_weights_and_says_where_each_document_went():
    documents, weights = [[8, 9], [1, 2, 3, 4, 5], [5, 6, 7]], [[0, -1.5], [1] * 5, [0, 0.5, 2]]
    batch, places = pack(documents, 5, weights, return_places=True)
    assert places.tolist() == [[1, 1, 1, 1, 1], [2, 2, 2, 0, 0]]
    for index in range(3):
        mine = (places == index) & (batch.weights != 0)
        assert batch.labels[mine].tolist() == documents[index][1:]
        assert batch.weights[mine].tolist() == weights[index][1:]


def test_pad_gives_each_document_its_own_sequence_in_order():
    batch = pad([[8, 9], [], [5, 6, 7]], 2, [[0, -1.5], [], [0, 0, 2]])
    assert batch.weights.tolist() == [[-1.5, 0], [0, 0], [0, 2]]
    assert batch.inputs[2].tolist() == [5, 6]
    with pytest.raises(UserError, match="has 4 tokens"):
        pad([[1, 2, 3, 4]], 2)
