"""SageMaker's copying of the checkpoint folder to S3."""

import time
from pathlib import Path

_SYNC_SECONDS = 300


class CheckpointSync:
    ignored_suffix = "sagemaker-ignore"

    def may_lack(self, path: Path) -> bool:
        """SageMaker's marker files tell whether it has uploaded a file. Where there are none, the file's age does."""
        begun, done = (path.with_name(f"{path.name}.sagemaker-{state}").exists() for state in ("uploading", "uploaded"))
        return not done and (begun or time.time() - path.stat().st_mtime < _SYNC_SECONDS)
