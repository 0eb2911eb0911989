subdir('_engine')
subdir('_bindings')

py.extension_module('cython_api', 'cython_api.pyx', dependencies: engine_and_numpy,
                    install_rpath: has_run_paths ? '$ORIGIN/_engine' : '', install: true, subdir: 'mklpack')

# Python, stubs and the public .pxd. The folder is installed whole, so that an editable install sees new files, less
# whatever else a work tree has gathered.
list_strays = '''
import os
os.chdir(os.path.join(os.environ["MESON_SOURCE_ROOT"], os.environ["MESON_SUBDIR"]))
for folder, _, names in os.walk("."):
    strays = [name for name in names if not name.endswith((".py", ".pyi", ".typed", "cython_api.pxd"))]
    for name in ["__pycache__", *strays]:
        print(os.path.normpath(os.path.join(folder, name)))
'''
strays = run_command(py, '-c', list_strays, check: true).stdout().splitlines()
install_subdir(
  meson.current_source_dir(),
  install_dir: py.get_install_dir() / 'mklpack',
  strip_directory: true,
  install_tag: 'python-runtime',
  exclude_directories: ['_engine', '_bindings/cimport', '_bindings/onnxruntime'] + strays,
  exclude_files: strays,
)
