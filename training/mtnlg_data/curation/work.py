"""The datatrove step that every executor runs: one task's items of one phase."""

from __future__ import annotations

import os
import traceback
from collections.abc import Sequence

from datatrove.pipeline.base import PipelineStep
from loguru import logger

from mtnlg.errors import MtnlgError
from mtnlg.utils.files import atomic_write
from mtnlg.utils.os_errors import explain, naming
from mtnlg_data.curation.job import Job
from mtnlg_data.curation.phases import PHASES
from mtnlg_data.curation.shards import write_json

logger.disable("datatrove")  # It prints several lines for each task, and a traceback for a user's error.


class PhaseStep(PipelineStep):
    type = "mtnlg"

    def __init__(self, job: Job, phase: str, items: Sequence[int]) -> None:
        self.job, self.name, self.items = job, phase, items
        super().__init__()

    def run(self, data: None, rank: int = 0, world_size: int = 1) -> None:
        """A failure goes in a file, since neither Ray's executor nor Slurm hands it back."""
        job = self.job
        os.environ["TOKENIZERS_PARALLELISM"] = "false"  # A task has one core.
        for item in self.items[rank::world_size]:
            # Earlier items still run, so that the same error is reported with any number of workers.
            if (failures := job.failures()) and int(failures[0].stem) < item:
                return
            try:
                os.chdir(job.plan["working_folder"])
                with naming(job.folder):
                    write_json(job.file(self.name, item, "json"), PHASES[self.name](job, item))
            except Exception as error:
                message = explain(error) if isinstance(error, MtnlgError | OSError) else traceback.format_exc()
                with atomic_write(job.file("failures", item, "txt")) as file:
                    file.write(message.encode(errors="backslashreplace"))
                return
