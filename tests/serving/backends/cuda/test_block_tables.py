import numpy as np
import pytest
import torch

from mtnlg_serve.backends.cuda import block_tables


def test_only_new_blocks_are_sent_and_a_new_table_takes_the_row_of_the_oldest(monkeypatch):
    sent = []
    monkeypatch.setattr(block_tables, "upload", lambda changes, device: sent.append(changes[1].tolist()) or changes)
    kept = block_tables.DeviceBlockTables(groups=2, rows=2, width=3, device=torch.device("cpu"))

    def step(*tables):
        sent.clear()
        starts = kept.update(tables, np.array([len(table) // 2 for table in tables]))
        for table, start in zip(tables, starts, strict=True):
            assert kept.on_device[:, start : start + len(table) // 2].T.flatten().tolist() == table
        return sent

    first, second, third = [1, 2], [3, 4, 5, 6], [7, 8]
    assert step(first, second) == [[1, 2, 3, 4, 5, 6]]
    assert step(second, first) == []
    first += [9, 10]
    assert step(first) == [[9, 10]]
    assert step(third, first) == [[7, 8]]
    assert step(second, third) == [second]
    with pytest.raises(ValueError, match="more than 2 sequences"):
        step(first, second, third)
