numpy_include = run_command(py, '-c', 'import numpy; print(numpy.get_include())', check: true).stdout().strip()
core = declare_dependency(
  include_directories: kernel_includes,
  compile_args: [
    '-isystem', numpy_include,
    '-DNPY_NO_DEPRECATED_API=NPY_1_23_API_VERSION',
    '-DNPY_TARGET_VERSION=NPY_1_23_API_VERSION',
  ],
  dependencies: dependency('threads'),
)

# name: what it needs beyond its own .pyx
modules = {
  'backend': {'link_whole': kernel_libraries},
  'dense': {},
  'elementwise': {},
  'memory': {'sources': files('../_runtime/blocks.cpp')},
  'norm': {},
  'norm_pass': {},
  'recurrence': {},
  'schedule': {},
  'stepper': {},
  'sweep': {},
  'team': {'sources': files('../_runtime/team.cpp')},
  'timeloop': {},
  'weight': {},
}

mkl = get_option('mkl').require(x86, error_message: 'MKL exists only for x86-64')
mkl_paths = mkl.allowed() ? run_command(py, meson.project_source_root() / 'tools/find_mkl.py', check: true).stdout().splitlines() : []
if mkl.require(mkl_paths.length() == 2, error_message: 'the mkl and mkl-include packages are not installed').allowed()
  # Linked by name with no run path: mklpack.backends loads the library before it imports this module.
  modules += {'mkl': {
    'sources': files('../_kernels/gemm/mkl.cpp'),
    'c_args': ['-isystem', mkl_paths[0]],
    'cpp_args': ['-isystem', mkl_paths[0], '-DMKLPACK_ISA=mkl_side', '-DMKLPACK_VECTOR_BYTES=16'],
    'link_args': ['-Wl,-L,' + import('fs').parent(mkl_paths[1]), '-l:' + import('fs').name(mkl_paths[1])],
  }}
endif

foreach name, extra : modules
  py.extension_module(name, name + '.pyx', dependencies: core, install: true, subdir: 'mklpack/_core', kwargs: extra)
  py.install_sources(name + '.pyi', subdir: 'mklpack/_core')
endforeach
py.install_sources('__init__.py', subdir: 'mklpack/_core')
