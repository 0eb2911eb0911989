subdir('_kernels')
subdir('_core')

# Python, stubs and the public .pxd; the compiled modules install themselves.
install_subdir(
  meson.current_source_dir(),
  install_dir: py.get_install_dir() / 'mklpack',
  strip_directory: true,
  install_tag: 'python-runtime',
  exclude_directories: ['_core', '_kernels', '_runtime', '__pycache__', 'bench/__pycache__', 'recurrent/__pycache__'],
  exclude_files: ['meson.build'],
)
