"""Submits the tasks as a Slurm array, and waits for it. The partition, the time and the account are `sbatch`'s own."""

import hashlib
import math
import shlex
import subprocess
import sys
import time
from typing import Any

from datatrove.executor.slurm import SlurmPipelineExecutor

from bert_recipes.console import say
from bert_recipes.errors import UserError
from bert_recipes.executors.tasks import QuietExecutor, Tasks

_LARGEST_ARRAY = 1000  # Slurm's usual limit.
_LONGEST_PAUSE_SECONDS = 15
_MOST_UNANSWERED = 20


class Runner(QuietExecutor, SlurmPipelineExecutor):
    def __init__(self, tasks: Tasks, workers: int | None) -> None:
        SlurmPipelineExecutor.__init__(
            self,
            [tasks],
            tasks.count,
            time="",
            partition="",
            qos="",
            workers=workers or -1,
            job_name=f"bert-recipes-{hashlib.sha256(bytes(tasks.folder)).hexdigest()[:12]}",
            logging_dir=str(tasks.folder),
            tasks_per_job=math.ceil(tasks.count / _LARGEST_ARRAY),
        )
        self.advice = (
            f"See {self.slurm_logs_folder}. All nodes must see that folder and this Python, "
            "and SBATCH_TIMELIMIT and SBATCH_MEM_PER_CPU can give a task more."
        )

    def get_launch_file_contents(self, sbatch_args: dict[str, Any], run_script: str) -> str:
        """Leaves out the blank settings, and names this Python, which need not be on the PATH."""
        settings = {name: f'"{value}"' for name, value in sbatch_args.items() if value} | {"requeue": ""}
        command = [
            sys.executable,
            "-m",
            "datatrove.tools.launch_pickled_pipeline",
            str(self.step.folder / "executor.pik"),
        ]
        return super().get_launch_file_contents(settings, shlex.join(command))

    def launch_merge_stats(self) -> None:
        """Submits nothing, since the tasks' results have their counts."""

    def _wait(self) -> None:
        pause, unanswered = 0.2, 0
        while True:
            queue = subprocess.run(["squeue", "--noheader", f"--name={self.job_name}"], capture_output=True, text=True)
            unanswered = unanswered + 1 if queue.returncode else 0
            if unanswered == _MOST_UNANSWERED:
                raise UserError(f"squeue fails: {queue.stderr.strip()}. Once it works, run the same command.")
            if not (queue.returncode or queue.stdout.strip()):
                return
            time.sleep(pause := min(1.2 * pause, _LONGEST_PAUSE_SECONDS))
            self.step.report_progress()

    def run_and_wait(self) -> None:
        try:
            self._wait()  # The array of a command that was killed may still be at work.
            self.job_id = None
            self.launch_job()
            if self.job_id != -1:
                say(f"{self.step.name}: Slurm job {self.job_id}")
            self._wait()
        except subprocess.CalledProcessError:
            fix = "Set SBATCH_PARTITION, SBATCH_ACCOUNT or SBATCH_TIMELIMIT as your cluster needs."
            raise UserError(f"sbatch has refused the job, for the reason above. {fix}") from None
        except KeyboardInterrupt:
            subprocess.run(["scancel", f"--name={self.job_name}"])
            raise
