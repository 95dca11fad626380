"""The sbatch example, with stand-ins for the scheduler's commands."""

import signal
from pathlib import Path

import pytest
from helpers import ROOT, metrics, saved_steps, started, wait_for
from ranks import finish_on_ranks, free_port

STAND_INS = {
    "srun": """while [[ $1 == --* ]]; do shift; done
for node in $(seq 0 $((SLURM_JOB_NUM_NODES - 1))); do SLURM_NODEID=$node "$@" & tasks="$tasks $!"; done
trap 'kill -USR1 $tasks' USR1
for task in $tasks; do
    while wait $task; status=$?; kill -0 $task 2>/dev/null; do :; done
    worst=$((status > worst ? status : worst))
done
exit $worst""",
    "scontrol": 'if [[ $1 == show ]]; then printf "127.0.0.1\\nlocalhost\\n"; else echo "$@" >> asked; fi',
    "squeue": "echo $STATE",
}


def batch_job(*arguments, state="RUNNING", **scripts):
    Path("bin").mkdir()
    for name, body in {**STAND_INS, **scripts}.items():
        path = Path("bin", name.replace("_", "-"))
        path.write_text(f"#!/usr/bin/env bash\n{body}\n")
        path.chmod(0o755)
    env = {"SLURM_JOB_ID": "7", "SLURM_JOB_NUM_NODES": "2", "SLURM_JOB_NODELIST": "n[1-2]", "STATE": state}
    env |= {"MASTER_PORT": str(free_port()), "PATH": str(Path("bin").absolute())}
    return started(ROOT / "scripts/train.sbatch", "test/main", *arguments, env=env)


def test_a_preempted_job_on_two_nodes_saves_requeues_and_resumes(data):
    run = [*data, "max_duration=100000ba", "save_interval=0ba", "eval_interval=0ba", "device_train_microbatch_size=4"]
    with batch_job(*run) as job:
        wait_for(job, "step 2/")
        job.terminate()
        output = job.communicate(timeout=100)[0]
    assert Path("asked").read_text() == "requeue 7\n", output
    (step,) = saved_steps("runs/test")
    assert f"(step {step})" in finish_on_ranks(*run, f"stop_at={step + 1}ba")
    assert len(metrics("runs/test")) == step + 1


WAITS = "trap 'exit 138' USR1; echo up; while :; do sleep 0.05; done"


@pytest.mark.parametrize(
    ("trainer", "number", "state", "status", "requeues"),
    [
        (WAITS, signal.SIGUSR1, "RUNNING", 138, True),
        (WAITS, signal.SIGTERM, "COMPLETING", 138, False),
        ("exit 143", None, "RUNNING", 143, True),
        ("exit 2", None, "RUNNING", 2, False),
        ("exit 0", None, "RUNNING", 0, False),
    ],
)
def test_only_a_stop_that_is_no_cancellation_requeues(trainer, number, state, status, requeues):
    with batch_job(state=state, bert_recipes=trainer) as job:
        if number:
            wait_for(job, "up")
            wait_for(job, "up")
            job.send_signal(number)
        job.communicate(timeout=30)
    assert (job.returncode, Path("asked").exists()) == (status, requeues)
