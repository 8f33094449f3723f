"""Runs a phase as a Slurm job array. As a program, it is one task of that array."""

from __future__ import annotations

import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from datatrove.executor import SlurmPipelineExecutor

from mtnlg.errors import MtnlgError
from mtnlg.utils.files import read_json_object, user_path
from mtnlg_data.curation.config import Config
from mtnlg_data.curation.executors.local import Runner
from mtnlg_data.curation.job import Job
from mtnlg_data.curation.shards import write_json
from mtnlg_data.curation.work import PhaseStep

_DEFAULT_TASKS = 100


@contextmanager
def slurm_runner(config: Config) -> Iterator[Runner]:
    if not shutil.which("sbatch"):
        raise MtnlgError("The Slurm executor needs sbatch on the PATH. Run on a login node, or pass --executor local.")
    if "\n" in str(user_path(config.out).resolve()):  # The rest of an #SBATCH line would run as a command.
        raise MtnlgError("Slurm cannot log to a path with a line break in it. Choose another --out.")

    def run(work: PhaseStep, logs: Path) -> None:
        _Executor(
            [work],
            min(len(work.items), config.workers or _DEFAULT_TASKS),
            config.slurm.time,
            config.slurm.partition,
            mem_per_cpu_gb=config.slurm.memory_gb,
            job_name=f"mtnlg-{work.name}-{logs.name}",
            qos=None,
            sbatch_args=config.slurm.options,
            logging_dir=str(logs),
        ).launch_job()

    yield run


class _Executor(SlurmPipelineExecutor):
    def launch_job(self) -> None:
        """datatrove's script, but its tasks read JSON where datatrove's would load a pickle. It waits for them."""
        (work,), logs = self.pipeline, Path(self.logging_dir.path)
        spec, script = logs / "tasks.json", logs / "job.sbatch"
        write_json(spec, {"job": str(work.job.folder), "phase": work.name, "items": work.items, "tasks": self.tasks})
        given = {key: value for key, value in self.get_sbatch_args(self.tasks).items() if value is not None}
        options = {key: value and shlex.quote(str(value)) for key, value in given.items()}
        command = shlex.join([sys.executable, "-P", "-m", __name__, str(spec)])
        script.write_text(self.get_launch_file_contents(options, command), encoding="utf-8")
        try:
            ended = subprocess.run(["sbatch", "--wait", "--parsable", script], capture_output=True, text=True)
        except KeyboardInterrupt:
            subprocess.run(["scancel", f"--name={self.job_name}"])
            raise
        if ended.returncode and not ended.stdout.strip():
            raise MtnlgError(f"Slurm refused {script}: {ended.stderr.strip()}")


if __name__ == "__main__":
    given = read_json_object(Path(sys.argv[1]))
    task = PhaseStep(Job(Path(given["job"])), given["phase"], given["items"])
    task.run(None, int(os.environ["SLURM_ARRAY_TASK_ID"]), given["tasks"])
