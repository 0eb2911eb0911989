# name: what it needs beyond its own .pyx
modules = {'engine': on_the_engine}

mkl = get_option('mkl').require(x86, error_message: 'MKL exists only for x86-64')
find_mkl = meson.project_source_root() / 'tools/find_mkl.py'
mkl_paths = mkl.allowed() ? run_command(py, '-X', 'utf8', find_mkl, mkl_runtime, check: true).stdout().splitlines() : []
if mkl.require(mkl_paths.length() == 2, error_message: 'the mkl and mkl-include packages are not installed').allowed()
  mkl_headers = ['-isystem', mkl_paths[0]]
  mkl_builds = []
  foreach name : ['generic', 'avx2']
    mkl_builds += static_library(
      'mkl_' + name, '../../_engine/kernels/gemm/mkl.cpp',
      include_directories: source_root,
      cpp_args: mkl_headers + ['-DMKLPACK_ISA=mkl_' + name, '-DMKLPACK_VECTOR_BYTES=@0@'.format(builds[name][0])] + builds[name][2],
      gnu_symbol_visibility: 'hidden',
    )
  endforeach
  # Linked by name alone: mklpack._base.backends loads the library before it imports this module.
  modules += {'mkl': on_the_engine + {
    'sources': files('../../_engine/kernels/gemm/mkl_builds.cpp', '../../_engine/kernels/gemm/mkl_threads.cpp'),
    'include_directories': source_root,
    'link_with': mkl_builds,
    'c_args': mkl_headers,
    'cpp_args': mkl_headers,
    'link_args': ['-Wl,-L,' + import('fs').parent(mkl_paths[1]), '-l:' + mkl_runtime],
  }}
endif

foreach name, extra : modules
  py.extension_module(name, name + '.pyx', install: true, subdir: 'mklpack/_bindings/numpy', kwargs: extra)
endforeach
