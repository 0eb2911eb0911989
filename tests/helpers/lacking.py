"""The tests that some system skips, by what they need. Each module of `probes` says what its system lacks."""

from fnmatch import fnmatchcase

from probes import LACKS

# Patterns for "folder/file.py::test[case]".
NEEDING = {
    "fork": ["*::test*_fork", "*::test*_fork_*", "*::test*_forked_*"],
    "cgroups": ["system/test_thread_count.py::test_cpu_quota*"],
    "resource limits": [
        "storage/test_storage.py::test_a_write_that_stops_half_way*",
        "system/test_memory_limits.py::test_impossible_sizes*",
        "system/test_memory_limits.py::test_memory_that_runs_out*",
        "system/test_memory_limits.py::test_saving_copies*",
        "system/test_processes.py::test_fewer_threads_granted*",
    ],
    "Unix's files": [
        "storage/test_storage.py::test_saving_keeps_links_and_permissions",
        "storage/test_storage.py::test_root_leaves_a_file_to_its_owner",
        "storage/test_storage.py::test_another_user*",
        "storage/test_storage.py::test_a_named_pipe*",
    ],
    "Windows's files": ["storage/test_storage.py::test_a_file_that_is_held_open*"],
    "files in memory": ["onnx/*::test_no_folder_for_temporary_files_is_needed"],
    "terminals as files": ["bench/test_cli.py::test_a_terminal_gets_a_progress_bar"],
    "a global scope of symbols": [
        "cimport/test_realtime.py::*",
        "system/test_mkl_libraries.py::test_the_gnu_interface*",
        "system/test_openmp.py::*LD_PRELOAD*",
    ],
    "other OpenMP runtimes": ["system/test_openmp.py::*llvms_openmp*"],
    # On Windows they end the process together, with or without mklpack.
    "PyTorch beside Intel's mkl module": [
        "system/test_processes.py::test_import_order*torch*",
        "system/test_openmp.py::*Intel's mkl module*",
    ],
    "a private copy of OpenMP": ["system/test_openmp.py::test_mkl_starts_no_second_copy*"],
    "inherited affinity": [
        "system/test_openmp.py::test_mkl_leaves_every_threads_affinity*",
        "system/test_openmp.py::test_our_threads_are_not_tied*",
        "system/test_openmp.py::test_a_limit_from_outside*",
    ],
}


def lacked_by(test):
    """What a test needs that this system does not have, or None."""
    name = test.nodeid.removeprefix("tests/")
    return next((need for need in LACKS if any(fnmatchcase(name, each) for each in NEEDING[need])), None)
