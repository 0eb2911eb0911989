"""Python's way into the engine. It trusts its callers, except where it says that it takes anything.

The parts are included, because every module more costs seconds to compile and time to import.
"""

cimport cython
cimport numpy as cnp
from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_New
from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memcpy, memset, strcpy

import os
import weakref

from mklpack._base import system

cnp.import_array()

include "arrays.pxi"
include "backends.pxi"
include "threads.pxi"
include "memory.pxi"
include "edits.pxi"
include "rules.pxi"
include "dense.pxi"
include "norm.pxi"
include "pointwise.pxi"
include "stacks.pxi"
include "streams.pxi"
