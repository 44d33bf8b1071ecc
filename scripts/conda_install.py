"""Installs the conda-forge packages that a file lists into a folder, with no conda on the machine."""

import asyncio
import os
import sys
from pathlib import Path

from rattler import VirtualPackage, install, solve


async def main(pins: Path, folder: Path) -> None:
    records = await solve(
        ["conda-forge"], pins.read_text().splitlines(), virtual_packages=VirtualPackage.detect()
    )
    await install(records, folder, show_progress=False)


asyncio.run(main(*map(Path, sys.argv[1:])))
# Rattler's threads cannot be stopped, and they sometimes crash Python's normal shutdown.
os._exit(0)
