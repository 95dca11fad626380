"""`make test-installs`: installs the last commit in each way that the manual gives, and runs the main job there.

Each export then fills a mask where there is only `transformers`, in release 4 and in release 5.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

ROOT = Path(__file__).resolve().parents[1]
TEXT = "The [MASK] of a function is an object."
JOB = f"""
bert-recipes tokenizer --dataset text.txt --out tokenizer --vocab_size 1024
bert-recipes convert --dataset text.txt --out_root corpus --tokenizer tokenizer --val_fraction 0.05
bert-recipes train encoder-tiny data_local=corpus max_duration=40ba global_train_batch_size=8
bert-recipes train encoder-512 data_local=corpus max_duration=4ba global_train_batch_size=2 load_path=runs/encoder-tiny
bert-recipes export runs/encoder-512 model
bert-recipes predict runs/encoder-512 '{TEXT}' --json > expected.json
"""
FILL = f"""
import json, sys, transformers
print(json.dumps(transformers.pipeline("fill-mask", sys.argv[1], device="cpu", trust_remote_code=False)("{TEXT}")))
"""


def documented_installs() -> dict[str, str]:
    """Returns the manual's lines, by the release of transformers that each gives."""
    lines = re.findall(r"^.*pip install .*git\+URL", (ROOT / "docs/installing.md").read_text(), re.MULTILINE)
    plain, newest = (line.replace("git+URL", f"git+{ROOT.as_uri()}") for line in lines if "`" not in line)
    return {"4": plain, "5": newest}


def in_environment(folder: Path, script: str, python: str) -> str:
    """Runs shell commands in `folder`, with a virtual environment of its own. Returns what they print."""
    venv = folder / "venv"
    if not venv.exists():
        subprocess.run([python, "-m", "venv", venv], check=True)
    paths = os.pathsep.join([str(venv / "bin"), os.environ["PATH"], str(Path(sys.executable).parent)])  # For uv.
    environment = {**os.environ, "VIRTUAL_ENV": str(venv), "PATH": paths}
    command = ["sh", "-exc", script]
    return subprocess.run(command, cwd=folder, env=environment, check=True, stdout=subprocess.PIPE, text=True).stdout


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", default=sys.executable)
    python = parser.parse_args().python
    with tempfile.TemporaryDirectory() as scratch:
        writers = {release: Path(scratch, f"with-{release}") for release in "45"}
        for release, line in documented_installs().items():
            versions = "python -c 'import torch, transformers; print(transformers.__version__, torch.__version__)'"
            installed = in_environment(writers[release], f"{line} >&2\n{versions}", python)
            if not installed.startswith(release):
                sys.exit(f"`{line}` installed transformers and torch {installed}")
            (writers[release] / "text.txt").write_text("".join(" ".join(own.split()) + "\n" for own in topics.values()))
            in_environment(writers[release], JOB, python)
            print(f"ok: the main job, on transformers and torch {installed.strip()}", flush=True)
        for release in "45":
            reader = Path(scratch, f"only-{release}")
            in_environment(reader, f"uv pip install --quiet torch 'transformers=={release}.*'", python)
            (reader / "fill.py").write_text(FILL)
            for written, folder in writers.items():
                found = json.loads(in_environment(reader, f"python fill.py {folder / 'model'}", python))
                expected = json.loads((folder / "expected.json").read_text())["prediction"]
                pairs = zip(found, expected, strict=True)
                if any(a["token"] != b["token"] or abs(a["score"] / b["score"] - 1) > 1e-3 for a, b in pairs):
                    sys.exit(f"transformers {release} gives {found}, and the run gave {expected}")
                print(f"ok: transformers {release} alone reads what {written} wrote", flush=True)


if __name__ == "__main__":
    main()
