"""Runs the installed mklpack on an x86 processor in Bochs. QEMU has no AVX-512 or AVX-VNNI.

Bochs emulates a whole machine. It boots Debian's kernel from a CD image, whose initial RAM disk holds every
file that the tests need, and the results come out of the serial port.
"""

import compileall
import functools
import os
import pty
import re
import select
import shlex
import shutil
import subprocess
import sys
import sysconfig
import time
from pathlib import Path

import debian
import operators
from places import INSTALLED, ROOT, WORK, guest_packages

PACKAGES = """
bochs bochs-term bochsbios vgabios isolinux syslinux-common genisoimage busybox-static linux-image-cloud-amd64
"""
TOOLS, GUEST, CD = WORK / "debian-x86_64", WORK / "guest", WORK / "cd"
MOST_SECONDS = 3600

# Linux does not boot on Bochs's account of the features that are cleared here.
BOOT = """default tests
label tests
kernel /kernel
append initrd=/initrd console=ttyS0,115200 quiet mitigations=off ibt=off no5lvl \
clearcpuid=amx_tile,amx_bf16,amx_int8,waitpkg,fsrm cryptomgr.notests init_on_alloc=0
"""
INIT = """#!/bin/busybox sh
busybox mount -t proc proc /proc
busybox mount -t devtmpfs dev /dev
cd /checkout
export PYTHONHOME=/python PYTHONPATH=/site:/checkout/tools/processors PYTEST_DISABLE_PLUGIN_AUTOLOAD=1
export LD_LIBRARY_PATH=/lib
{command}
echo "exit status $?"
exec busybox sleep 1000
"""
MACHINE = """
cpu: model={model}, ips=200000000, reset_on_triple_fault=0
memory: guest=2048, host=2048
romimage: file={tools}/usr/share/bochs/BIOS-bochs-latest, options=fastboot
vgaromimage: file={tools}/usr/share/vgabios/vgabios.bin
ata0-master: type=cdrom, path=cd.iso, status=inserted
boot: cdrom
com1: enabled=1, mode=file, dev=serial.txt
display_library: term
sound: driver=dummy
log: bochs.log
error: action=ignore
panic: action=fatal
"""


def tool(name: str) -> list[str | Path]:
    """A program of the later Debian, on that one's C library."""
    libraries = TOOLS / "usr/lib/x86_64-linux-gnu"
    path = os.pathsep.join(map(str, [libraries, libraries / "pulseaudio"]))
    return [libraries / "ld-linux-x86-64.so.2", "--library-path", path, TOOLS / "usr/bin" / name]


def add_python() -> None:
    unused = "test", "tests", "site-packages", "config-*", "idlelib", "ensurepip", "*.opt-?.pyc"
    copy = functools.partial(shutil.copytree, ignore=shutil.ignore_patterns(*unused), dirs_exist_ok=True)
    version = sysconfig.get_python_version()
    copy(sysconfig.get_path("stdlib"), GUEST / f"python/lib/python{version}")
    copy(guest_packages("x86_64", version), GUEST / "site")
    copy(INSTALLED, GUEST / "site/mklpack")
    for folder in "tests", "tools", "examples":
        copy(ROOT / folder, GUEST / "checkout" / folder)
    for file in ROOT / "pyproject.toml", WORK / "timings.json":
        target = GUEST / "checkout" / file.relative_to(ROOT)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, target)
    shutil.copy(sys.executable, GUEST / "python/python")
    compileall.compile_dir(GUEST, quiet=2)


@functools.cache
def fill_guest(with_python: bool) -> None:
    debian.unpack(TOOLS, "trixie", "amd64", PACKAGES.split())  # the first with Bochs 3
    shutil.rmtree(GUEST, ignore_errors=True)
    for folder in "bin", "checkout", "dev", "lib", "lib64", "proc", "tmp":
        (GUEST / folder).mkdir(parents=True)
    for file in TOOLS / "usr/bin/busybox", operators.PROGRAM, operators.RECORD:
        shutil.copy(file, GUEST / "bin")
    if with_python:
        add_python()

    programs = [operators.PROGRAM, sys.executable, *GUEST.rglob("*.so")]
    linked = subprocess.run(["ldd", *programs], capture_output=True, text=True)
    for library in map(Path, set(re.findall(r"(/\S+) \(0x", linked.stdout))):
        if not library.is_relative_to(GUEST):
            shutil.copy(library, GUEST / ("lib64" if library.name.startswith("ld-") else "lib"))


def make_cd(command: str) -> None:
    (GUEST / "init").write_text(INIT.format(command=command))
    (GUEST / "init").chmod(0o755)
    CD.mkdir(exist_ok=True)
    names = "\n".join(str(path.relative_to(GUEST)) for path in sorted(GUEST.rglob("*")))
    with (CD / "initrd").open("wb") as archive:
        cpio = [GUEST / "bin/busybox", "cpio", "-o", "-H", "newc"]
        subprocess.run(cpio, input=names.encode(), stdout=archive, cwd=GUEST, check=True)
    shutil.copy(next(TOOLS.glob("boot/vmlinuz-*")), CD / "kernel")
    for loader in "ISOLINUX/isolinux.bin", "syslinux/modules/bios/ldlinux.c32":
        shutil.copy(TOOLS / "usr/lib" / loader, CD)
    (CD / "isolinux.cfg").write_text(BOOT)
    bootable = ["-b", "isolinux.bin", "-no-emul-boot", "-boot-load-size", "4", "-boot-info-table"]
    subprocess.run([*tool("genisoimage"), "-quiet", "-o", WORK / "cd.iso", *bootable, CD], check=True)


def run(model: str, builds: list[str], arguments: list[str]) -> bool:
    """Tells whether the builds pass operators.cpp on that processor, and then Python with any arguments."""
    fill_guest(with_python=bool(arguments))
    command = shlex.join([f"/bin/{operators.PROGRAM.name}", f"/bin/{operators.RECORD.name}", *builds])
    make_cd(f"{command} && /python/python {shlex.join(arguments)}" if arguments else command)
    (WORK / "bochsrc").write_text(MACHINE.format(model=model, tools=TOOLS))
    (WORK / "serial.txt").write_text("")
    screen, terminal = pty.openpty()  # its plainest display still needs a terminal
    plugins = str(TOOLS / "usr/lib/x86_64-linux-gnu/bochs/plugins")
    variables = os.environ | {"TERM": "vt100", "LTDL_LIBRARY_PATH": plugins}
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], terminal)
    bochs = subprocess.Popen([*tool("bochs-bin"), "-q", "-f", "bochsrc"], cwd=WORK, env=variables, **streams)
    deadline, printed = time.monotonic() + MOST_SECONDS, ""
    try:
        with (WORK / "serial.txt").open(errors="replace", newline="") as serial:
            while bochs.poll() is None and time.monotonic() < deadline and "Kernel panic" not in printed:
                if select.select([screen], [], [], 1)[0]:
                    os.read(screen, 2**16)
                print(text := serial.read().replace("\r", ""), end="", flush=True)
                printed += text
                if status := re.search(r"exit status (\d+)\n", printed):
                    return status[1] == "0"
    finally:
        bochs.kill()
        bochs.wait()
        os.close(screen)
        os.close(terminal)
    print(f"Bochs did not finish; see {WORK / 'bochs.log'}")
    return False
