kernel_includes = include_directories('..')

products = ['gemm/floats', 'gemm/plain', 'gemm/integers', 'gemm/bfloat16']
all_sources = products + ['pointwise/activations', 'pointwise/norm', 'pointwise/softmax', 'rnn/cells', 'table']

# GCC interleaves independent chains of vector maths only when asked. In a product's tile that would cause spills.
interleave = meson.get_compiler('cpp').get_supported_arguments('-fschedule-insns', '-fsched-pressure')
source_flags = {'pointwise/activations': interleave, 'pointwise/softmax': interleave, 'rnn/cells': interleave}

# name: [vector bytes, sources, compiler flags]. dispatch.cpp lists the same builds.
builds = {'generic': [16, all_sources, []]}
dispatch_flags = []
if x86
  avx2 = ['-mavx2', '-mfma']
  avx512 = avx2 + ['-mavx512f', '-mavx512bw', '-mavx512dq', '-mavx512vl']
  # GCC 12 warns about its own AVX-512 headers (GCC bug 105593).
  avx512 += meson.get_compiler('cpp').get_supported_arguments('-Wno-maybe-uninitialized', '-Wno-uninitialized')
  builds += {
    'avx2': [32, all_sources, avx2],
    'avx512': [64, all_sources, avx512],
    'avx2_vnni': [32, ['gemm/integers'], avx2 + ['-DMKLPACK_DOT']],
    'avx512_vnni': [64, ['gemm/integers', 'gemm/winograd'], avx512 + ['-mavx512vnni', '-DMKLPACK_DOT']],
    'avx512_bf16': [64, ['gemm/bfloat16'], avx512 + ['-mavx512bf16', '-DMKLPACK_DOT']],
  }
  if get_option('emulate_avx512')
    emulated = avx2 + ['-Wno-psabi', '-O1']
    dispatch_flags += '-DMKLPACK_EMULATE_AVX512'
    builds += {
      'emulated': [64, all_sources, emulated],
      'emulated_bf16': [64, ['gemm/bfloat16'], emulated + ['-DMKLPACK_DOT']],
    }
  endif
else
  # For Arm, GCC interleaves unless it is told not to.
  foreach source : products
    source_flags += {source: meson.get_compiler('cpp').get_supported_arguments('-fno-schedule-insns')}
  endforeach
  builds += {'arm_dot': [16, ['gemm/integers'], ['-march=armv8.2-a+dotprod', '-DMKLPACK_DOT']]}
endif

kernel_libraries = [
  static_library('dispatch', 'dispatch.cpp', include_directories: kernel_includes, cpp_args: dispatch_flags, gnu_symbol_visibility: 'hidden'),
]
foreach name, build : builds
  flags = ['-DMKLPACK_ISA=' + name, '-DMKLPACK_VECTOR_BYTES=@0@'.format(build[0])] + build[2]
  foreach source : build[1]
    kernel_libraries += static_library(
      name + '_' + source.underscorify(), source + '.cpp',
      include_directories: kernel_includes,
      cpp_args: flags + source_flags.get(source, []),
      gnu_symbol_visibility: 'hidden',
    )
  endforeach
endforeach
