engine_and_numpy = declare_dependency(
  include_directories: source_root,
  compile_args: [
    '-isystem', numpy_include,
    '-DNPY_NO_DEPRECATED_API=NPY_1_23_API_VERSION',
    '-DNPY_TARGET_VERSION=NPY_1_23_API_VERSION',
  ],
  link_with: engine,
)
on_the_engine = {'dependencies': engine_and_numpy, 'install_rpath': has_run_paths ? '$ORIGIN/../../_engine' : ''}

subdir('numpy')
subdir('onnxruntime')

# It is nearly all calls of Python's interface, which -O2 takes far longer to compile, and makes no quicker.
py.extension_module('door', 'torch/door.pyx', override_options: ['optimization=1'],
                    install: true, subdir: 'mklpack/_bindings/torch', kwargs: on_the_engine)
