"""What is particular to a system stays in that system's files, so that the rest builds and runs on any."""

import ast
import re
from pathlib import Path

import pytest

SOURCE = Path(__file__).parents[2] / "src/mklpack"
SYSTEMS_OWN = {
    *(f"_engine/system/{name}.cpp" for name in ("linux", "windows")),
    *(f"_base/system/{name}.py" for name in ("linux", "windows", "__init__")),
}

IN_C = [
    r"\b(_WIN32|_WIN64|_MSC_VER|__MINGW\w+|__linux__|__unix__|__GLIBC__|__APPLE__)\b",
    r"#\s*include <(sys/\w+|linux/\w+|unistd|pthread|dlfcn|sched|fcntl|malloc|windows)\.h>",
    r"\b(sleep_for|sleep_until)\b",  # up to 16 ms on Windows: mp_pause is for that
    r"\bsteady_clock\b",  # the time of day under MinGW: mp_now is for that
    r"(?<!long )\blong\b(?! long| double)|__builtin_(ctz|clz|popcount)l\b",  # 32 bits on Windows
]
IN_PYTHON = [
    r"\b(sys\.platform|os\.name|platform\.system)\b",
    r"\bos\.(fork|register_at_fork|sched_\w+|sysconf|memfd_create|f?chown|gete?uid|RTLD_\w+|add_dll_directory)\b",
    r"\b(import|from) (posix|resource|fcntl|pty|pwd|winreg|msvcrt)\b",
    r"[\"']/(proc|sys|dev)/|\.(so|dll)[\"']|\bmmap\.(MADV|MAP|PROT)_|\bpass_fds\b",
]
KINDS = {".h": IN_C, ".cpp": IN_C} | dict.fromkeys([".py", ".pyx", ".pxi", ".pxd"], IN_PYTHON)


def strays(name, text):
    suffix = Path(name).suffix
    if KINDS[suffix] is IN_C:
        text = re.sub(r'//.*|/\*[\s\S]*?\*/|"(?:\\.|[^"\n])*"', "", text)
    return [f"{name}: {found[0]}" for pattern in KINDS[suffix] for found in re.finditer(pattern, text)]


def test_no_other_file_names_a_system():
    paths = {path.relative_to(SOURCE).as_posix(): path for path in SOURCE.rglob("*") if path.suffix in KINDS}
    assert paths.keys() > SYSTEMS_OWN
    others = paths.keys() - SYSTEMS_OWN
    assert [stray for name in others for stray in strays(name, paths[name].read_text("utf-8"))] == []


@pytest.mark.parametrize(
    ("name", "line"),
    [("a.h", "#ifdef _WIN32"), ("a.cpp", "long size;"), ("a.py", "os.name"), ("a.pxi", "from posix.unistd")],
)
def test_a_stray_would_be_seen(name, line):
    assert strays(name, line)


@pytest.mark.parametrize("system", ["linux", "windows"])
def test_each_system_answers_everything(system):
    asked = set(re.findall(r"_own\.(\w+)", (SOURCE / "_base/system/__init__.py").read_text("utf-8")))
    body = ast.parse((SOURCE / f"_base/system/{system}.py").read_text("utf-8")).body
    defined = {node.name for node in body if isinstance(node, ast.FunctionDef)}
    defined |= {ast.unparse(node.targets[0]) for node in body if isinstance(node, ast.Assign)}
    assert asked and asked <= defined

    declared = set(
        re.findall(r"^\w[\w* ]* (\w+)\(", (SOURCE / "_engine/system/system.h").read_text("utf-8"), re.M)
    )
    written = set(
        re.findall(r"^\w[\w* ]* (\w+)\(", (SOURCE / f"_engine/system/{system}.cpp").read_text("utf-8"), re.M)
    )
    assert declared and declared - written <= {"has_arm_dot"}
