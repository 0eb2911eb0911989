"""MKL's plain `cblas_sgemm`, which rearranges the weight again on every call."""

from __future__ import annotations

import mkl
import numpy as np

from mklpack._base.backends import load_mkl
from mklpack.bench.cases import Case, Data
from mklpack.bench.entrants import Entrant
from mklpack.bench.runtimes import Call

VERSION = "MKL {MajorVersion}.{UpdateVersion}".format(**mkl.get_version())
set_threads = mkl.set_num_threads


def prepare(case: Case, data: Data, entrant: Entrant, threads: int) -> Call:
    gemm, a = load_mkl().plain_gemm, data.x
    b, out = np.ascontiguousarray(data.weights["weight"].T), np.empty_like(data.dy)
    return Call(lambda: gemm(a, b, out), lambda _: {"y": out})
