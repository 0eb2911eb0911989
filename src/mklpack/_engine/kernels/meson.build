# The kernels of one instruction set are compiled in two units, since reading the intrinsics' header takes as long as
# a small source. A unit of long chains of vector maths asks for them interleaved; in a tile that would cause spills.
compiler = meson.get_compiler('cpp')
interleave = compiler.get_supported_arguments('-fschedule-insns', '-fsched-pressure')
in_order = compiler.get_supported_arguments('-fno-schedule-insns')  # for Arm, the default is to interleave

# Clang's last scheduler undoes both orders. Without it the source's order stays, unless an earlier one goes by heights.
unscheduled = ['-mllvm', '-enable-misched=false']
by_height = unscheduled
foreach option : ['pre-RA-sched=list-ilp', 'max-sched-reorder=0', 'disable-sched-reg-pressure', 'disable-sched-critical-path']
  by_height += ['-mllvm', '-' + option]
endforeach
if x86 and compiler.get_id() == 'clang' and compiler.has_multi_arguments(by_height)
  interleave = by_height
  in_order = unscheduled
endif

in_order_kernels += files(
  'gemm/floats.cpp', 'gemm/plain.cpp', 'gemm/integers.cpp', 'gemm/bfloat16.cpp', 'table.cpp', 'transpose.cpp',
)
interleaved_kernels += files('pointwise/activations.cpp', 'pointwise/softmax.cpp', 'recurrent/cells.cpp')

# name: [vector bytes, sources of its first unit, compiler flags]. dispatch.cpp lists the same builds.
builds = {'generic': [16, in_order_kernels, []]}
dispatch_flags = []
if x86
  avx2 = ['-mavx2', '-mfma']
  avx512 = avx2 + ['-mavx512f', '-mavx512bw', '-mavx512dq', '-mavx512vl']
  # GCC 12 warns about its own AVX-512 headers (GCC bug 105593).
  avx512 += compiler.get_supported_arguments('-Wno-maybe-uninitialized', '-Wno-uninitialized')
  builds += {
    'avx2': [32, in_order_kernels + files('gemm/vnni.cpp'), avx2],
    'avx512': [64, in_order_kernels + files('gemm/vnni.cpp', 'gemm/winograd.cpp'), avx512],
    'avx512_bf16': [64, files('gemm/bfloat16.cpp'), avx512 + ['-mavx512bf16', '-DMKLPACK_DOT']],
  }
  if get_option('emulate_avx512')
    emulated = avx2 + ['-Wno-psabi', '-O1']
    dispatch_flags += '-DMKLPACK_EMULATE_AVX512'
    builds += {
      'emulated': [64, in_order_kernels, emulated],
      'emulated_bf16': [64, files('gemm/bfloat16.cpp'), emulated + ['-DMKLPACK_DOT']],
    }
  endif
else
  builds += {'arm_dot': [16, files('gemm/integers.cpp'), ['-march=armv8.2-a+dotprod', '-DMKLPACK_DOT']]}
endif

kernel_libraries = [
  static_library(
    'dispatch', 'dispatch.cpp',
    include_directories: source_root, cpp_args: dispatch_flags, gnu_symbol_visibility: 'hidden',
  ),
]
foreach name, build : builds
  flags = ['-DMKLPACK_ISA=' + name, '-DMKLPACK_VECTOR_BYTES=@0@'.format(build[0])] + build[2]
  units = {'in_order': [build[1], in_order]}
  if name in ['generic', 'avx2', 'avx512', 'emulated']
    units += {'interleaved': [interleaved_kernels, interleave]}
  endif
  foreach unit, parts : units
    kernel_libraries += static_library(
      name + '_' + unit, parts[0],
      include_directories: source_root,
      cpp_args: flags + parts[1],
      gnu_symbol_visibility: 'hidden',
      override_options: ['unity=on', 'unity_size=100'],
    )
  endforeach
endforeach
