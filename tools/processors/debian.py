"""Unpacks Debian's packages into a folder, without root and without touching the system."""

import shutil
import subprocess
from pathlib import Path

MIRROR = "http://deb.debian.org/debian"
KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"


def unpack(folder: Path, suite: str, architecture: str, packages: list[str]) -> Path:
    """Fills `folder` with the packages and all that they depend on, unless that was done before."""
    stamp, wanted = folder / ".packages", " ".join([suite, architecture, *packages])
    if stamp.exists() and stamp.read_text() == wanted:
        return folder
    shutil.rmtree(folder, ignore_errors=True)
    state = folder / ".apt"
    for name in "lists/partial", "archives/partial", "none":
        (state / name).mkdir(parents=True)
    (state / "status").touch()  # nothing counts as installed
    (state / "sources.list").write_text(f"deb [signed-by={KEYRING}] {MIRROR} {suite} main\n")
    options = {
        "APT::Architecture": architecture,
        "APT::Architectures": architecture,
        "APT::Install-Recommends": "false",
        "Dir::Cache": state,
        "Dir::State": state,
        "Dir::State::status": state / "status",
        "Dir::Etc::SourceList": state / "sources.list",
        "Dir::Etc::SourceParts": state / "none",
    }
    apt = ["apt-get", "-qq", *(f"--option={name}={value}" for name, value in options.items())]
    subprocess.run([*apt, "update"], check=True)
    subprocess.run([*apt, "install", "--download-only", *packages], check=True)
    for archive in sorted((state / "archives").glob("*.deb")):
        subprocess.run(["dpkg-deb", "--extract", archive, folder], check=True)
    shutil.rmtree(state)
    stamp.write_text(wanted)
    return folder
