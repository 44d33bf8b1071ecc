"""The first release's code, for tests and benchmarks that run it beside today's."""

import os
import subprocess
import sys
from pathlib import Path

FIRST_RELEASE = "19367c7"
ROOT = Path(__file__).parents[2]


def unpack_release(folder):
    """Returns the options that make `command` run it."""
    archive = subprocess.check_output(
        ["git", "archive", FIRST_RELEASE, "gateway", "duplex", "codecs", "web"], cwd=ROOT
    )
    subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)
    env = os.environ | {"PYTHONPATH": f"{folder}:{folder}/codecs"}
    subprocess.run([sys.executable, "-c", "import gateway.switchboard"], env=env, cwd=folder, check=True)
    return {"env": env, "cwd": folder}
