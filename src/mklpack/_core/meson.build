# The engine is one shared library, so that all the ways in share its threads and its memory.
engine = shared_library(
  'mklpack',
  'backend.cpp', 'gemm/dense.cpp', 'gemm/matrix.cpp', 'gemm/sums.cpp',
  'rnn/backward.cpp', 'rnn/driver.cpp', 'rnn/forward.cpp', 'rnn/plan.cpp', 'rnn/schedule.cpp', 'rnn/stack.cpp',
  'rnn/tape.cpp', 'rnn/time_loop.cpp',
  '../_runtime/blocks.cpp', '../_runtime/caches.cpp', '../_runtime/crew.cpp', '../_runtime/team.cpp',
  include_directories: kernel_includes,
  link_whole: kernel_libraries,
  dependencies: dependency('threads'),
  cpp_args: '-fno-tree-slp-vectorize',  # as for Cython's code
  gnu_symbol_visibility: 'hidden',
  override_options: ['unity=on', 'unity_size=100'],  # quicker to compile, and a step's small functions are inlined
  install: true,
  install_dir: py.get_install_dir() / 'mklpack/_core',
  install_tag: 'python-runtime',
)

numpy_include = run_command(py, '-c', 'import numpy; print(numpy.get_include())', check: true).stdout().strip()
core = declare_dependency(
  include_directories: kernel_includes,
  compile_args: [
    '-isystem', numpy_include,
    '-DNPY_NO_DEPRECATED_API=NPY_1_23_API_VERSION',
    '-DNPY_TARGET_VERSION=NPY_1_23_API_VERSION',
  ],
  link_with: engine,
)

# name: what it needs beyond its own .pyx
beside_engine = {'dependencies': core, 'install_rpath': '$ORIGIN'}
modules = {'engine': beside_engine, 'pointwise': beside_engine}

mkl = get_option('mkl').require(x86, error_message: 'MKL exists only for x86-64')
mkl_paths = mkl.allowed() ? run_command(py, meson.project_source_root() / 'tools/find_mkl.py', check: true).stdout().splitlines() : []
if mkl.require(mkl_paths.length() == 2, error_message: 'the mkl and mkl-include packages are not installed').allowed()
  mkl_headers = ['-isystem', mkl_paths[0]]
  mkl_builds = []
  foreach name : ['generic', 'avx2']
    mkl_builds += static_library(
      'mkl_' + name, '../_kernels/gemm/mkl.cpp',
      include_directories: kernel_includes,
      cpp_args: mkl_headers + ['-DMKLPACK_ISA=mkl_' + name, '-DMKLPACK_VECTOR_BYTES=@0@'.format(builds[name][0])] + builds[name][2],
      gnu_symbol_visibility: 'hidden',
    )
  endforeach
  # Linked by name with no run path: mklpack._base.backends loads the library before it imports this module.
  modules += {'mkl': {
    'sources': files('../_kernels/gemm/mkl_builds.cpp', '../_kernels/gemm/mkl_threads.cpp'),
    'include_directories': kernel_includes,
    'link_with': mkl_builds,
    'c_args': mkl_headers,
    'cpp_args': mkl_headers,
    'link_args': ['-Wl,-L,' + import('fs').parent(mkl_paths[1]), '-l:' + import('fs').name(mkl_paths[1])],
  }}
endif

foreach name, extra : modules
  py.extension_module(name, name + '.pyx', install: true, subdir: 'mklpack/_core', kwargs: extra)
  py.install_sources(name + '.pyi', subdir: 'mklpack/_core')
endforeach
py.install_sources('__init__.py', subdir: 'mklpack/_core')
