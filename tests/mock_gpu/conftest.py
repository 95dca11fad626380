import json
import shutil
from pathlib import Path

import pytest
import torch
from helpers import shell
from mock_gpu import driver


@pytest.fixture(scope="session")
def built_driver(tmp_path_factory):
    if torch.version.cuda is None or not shutil.which("gcc"):
        pytest.skip("the mock driver needs gcc, and a torch that was built for CUDA")
    return driver.build(tmp_path_factory.mktemp("driver"))


@pytest.fixture
def on_card(built_driver):
    """Runs commands in one process that sees the card. Gives their counts, and all that was printed."""

    def run(card, commands, status=0, **variables):
        variables |= driver.variables(built_driver, card)
        done = shell(*driver.command_line(commands), env=variables, status=status, timeout=1200)
        return None if status else json.loads(Path("counts.json").read_text()), done.stdout + done.stderr

    return run
