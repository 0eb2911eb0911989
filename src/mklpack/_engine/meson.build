source_root = include_directories('..')

# The kernels of one instruction set are compiled in a few units, since reading the intrinsics' header takes as long as
# a small source. A unit of long chains of vector maths asks GCC to interleave them; in a tile that would cause spills.
compiler = meson.get_compiler('cpp')
interleave = compiler.get_supported_arguments('-fschedule-insns', '-fsched-pressure')
in_order = compiler.get_supported_arguments('-fno-schedule-insns')  # for Arm, the default is to interleave

# Each operator adds its sources, and any unit of kernels that it has: name: [sources, compiler flags].
engine_sources = files(
  'rules/precision.cpp', 'rules/worth.cpp', 'weights/backend.cpp', 'weights/matrix.cpp',
  'weights/shared_packs.cpp', 'weights/weights.cpp',
)
kernel_units = {}
operators = [
  'convolution', 'cross_entropy', 'dense', 'formula', 'gating', 'norm', 'padding', 'pointwise', 'pooling', 'recurrent',
  'scan', 'transpose',
]
foreach operator : operators
  subdir('operators' / operator)
endforeach
subdir('system')
subdir('kernels')

# The engine is one shared library, so that all the doors share its threads and its memory.
engine_folder = 'mklpack/_engine'
engine = shared_library(
  'mklpack', engine_sources,
  include_directories: source_root,
  link_whole: kernel_libraries,
  dependencies: dependency('threads'),
  cpp_args: '-fno-tree-slp-vectorize',  # as for Cython's code
  gnu_symbol_visibility: 'hidden',
  override_options: ['unity=on', 'unity_size=100'],  # quicker to compile, and a step's small functions are inlined
  install: true,
  install_dir: py.get_install_dir() / engine_folder,
  install_tag: 'python-runtime',
)
