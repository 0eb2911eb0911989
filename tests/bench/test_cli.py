"""`mklpack info` and `mklpack bench`. Nothing here depends on how long anything takes."""

import argparse
import dataclasses
import itertools
import json
import math
import os
import subprocess
import sys
import time
from contextlib import closing, suppress

import numpy as np
import pytest
from matplotlib.image import imread
from versions import HAS_TRANSFORMERS
from workload import SANITIZED

import mklpack as mp
from mklpack.__main__ import main
from mklpack.bench import arguments, entrants, harness, worker
from mklpack.bench.cases import FAMILIES, LAYERS, RECURRENT, Case
from mklpack.bench.entrants import PEERS, Entrant
from mklpack.bench.results import Results, Row
from mklpack.bench.suites import ITSELF, SUITES, Comparison

HAS_MKL = mp.info()["mkl_version"] is not None
BRIEFLY = ["--time", "0.0001", "--rounds", "2"]
SMALL = ["--layers", "gru", "--shapes", "3,2,5,7"]
NATIVE = ["--backends", "native"]
CASE = Case("gru", "inference", (3, 2, 5, 7))


def plan_of(*flags):
    parser = argparse.ArgumentParser()
    arguments.declare(parser)
    return arguments.to_plan(parser.parse_args(flags))


def test_info_shows_what_the_library_reports():
    output = subprocess.check_output([sys.executable, "-m", "mklpack", "info"], text=True, timeout=600)
    shown = dict(line.split(": ", 1) for line in output.splitlines())
    assert shown == {name: str(value) for name, value in mp.info().items() if value is not None}


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("nothing", "no suite 'nothing'"),
        ("--layers transformer", "--layers"),
        ("--shapes 1,2,x,4", "--shapes"),
        ("--shapes 1,0,3,4", "--shapes"),
        ("--shapes 1,2,3", "T,N,I,H"),
        (f"--shapes 1,1,1,{10**30}", "does not fit"),
        (f"--layers relu --shapes {10**15}", "does not fit"),
        ("--layers batchnorm --modes training --shapes 1,4", "more than one value"),
        ("--layers linear --modes streaming", "--modes"),
        ("--layers linear --lengths spread", "--lengths"),
        ("--modes training --precisions int8", "--precisions"),
        ("linear --layers lstm", "no case of linear"),
        ("--threads 0", "--threads"),
        ("--threads 100000", "--threads"),
        ("--rounds -1", "--rounds"),
        ("--time 0", "--time"),
        ("--time nan", "--time"),
        ("--backends cuda", "--backends"),
        ("--peers jax", "--peers"),
        ("--plot out.txt", "--plot"),
        ("--plot absent/out.png", "--plot"),
        ("--json .", "--json"),
        ("--colour", "--colour"),
    ],
)
def test_a_bad_argument_gets_one_line(flags, named, capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match="2"):
        main(["bench", *flags.split()])
    output, error = capsys.readouterr()
    assert output == ""
    assert len(error.splitlines()) == 1
    assert named in error
    assert not list(tmp_path.iterdir())


def test_without_the_extra_it_says_what_to_install(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "rich", None)
    with pytest.raises(SystemExit, match="2"):
        main(["bench"])
    assert capsys.readouterr().err.endswith("pip install 'mklpack[bench]'\n")


def test_a_missing_peer_is_one_line(capsys, monkeypatch):
    monkeypatch.setattr(entrants, "find_spec", lambda module: None if module == "openvino" else module)
    assert main(["bench", *SMALL, *NATIVE, *BRIEFLY, "--peers", "openvino", "numpy"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert [line for line in lines if "openvino" in line] == [
        "openvino is left out: to time it, pip install openvino"
    ]


def test_a_suite_that_needs_transformers_says_so(capsys, monkeypatch):
    monkeypatch.setattr(arguments, "find_spec", lambda module: None)
    with pytest.raises(SystemExit, match="2"):
        main(["bench", "mamba"])
    assert capsys.readouterr().err.endswith("pip install transformers\n")


def overview_of(capsys, *flags):
    """What a run with no suite prints, which must fit a screen."""
    assert main(["bench", *BRIEFLY, *flags]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) <= 24
    assert max(map(len, lines)) <= 100
    return lines


def test_with_no_suite_one_screen_shows_a_model_the_precisions_and_named_shapes(capsys, tmp_path):
    lines = overview_of(capsys, *NATIVE, "--peers", "numpy", "--json", str(tmp_path / "speed.json"))
    assert any(line.split()[:4] == ["speaker", "model", "N=1", "H=256"] for line in lines)

    rows = json.loads((tmp_path / "speed.json").read_text())["rows"]
    rows = [row for row in rows if (row["layer"], row["shape"]) == ("gru", [150, 1, 256, 256])]
    peer = min(row["seconds"] for row in rows if row["runtime"] in PEERS)
    ours = {row["variant"]: row["seconds"] for row in rows if row["runtime"] == "native"}
    line = next(line for line in lines if "gru inference" in line and "T=150 N=1 I=256 H=256" in line)
    assert line.split()[9:13] == [f"{peer / ours[each]:.1f}x" for each in ("", "int16", "bfloat16", "int8")]


def test_the_one_screen_needs_no_peer(capsys, monkeypatch):
    monkeypatch.setattr(entrants, "find_spec", lambda module: None)
    lines = overview_of(capsys)
    header = next(line for line in lines if "shape" in line)
    assert header.split()[3:] == ["native", "int16", "bfloat16", "int8"] + ["mkl"] * HAS_MKL
    assert "torch is left out: to time it, pip install torch" in lines
    assert not any("speaker" in line for line in lines)
    assert "numpy" in next(line for line in lines if "lstm training" in line)


def test_flags_pick_among_a_suites_cases():
    cases = plan_of("training", "--layers", "gru", "--lengths", "spread").entrants()
    assert {(case.layer, case.spread) for case in cases} == {("gru", True)}
    assert [case.shape[1] for case in cases] == [16, 32, 64]


def test_json_and_plot_hold_every_row(capsys, tmp_path):
    flags = [*SMALL, *NATIVE, *BRIEFLY, "--peers", "numpy", "--threads", "2", "1"]
    assert main(["bench", *flags, "--json", "--plot", str(tmp_path / "speed.png")]) == 0
    output, table = capsys.readouterr()
    assert all(heading in table for heading in ("time", "spread", "GFLOP/s", "of peak", "vs peers"))
    assert imread(tmp_path / "speed.png").std() > 0

    document = json.loads(output)
    rows = {(row["runtime"], row["threads"]): row for row in document["rows"]}
    assert set(rows) == set(itertools.product(["native", "numpy"], [1, 2]))
    for (_, threads), row in rows.items():
        assert row["error"] < 1e-5
        assert len(row["rounds"]) == 2
        assert row["gflops"] * 1e9 * row["seconds"] == pytest.approx(2 * 3 * 2 * (3 * 7) * (5 + 7))
        assert row["share_of_peak"] == pytest.approx(row["gflops"] / document["peak_gflops"][str(threads)])
        assert row["ratio"] == pytest.approx(rows["numpy", threads]["seconds"] / row["seconds"])
    assert document["summaries"][0]["mean"] == pytest.approx(rows["native", 1]["ratio"])


def test_a_terminal_gets_a_progress_bar(tmp_path):
    ours, theirs = os.openpty()
    flags = [*SMALL, *NATIVE, *BRIEFLY, "--json", tmp_path / "speed.json", "--peers"]
    command = [sys.executable, "-m", "mklpack", "bench", *flags]
    environment = os.environ | {"TERM": "xterm", "PYTHONIOENCODING": "utf-8"}
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, env=environment) as process:
        os.close(theirs)
        shown = b""
        with suppress(OSError):  # how Linux ends a terminal
            while chunk := os.read(ours, 4096):
                shown += chunk
    os.close(ours)
    assert process.returncode == 0
    assert "━━━" in shown.decode()
    assert [row["ratio"] for row in json.loads((tmp_path / "speed.json").read_text())["rows"]] == [None]


def shrunk(case):
    """Odd, unequal sizes, so that a swapped axis or gate shows."""
    return dataclasses.replace(case, shape=(6, 3, 5, 7, 2)[: len(case.shape)])


def test_everyone_gives_the_right_answer_on_every_kind_of_case():
    suites = [name for name in SUITES if HAS_TRANSFORMERS or "mamba" not in name]
    flags = [suites, ["--modes", "inference", "streaming", "--precisions", "int16", "bfloat16", "int8"]]
    flags += [["--lengths", "spread"], ["--layers", "linear", "--modes", "training"]]
    flags += [["--layers", "linear", "--precisions", "int16", "bfloat16", "int8"]]
    # OpenVINO loads a library with RTLD_DEEPBIND, which AddressSanitizer refuses.
    peers = [peer for peer in PEERS if peer != "compile" and not (SANITIZED and peer == "openvino")]
    kinds = {}
    for each in flags:
        for case, its_entrants in plan_of(*each, "--peers", *peers).entrants().items():
            kinds.setdefault(shrunk(case), {}).update(dict.fromkeys(its_entrants))
    models = {layer for layer, family in LAYERS.items() if FAMILIES[family].models}
    offered = {(layer, mode) for layer in LAYERS.keys() - models for mode in FAMILIES[LAYERS[layer]].modes}
    assert offered <= {(case.layer, case.mode) for case in kinds}
    absent = {layer for layer in models if LAYERS[layer] == "state-space model" and not HAS_TRANSFORMERS}
    assert models - absent <= {case.layer for case in kinds}
    # A published model has millions of weights at any shape.
    for case in [case for case in kinds if case.family == "published model"]:
        ours = Entrant("native", "accelerate" if case.mode == "training" else "frozen")
        assert ours in kinds.pop(case)
        kinds[dataclasses.replace(case, shape=(2, 7))] = {ours: None}
    # Each process that runs a state-space model takes seconds to import transformers.
    for case in [case for case in kinds if case.family == "state-space model"]:
        assert Entrant("native", "accelerate") in kinds[case]
        kinds[case] = {Entrant("native", "accelerate"): None}

    runtimes = list({entrant.runtime for its_entrants in kinds.values() for entrant in its_entrants})
    assert set(runtimes) == {"native", "mkl", *peers} - (set() if HAS_MKL else {"mkl", "sgemm"})
    with closing(harness.Harness(runtimes, threads=[1], seconds=1e-6, rounds=1)) as bench:
        assert not any("failed" in version for version in bench.versions().values())
        rows = [row for case, its_entrants in kinds.items() for row in bench.run(case, list(its_entrants))]
    assert [f"{row.case}, {row.entrant}: {row.failure}" for row in rows if row.failure] == []
    assert all(row.seconds > 0 for row in rows)


def test_the_published_suites_have_torch_compile_beside_plain_pytorch():
    for suite in ("published", "published-training"):
        for its_entrants in plan_of(suite, *NATIVE).entrants().values():
            assert its_entrants[-2:] == [Entrant("torch"), Entrant("compile")]
    assert "compile" not in plan_of("models", "inference").peers


def test_a_wrong_answer_is_not_timed_and_fails_the_command(capsys, monkeypatch):
    reference = harness.reference
    monkeypatch.setattr(harness, "reference", lambda case: {"y": reference(case)["y"] + 1e-3})
    assert main(["bench", *SMALL, *NATIVE, *BRIEFLY, "--json", "--peers"]) == 1
    output, table = capsys.readouterr()
    (row,) = json.loads(output)["rows"]
    assert "seconds" not in row
    assert "native, threads 1: wrong answer: off by 1.0e-03" in table


@pytest.mark.parametrize("answer", [{}, {"y": np.ones(3)}, {"y": np.array([1, np.nan])}])
def test_a_malformed_answer_is_wrong(answer):
    assert harness.error_of(CASE, answer, {"y": np.ones(2)}) == math.inf


def test_a_dead_worker_fails_one_row():
    with closing(harness.Harness(["native"], threads=[1], seconds=1e-6, rounds=1)) as bench:
        (killed := bench.workers["native"].process).kill()
        (lost,), (next_one,) = (bench.run(CASE, [Entrant("native")]) for _ in range(2))
    assert lost.failure == f"its process ended with status {killed.returncode}"
    assert next_one.failure is None


def test_rounds_are_interleaved_and_threads_rest_between_them(monkeypatch):
    asked = []

    class Recorder:
        def ask(self, method, *arguments):
            asked.append(arguments[0].runtime if method == "time" else method)
            return harness.reference(CASE) if method == "prepare" else 1.0

    monkeypatch.setattr(harness, "Worker", Recorder)
    bench = harness.Harness(["native", "torch"], threads=[2], seconds=1, rounds=3)
    bench.run(CASE, [Entrant("native"), Entrant("torch")])
    turns = ["prepare", "prepare", "native", "torch", "torch", "native", "native", "torch"]
    assert asked == [each for turn in turns for each in (turn, "rest")] + ["forget"] * 2


def test_resting_waits_for_a_spinning_thread(monkeypatch):
    used = iter([0, 0.011, 0.011, 0.022, 0.022, 0.022, "unread"])  # two busy windows, then an idle one
    monkeypatch.setattr(worker, "_IDLE_PATIENCE", math.inf)
    monkeypatch.setattr(time, "process_time", used.__next__)
    worker.wait_until_idle()
    assert next(used) == "unread"


def test_the_cold_call_and_an_interrupted_one_do_not_count():
    now, costs = [0.0], itertools.chain([0.3, 0.01, 0.2], itertools.repeat(0.01))

    def call():
        now[0] += next(costs)

    assert worker.time_calls(call, 1.0, clock=lambda: now[0]) == pytest.approx(0.01)


@pytest.mark.parametrize("layer", RECURRENT)
def test_spread_lengths_run_from_a_tenth_and_padding_is_not_counted(layer):
    equal, spread = (Case(layer, "training", (100, 10, 8, 8), spread) for spread in (False, True))
    assert sorted(spread.lengths()) == list(range(10, 101, 10))
    assert spread.flops() == pytest.approx(0.55 * equal.flops())


def test_ratios_are_to_the_fastest_way_of_the_fastest_peer():
    first, second = (Case("lstm", "inference", (steps, 1, 1, 1)) for steps in (1, 2))
    ours = Entrant("native")
    times = {
        ours: (1, 4),
        Entrant("native", "int8"): (0.5, 1),
        Entrant("torch"): (9, 9),
        Entrant("torch", "no-onednn"): (8, 9),
        Entrant("numpy"): (9, 2),
        Entrant("onnxruntime", "int8"): (0.1, 0.1),
    }
    results = Results({1: 1e9})
    for index, case in enumerate((first, second)):
        results.rows[case] = [Row(case, who, 1, rounds=[pair[index]]) for who, pair in times.items()]
        results.rows[case].append(Row(case, Entrant("openvino"), 1, rounds=[0.01], failure="wrong answer"))
    assert [results.ratio_to_peers(row) for row in results.rows[first][:2]] == [8, 0.2]

    cases = [first, second]
    comparisons = [Comparison("plain", cases), Comparison("narrow", cases, ITSELF, "int8")]
    plain, narrow = results.summaries(comparisons, ["native"])
    assert (plain.mean, plain.worst_case) == (pytest.approx(2), second)
    assert narrow.ratios == {first: 2, second: 4}
