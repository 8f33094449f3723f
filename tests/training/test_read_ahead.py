"""Reading ahead gives the very samples, and leaves the very position, that reading in time would."""

import pytest
import torch

from mtnlg.errors import MtnlgError
from mtnlg_data.blend import Blend
from mtnlg_train.layers.microbatch import read_samples
from mtnlg_train.read_ahead import ReadAhead


def second_of_three(samples):
    return samples[1::3]


@pytest.mark.parametrize("turns", [0, 1, 9])
@pytest.mark.parametrize(("size", "skipped"), [(13, 0), (8, 0), (13, 2)], ids=["right", "other size", "moved"])
def test_a_guess_changes_nothing(shop, monkeypatch, turns, size, skipped):
    blend, plain = shop.blend(), shop.blend()
    ahead = ReadAhead(blend, 13, 6, second_of_three)
    for _ in range(turns):
        ahead.read_some()
    assert blend.state() == plain.state()
    blend.skip(skipped)
    plain.skip(skipped)
    expected = read_samples(plain, second_of_three(plain.next_batch(size)))
    if (turns, size, skipped) == (9, 13, 0):
        monkeypatch.delattr(Blend, "rows")  # Nothing is left to read.
    torch.testing.assert_close(vars(ahead.take(blend, size)), vars(expected))
    assert (blend.state(), blend.next_batch(5)) == (plain.state(), plain.next_batch(5))


def test_bad_data_fails_its_own_step(shop):
    blend = shop.blend()
    blend._vocab_size = 1
    ahead = ReadAhead(blend, 6, 3, second_of_three)
    ahead.read_some()
    with pytest.raises(MtnlgError, match="vocabulary"):
        ahead.take(blend, 6)
