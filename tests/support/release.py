"""The code of earlier releases, for tests and benchmarks that run it beside today's."""

import os
import subprocess
import sys
from pathlib import Path

RELEASES = ("19367c7", "7f81ee0")
ROOT = Path(__file__).parents[2]


def unpack_release(folder, commit=RELEASES[-1]):
    """Returns the options that make `command` run it."""
    archive = subprocess.check_output(
        ["git", "archive", commit, "gateway", "duplex", "codecs", "web"], cwd=ROOT
    )
    subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)
    (libraries,) = ROOT.glob(".venvs/release/lib/*/site-packages")
    env = os.environ | {"PYTHONPATH": f"{folder}:{folder}/codecs:{libraries}"}
    found = subprocess.check_output(
        [sys.executable, "-Pc", "import gateway; print(gateway.__file__)"], env=env
    )
    assert found.decode().startswith(str(folder))
    return {"env": env, "cwd": folder}
