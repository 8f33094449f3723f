"""The block tables on the device. They stay there from step to step, and only new entries are sent."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch

from mtnlg.utils.transfers import upload


class DeviceBlockTables:
    """Each table has a row of `width` blocks in each group. A new table takes the row that was used longest ago."""

    def __init__(self, groups: int, rows: int, width: int, device: torch.device) -> None:
        self._groups, self._width = groups, width
        self._flat = torch.zeros(groups * rows * width, dtype=torch.int64, device=device)
        self.on_device = self._flat.view(groups, -1)
        self.on_host = np.zeros((groups, rows * width), np.int32)
        self._tables: list[Sequence[int] | None] = [None] * rows  # Held, so that no other table gets their ids.
        self._row_of: dict[int, int] = {}
        self._sizes, self._last_used, self._step = np.zeros(rows, np.int64), np.zeros(rows, np.int64), 0

    def update(self, tables: Sequence[Sequence[int]], needed: np.ndarray) -> np.ndarray:
        """Queue the copy of what is new among each table's `needed` first blocks. Gives where each one's row starts."""
        self._step += 1
        found = list(map(self._row_of.get, map(id, tables)))
        if None in found:
            self._last_used[[row for row in found if row is not None]] = self._step
            found = [self._row_for(table) for table in tables]
        rows, sizes = np.array(found, np.int64), needed * self._groups
        self._last_used[rows] = self._step
        places: list[int] = []
        blocks: list[int] = []
        grown = np.flatnonzero(sizes > self._sizes[rows])
        for index, row, size in zip(grown.tolist(), rows[grown].tolist(), sizes[grown].tolist(), strict=True):
            if size > len(tables[index]):
                raise ValueError("A sequence has too few KV blocks.")
            if size > (sent := self._sizes.item(row)):  # One table may serve two chunks of a step.
                first = row * self._width * self._groups
                places += range(first + sent, first + size)
                blocks += tables[index][sent:size]
                self._sizes[row] = size
        if blocks:
            self._send(np.array([places, blocks], np.int64))
        return rows * self._width

    def _row_for(self, table: Sequence[int]) -> int:
        if id(table) not in self._row_of:
            row = int(self._last_used.argmin())
            if self._last_used[row] == self._step:
                raise ValueError(f"A step has more than {len(self._tables)} sequences.")
            self._row_of.pop(id(self._tables[row]), None)
            self._tables[row], self._row_of[id(table)] = table, row
            self._sizes[row], self._last_used[row] = 0, self._step
        return self._row_of[id(table)]

    def _send(self, changes: np.ndarray) -> None:
        """`changes` has the entries' places, with the groups interleaved, and then their blocks."""
        columns, groups = np.divmod(changes[0], self._groups)
        self.on_host[groups, columns] = changes[1]
        changes[0] = groups * self.on_host.shape[1] + columns
        self._flat.index_copy_(0, *upload(torch.from_numpy(changes), self._flat.device).unbind())
