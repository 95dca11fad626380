"""Runs a job's tasks on datatrove's executors: in local processes, on Slurm or on Ray. They need the `clean` extra."""
