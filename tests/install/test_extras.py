"""What the project ships can be installed."""

import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]


@pytest.mark.parametrize("extra", EXTRAS)
def test_it_resolves(extra, tmp_path):
    uv = Path(sys.executable).with_name("uv")
    asked = [uv, "pip", "compile", "--quiet", "--python", sys.executable, "--extra", extra, "pyproject.toml"]
    resolved = subprocess.run(asked, cwd=ROOT, capture_output=True, text=True, timeout=170)
    assert resolved.returncode == 0, resolved.stderr
    if extra == "minicpm-o":
        # All of it would be gigabytes of CUDA, so only the part that has broken before is installed.
        (pins := tmp_path / "pins.txt").write_text(resolved.stdout)
        install = [
            uv,
            "pip",
            "install",
            "--quiet",
            "--python",
            sys.executable,
            "--target",
            tmp_path,
            "-c",
            pins,
        ]
        subprocess.run([*install, "librosa", "setuptools"], check=True, timeout=170)
        subprocess.run([sys.executable, "-S", "-c", "import librosa"], check=True, cwd=tmp_path)
        assert "minicpmo-utils==1.0.6" in resolved.stdout
