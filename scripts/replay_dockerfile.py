"""Runs the Dockerfile's steps in a clean folder, without Docker: `python scripts/replay_dockerfile.py FOLDER`.

The base image, apt-get and flash-attn are left out. Use the image's Python, 3.12.
`--stack locked` stands for `--build-arg STACK=locked`.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def main(folder: Path, stack: str) -> None:
    work, venv = folder / "work", folder / "venv"
    work.mkdir(parents=True)
    path = os.pathsep.join([str(venv / "bin"), str(Path(sys.executable).parent), os.defpath])
    env = {**os.environ, "VIRTUAL_ENV": str(venv), "PATH": path, "STACK": stack}
    for line in (ROOT / "Dockerfile").read_text().replace("\\\n", "").splitlines():
        instruction, _, rest = line.partition(" ")
        if instruction == "COPY":
            *sources, target = rest.split()
            for source in sources:
                if f"!{source}" not in (ROOT / ".dockerignore").read_text().split():
                    sys.exit(f".dockerignore leaves out {source}.")
                (shutil.copytree if (ROOT / source).is_dir() else shutil.copy)(ROOT / source, work / target)
        elif instruction == "RUN" and "apt-get" not in rest and "flash-attn" not in rest:
            subprocess.run(["sh", "-ex", "-c", rest], cwd=work, env=env, check=True)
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
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--stack", choices=["locked", "latest"], default="latest")
    args = parser.parse_args()
    main(args.folder.absolute(), args.stack)
