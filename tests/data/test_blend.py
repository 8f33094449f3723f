import json
import random
from pathlib import Path

import numpy as np
import pytest

from mtnlg.errors import MtnlgError
from mtnlg_data.blend import Blend, SampleId
from mtnlg_data.gpt_dataset import HoldOut, Source
from mtnlg_data.indexed_dataset import DatasetWriter
from mtnlg_data.permutation import permuted

CONTEXT = 4


@pytest.fixture
def prefixes(tmp_path: Path) -> list[Path]:
    """Three datasets of 40 windows, whose tokens count up from 0, 1000 and 2000."""
    for number in range(3):
        with DatasetWriter(tmp_path / str(number), "", 3000, eos_id=1000 * number + 160) as writer:
            writer.extend(range(1000 * number, 1000 * number + 161))
            writer.index_documents([161])
    return [tmp_path / str(number) for number in range(3)]


def blend(sources: list[Path], weights: list[float], seed: int = 1, held_out: float = 0) -> Blend:
    return Blend(sources, weights, CONTEXT, seed, held_out)


def windows(samples: list[SampleId], source: int = 0) -> list[int]:
    return [sample.window for sample in samples if sample.source == source]


def test_a_permutation_has_each_item_once() -> None:
    for size in [*range(1, 70), 1023, 1024, 1025]:
        assert sorted(permuted(position, size, f"key {size}") for position in range(size)) == list(range(size))


def test_a_permutation_is_unbiased() -> None:
    counts = np.bincount([permuted(3, 10, str(key)) for key in range(5000)])
    assert np.abs(counts - 500).max() < 80


def test_the_order_that_saved_runs_rely_on(prefixes: list[Path]) -> None:
    assert windows(blend(prefixes[:1], [1]).next_batch(8)) == [3, 6, 39, 13, 17, 11, 29, 14]


def test_windows_overlap_by_one_token(prefixes: list[Path]) -> None:
    tokens = blend(prefixes, [1, 1, 1]).tokens([SampleId(0, 0), SampleId(0, 1), SampleId(2, 39)])
    assert tokens.dtype == np.int64
    assert tokens.tolist() == [[0, 1, 2, 3, 4], [4, 5, 6, 7, 8], [2156, 2157, 2158, 2159, 2160]]


def test_each_epoch_has_every_training_window_in_a_new_order(prefixes: list[Path]) -> None:
    stream = blend(prefixes[:1], [1], held_out=0.25)
    first, second = windows(stream.next_batch(30)), windows(stream.next_batch(30))
    assert first != second
    assert sorted(first) == sorted(second) == list(range(30))
    assert sorted(windows(stream.validation(100))) == list(range(30, 40))
    other_seed = blend(prefixes[:1], [1], seed=2, held_out=0.25)
    assert windows(other_seed.next_batch(30)) != first
    assert other_seed.validation(5) == stream.validation(100)[:5]


@pytest.mark.parametrize("fraction", [0.01, 0.07, 1 / 3, 0.5, 0.9])
def test_a_hold_out_is_spread_and_appending_leaves_it_in_place(fraction: float) -> None:
    earlier: list[int] = []
    for size in (2, 3, 57, 100, 199, 992, 1000):
        split = HoldOut(size, fraction, spread=True)
        items = [split.item(number) for number in range(size)]
        assert sorted(items) == list(range(size))
        held = items[split.training :]
        assert np.diff([0, *held, size]).max() <= 2 / fraction + 1
        assert held[: len(earlier)] == earlier
        earlier = held if size * fraction >= 1 else []
    assert [HoldOut(1000, 0.01, spread=True).item(number) for number in (990, 991, 999)] == [33, 164, 976]


def test_held_out_text_is_never_a_training_target(prefixes: list[Path]) -> None:
    stream = blend(prefixes[:1], [1], held_out=0.25)
    held, trained = (stream.tokens(samples)[:, 1:] for samples in (stream.validation(), stream.next_batch(30)))
    assert sorted([*held.flat, *trained.flat]) == list(range(1, 161))
    assert sorted(held[:, 0] // 16) == list(range(10))


def test_an_epoch_of_600_sources_weighed_by_size_has_every_sample_once() -> None:
    sources = [Source() for _ in range(600)]
    for number, source in enumerate(sources):
        source.identity, source.training_windows, source.validation_windows = str(number), 1 + number % 7, 1
    sizes = [source.training_windows for source in sources]
    stream = Blend(sources, sizes, CONTEXT, 1, 0.1)
    assert len({sample[:2] for sample in stream.next_batch(sum(sizes))}) == sum(sizes)
    assert len(set(stream.validation())) == 600


def test_weights_are_followed_exactly(prefixes: list[Path]) -> None:
    stream = blend(prefixes, [0.7, 0, 0.3], held_out=0.25)
    for _ in range(50):
        assert np.bincount([sample.source for sample in stream.next_batch(10)]).tolist() == [7, 0, 3]
    assert np.bincount([sample.source for sample in stream.validation(10)]).tolist() == [7, 0, 3]
    assert len(set(stream.validation(100))) == len(stream.validation(100)) == 20


def test_neither_batch_size_nor_resuming_changes_the_order(prefixes: list[Path]) -> None:
    rng, weights = random.Random(1), [0.5, 1 / 3, 2]
    samples, state = [], blend(prefixes, weights).state()
    for _ in range(40):
        resumed = blend(prefixes, weights)
        resumed.restore(json.loads(json.dumps(state)))
        samples += resumed.next_batch(rng.randrange(12))
        state = resumed.state()
    assert samples == blend(prefixes, weights).next_batch(len(samples))


def test_each_source_carries_on_when_the_mix_changes(prefixes: list[Path]) -> None:
    a, b, c = prefixes
    seen: dict[Path, list[int]] = {a: [], b: [], c: []}
    state = blend([a, b], [1, 1]).state()
    for mix in [{a: 1, b: 1}, {a: 2, b: 1}, {c: 1, b: 1}, {b: 1, c: 1, a: 3}]:
        stream = blend(list(mix), list(mix.values()))
        stream.restore(state)
        for sample in stream.next_batch(25):
            seen[list(mix)[sample.source]].append(sample.window)
        state = stream.state()
    for source, order in seen.items():
        assert order and order == windows(blend([source], [1]).next_batch(len(order)))


def test_errors_are_explained(prefixes: list[Path]) -> None:
    with pytest.raises(MtnlgError, match=r"161 tokens.*needs 162"):
        Blend(prefixes[:1], [1], 161, 1, 0)
    with pytest.raises(MtnlgError, match="needs 201 for one training and one validation"):
        Blend(prefixes[:1], [1], 100, 1, 0.1)
    with pytest.raises(MtnlgError, match="token id 1000, outside the vocabulary of 1000"):
        Blend(prefixes[1:2], [1], CONTEXT, 1, 0, vocab_size=1000).tokens([SampleId(0, 0)])
    with pytest.raises(MtnlgError, match="same tokens"):
        blend([prefixes[0]] * 2, [1, 1])
    with pytest.raises(MtnlgError, match="saved with seed 1"):
        blend(prefixes[:1], [1], seed=2).restore(blend(prefixes[:1], [1]).state())
    for weight in (0, -1, float("nan"), float("inf")):
        with pytest.raises(MtnlgError, match="weight"):
            blend(prefixes[:1], [weight])


@pytest.mark.parametrize("weights", [[1, 1, 1], [0.7, 0, 0.3], [14.336, 19.336, 0.208]])
def test_skipping_equals_sampling_and_costs_little(prefixes: list[Path], weights: list[float]) -> None:
    drawn, skipped = blend(prefixes, weights), blend(prefixes, weights)
    for count in (0, 1, 7, 9000):
        drawn.next_batch(count)
        skipped.skip(count)
        assert skipped.state() == drawn.state()
    skipped.skip(10**15)
    positions = np.array(list(skipped.state()["positions"].values()))
    assert positions.sum() == 10**15 + 9008
    assert np.abs(positions - positions.sum() * (np.array(weights) / sum(weights))).max() < 2


def test_every_visit_to_a_sample_has_its_own_key(prefixes: list[Path]) -> None:
    def keys(sources: list[Path], seed: int) -> set[int]:
        stream = blend(sources, [1, 1], seed, held_out=0.25)
        return {stream.key(sample) for sample in stream.next_batch(200) + stream.validation()}

    assert len(keys(prefixes[:2], 1)) == 220  # Over three epochs.
    assert keys(prefixes[:2], 1) == keys(prefixes[1::-1], 1)
    assert not keys(prefixes[:2], 1) & keys(prefixes[:2], 2)


def test_documents_follow_the_index_and_not_the_end_tokens(tmp_path: Path) -> None:
    lengths = [1, 3, 4, 1, 1, 9, 2, 4]
    with DatasetWriter(tmp_path / "set", "", 10, eos_id=0) as writer:
        writer.extend([0] * sum(lengths))
        writer.index_documents(lengths)
    expected = np.repeat(range(len(lengths)), lengths)[:24].reshape(6, CONTEXT)
    stream = blend([tmp_path / "set"], [1])
    assert (stream.rows([SampleId(0, window) for window in range(6)]).documents == expected - expected[:, :1]).all()
    assert stream.rows([]).documents.shape == (0, CONTEXT)
