"""The engine on tensors, where they lie. It is compiled because a call of one step is mostly overhead.

Whatever does not fit raises Unfit before anything is computed, so that PyTorch can make the call instead.
"""

cimport cython
cimport mklpack._bindings.interface as c
from cpython.dict cimport PyDict_GetItem
from cpython.exc cimport PyErr_Clear
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from cpython.object cimport Py_EQ, PyObject, PyObject_RichCompareBool
from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_IsValid
from libc.stdint cimport int32_t, int64_t, uint32_t, uint64_t
from libc.string cimport memcmp, memcpy, memset
from libc.time cimport time, time_t
from mklpack._bindings.numpy.engine cimport (
    Backend, RecurrentStack, activation_of, check_status, default_backend, own_threads,
)
from mklpack._bindings.interface cimport Size

import torch

from mklpack._base import system
from mklpack._base import threads as our_count
from mklpack._bindings.numpy.engine import PRECISIONS
from mklpack._bindings.torch.refusals import AsFast, NotInMemory, Unfit, obstacle
from mklpack._bindings.torch.strides import CHANNELS_LAST, fills_its_memory, has_channels_last, usual_strides

include "tensors.pxi"
include "placement.pxi"
include "calls.pxi"
include "threads.pxi"
include "layouts.pxi"
include "worth.pxi"
include "packs.pxi"
include "stacks.pxi"
include "linear.pxi"
include "norm.pxi"
include "pointwise.pxi"
include "convolution.pxi"
include "pooling.pxi"
include "scan.pxi"
include "scan_steps.pxi"
