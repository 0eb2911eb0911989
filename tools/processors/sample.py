"""A pytest plug-in that times the cases of each kernel build, or runs a sample of those that were quick."""

import json
import os
import sys
from collections import defaultdict
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

import pytest

QUICK_SECONDS = 0.01  # an emulator takes a hundred times as long or more

seconds: dict[str, float] = {}


class Absent(ModuleType):
    """Stands for PyTorch while tests are collected, and skips one that calls it."""

    def __getattr__(self, name: str) -> "Absent":
        if name.startswith("_"):
            raise AttributeError(name)
        return self

    def __call__(self, *arguments: Any, **options: Any) -> NoReturn:
        pytest.skip("there is no PyTorch in the emulator", allow_module_level=True)


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--builds", help="their names, with commas between")
    parser.addoption("--timings", type=Path, help="written without --cases, and read with it")
    parser.addoption("--cases", type=int, help="the most cases of a test to run on one build")


def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    os.environ["MKLPACK_TEST_BUILDS"] = early_config.known_args_namespace.builds.replace(",", " ")


def pytest_configure(config: pytest.Config) -> None:
    if config.option.cases:
        seconds.update(json.loads(config.option.timings.read_text()))
        modules = "torch", "torch.nn", "torch.nn.functional", "torch.nn.utils", "torch.nn.utils.rnn"
        sys.modules.update(dict.fromkeys(modules, Absent("torch")))


def build_of(item: Any) -> str | None:
    values = item.callspec.params.values() if hasattr(item, "callspec") else ()
    return next((value.isa for value in values if type(value).__name__ == "Engine"), None)


def case_of(item: Any) -> str:
    """The same for every build."""
    return item.nodeid.replace(build_of(item), "", 1)


def pytest_collection_modifyitems(config: pytest.Config, items: list[Any]) -> None:
    tests, most = defaultdict(list), config.option.cases
    for item in items:
        if (build := build_of(item)) and (not most or seconds.get(case_of(item), 1) < QUICK_SECONDS):
            tests[build, item.path, item.originalname].append(item)
    items.clear()
    for cases in tests.values():
        count = min(most or len(cases), len(cases))
        items += [cases[(2 * k + 1) * len(cases) // (2 * count)] for k in range(count)]  # evenly spread
    if idle := set(config.option.builds.split(",")) - {build for build, _, _ in tests}:
        raise pytest.UsageError(f"no test would run on {sorted(idle)}")


def pytest_runtest_makereport(item: Any, call: pytest.CallInfo[None]) -> None:
    if call.when == "call":
        seconds[case_of(item)] = min(call.duration, seconds.get(case_of(item), call.duration))


def pytest_sessionfinish(session: pytest.Session) -> None:
    if not session.config.option.cases:
        session.config.option.timings.write_text(json.dumps(seconds))
