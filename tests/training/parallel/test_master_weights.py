import torch

from mtnlg_train.parallel.master_weights import SplitMaster


def test_every_bit_comes_back_and_the_working_weight_is_the_nearest():
    bits = torch.randint(-(2**31), 2**31, (100_000,), generator=torch.Generator().manual_seed(1)).int()
    bits[:6] = torch.tensor([0, -(2**31), 2**31 - 1, -1, 0x3F808000, 0x3F818000])  # Zeros, NaNs and ties.
    values, working = bits.view(torch.float32), torch.zeros(len(bits), dtype=torch.bfloat16)
    master = SplitMaster(working)
    master[:777], master[777:] = values[:777], values[777:]
    assert torch.equal(master[:].view(torch.int32), bits)
    plain = values.isfinite() & (bits & 0xFFFF != 0x8000)
    assert torch.equal(working[plain], values[plain].bfloat16())
    assert working[4:6].tolist() == [1 + 2**-7, 1 + 2**-6]
