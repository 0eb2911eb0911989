project(
  'mklpack', 'c', 'cpp', 'cython',
  version: '0.2.0',
  meson_version: '>= 1.3',
  default_options: ['buildtype=release', 'optimization=2', 'b_ndebug=if-release',
                    'warning_level=2', 'c_std=c11', 'cpp_std=c++17', 'cpp_eh=none', 'cpp_rtti=false'],
)

py = import('python').find_installation(pure: false)
# NumPy is not imported: in a cross build it is the other system's.
find_numpy = 'import importlib.util; print(importlib.util.find_spec("numpy").submodule_search_locations[0])'
numpy_include = run_command(py, '-X', 'utf8', '-c', find_numpy, check: true).stdout().strip() / '_core/include'
x86 = host_machine.cpu_family() == 'x86_64'

cpp = meson.get_compiler('cpp')
if host_machine.system() == 'linux'
  system_dependencies = [dependency('threads'), dependency('dl')]
  has_run_paths = true
  mkl_runtime = 'libmkl_rt.so.3'
elif host_machine.system() == 'windows' and x86
  # MSVC has no vector extensions, and GCC does not align the stack for AVX there (its bug 54412).
  if cpp.get_id() != 'clang' or cpp.version().version_compare('<16') or cpp.get_define('__MINGW64__') == ''
    error(
      'On Windows, mklpack is built by Clang 16 or later for MinGW-w64, as in llvm-mingw. This compiler is',
      cpp.get_id(), cpp.version() + '. Install a wheel, or put that Clang on the PATH and set CC=clang and CXX=clang++.',
    )
  endif
  system_dependencies = [declare_dependency(link_args: '-lsynchronization')]
  has_run_paths = false
  mkl_runtime = 'mkl_rt.3.dll'
  add_project_arguments('-DMS_WIN64', language: 'c')  # older pyconfig.h sets it only for MSVC
  add_project_link_arguments('-static', language: ['c', 'cpp'])  # so that no library of the compiler's is needed
else
  error('mklpack builds on Linux, and on Windows for x86-64.')
endif

# Cython generates all the C. It spends its time in Python and in the engine, so -O2 would only take longer to compile.
add_project_arguments('-w', get_option('optimization') == '2' ? ['-O1'] : [], language: 'c')
# Equal bits in every tile need multiply-adds to be fused only where the source says so.
add_project_arguments('-ffp-contract=off', '-fno-math-errno', language: 'cpp')
add_project_arguments(
  '-X', 'language_level=3,cdivision=True,embedsignature=True,boundscheck=@0@'.format(get_option('boundscheck') ? 'True' : 'False'),
  '-I', meson.project_source_root() / 'src',
  language: 'cython',
)

subdir('src/mklpack')
