project('decoding', 'c', 'cython')

py = import('python').find_installation(pure: false)
mklpack_include = run_command(py, '-c', 'import mklpack; print(mklpack.get_include())', check: true).stdout().strip()

foreach name : ['decoding', 'fitting']
  py.extension_module(name, name + '.pyx', cython_args: ['-I', mklpack_include], install: true)
endforeach
