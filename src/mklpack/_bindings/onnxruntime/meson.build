# ONNX Runtime loads this library, and Python never imports it. It is built as a module so that Python can find it.
py.extension_module(
  'onnx_operators',
  'call.cpp', 'checksum.cpp', 'host.cpp', 'library.cpp', 'node.cpp', 'registry.cpp', 'session.cpp',
  'stored_weights.cpp', 'tensor.cpp',
  # The operators:
  'cell.cpp',
  'cell_loop.cpp',
  'convolution.cpp',
  'dense.cpp',
  'formula.cpp',
  'guard.cpp',
  'packed_layer.cpp',
  'recurrent.cpp',
  include_directories: source_root,
  link_with: engine,
  # So that a copy from an editable install also finds the engine beside it.
  build_rpath: has_run_paths ? '$ORIGIN' : '',
  install_rpath: has_run_paths ? '$ORIGIN' : '',
  override_options: ['cpp_eh=default', 'unity=on', 'unity_size=100'],
  install: true,
  subdir: engine_folder,
)
