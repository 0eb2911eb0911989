source_root = include_directories('..')

# Each operator adds its sources to the engine's, and those of its kernels to one of two lists: `interleaved_kernels`
# for long chains of vector maths, and `in_order_kernels` for the rest. See kernels/meson.build.
engine_sources = files(
  'rules/precision.cpp', 'rules/worth.cpp', 'weights/backend.cpp', 'weights/matrix.cpp',
  'weights/shared_packs.cpp', 'weights/weights.cpp',
)
in_order_kernels = []
interleaved_kernels = []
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
  link_whole: kernel_libraries + system_library,
  cpp_args: '-fno-tree-slp-vectorize',  # as for Cython's code
  gnu_symbol_visibility: 'hidden',
  override_options: ['unity=on', 'unity_size=100'],  # quicker to compile, and a step's small functions are inlined
  install: true,
  install_dir: py.get_install_dir() / engine_folder,
  install_tag: 'python-runtime',
)
