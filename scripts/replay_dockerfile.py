"""Runs the Dockerfile's steps in a clean folder, without Docker: `python scripts/replay_dockerfile.py FOLDER`.

The base image, apt-get and flash-attn are left out. Use the image's Python, 3.12.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def main(folder: Path) -> None:
    work, venv = folder / "work", folder / "venv"
    work.mkdir(parents=True)
    path = os.pathsep.join([str(venv / "bin"), str(Path(sys.executable).parent), os.defpath])
    env = {**os.environ, "VIRTUAL_ENV": str(venv), "PATH": path}
    for line in (ROOT / "Dockerfile").read_text().replace("\\\n", "").splitlines():
        instruction, _, rest = line.partition(" ")
        if instruction == "COPY":
            *sources, target = rest.split()
            for source in sources:
                if f"!{source}" not in (ROOT / ".dockerignore").read_text().split():
                    sys.exit(f".dockerignore leaves out {source}.")
                (shutil.copytree if (ROOT / source).is_dir() else shutil.copy)(ROOT / source, work / target)
        elif instruction == "RUN" and "apt-get" not in rest:
            steps = [step for step in rest.split("&&") if "flash-attn" not in step]
            subprocess.run(["sh", "-ex", "-c", "&&".join(steps)], cwd=work, env=env, check=True)
        elif instruction == "ENTRYPOINT":
            (work / "text.txt").write_text("".join(f"Line {number} of a small text.\n" for number in range(200)))
            for command in (
                "bert-recipes tokenizer --dataset text.txt --out tokenizer --vocab_size 100",
                "python convert_dataset.py --dataset text.txt --out_root data --tokenizer tokenizer --val_fraction 0.1",
                "composer -n 1 main.py yamls/test/main.yaml data_local=data",
                "bert-recipes export runs/test model --onnx",
            ):
                subprocess.run([*json.loads(rest), *command.split()], cwd=work, env=env, check=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
