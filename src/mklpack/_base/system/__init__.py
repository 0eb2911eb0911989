"""All that Python asks of the operating system. `_engine/system/` is the same for C++.

`linux.py` and `windows.py` have the same functions, and the first says what each is for.
"""

import sys

from .common import is_count as is_count
from .common import openmp_binds as openmp_binds

if sys.platform == "win32":
    from . import windows as _own
else:
    from . import linux as _own

at_fork = _own.at_fork
is_forked = _own.is_forked
memory_bytes = _own.memory_bytes

processor_name = _own.processor_name
processors = _own.processors
processor_quotas = _own.processor_quotas
count_cores = _own.count_cores
keeping_affinity = _own.keeping_affinity

ENGINE_LIBRARY = _own.ENGINE_LIBRARY
load_engine = _own.load_engine
load_mkl = _own.load_mkl
loaded_libraries = _own.loaded_libraries
libraries_that_export = _own.libraries_that_export
openmp_functions = _own.openmp_functions

scratch_file = _own.scratch_file
map_scratch_file = _own.map_scratch_file
discard_pages = _own.discard_pages
unlimited_path = _own.unlimited_path
copy_permissions = _own.copy_permissions
replace_file = _own.replace_file
