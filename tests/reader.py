"""Carries out one page's steps for test_docs.py, as a program of its own."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path


def run_shell(commands):
    """Run a block in bash, and follow it into whatever folder it ends in."""
    with tempfile.NamedTemporaryFile("r") as last_folder:
        script = f'{commands}\npwd >"$0"'
        subprocess.run(["bash", "-eo", "pipefail", "-c", script, last_folder.name], check=True)
        os.chdir(last_folder.read().rstrip("\n"))


def follow(steps):
    session = {"__name__": "__main__"}
    for step in steps:
        print(f"--- {step['where']}", flush=True)
        if step["action"] == "write":
            file = Path(step["file"])
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(step["text"], encoding="utf-8")
        elif step["action"] == "python":
            exec(compile(step["text"], step["where"], "exec"), session)
        else:
            run_shell(step["text"])


if __name__ == "__main__":
    follow(json.loads(sys.argv[1]))
