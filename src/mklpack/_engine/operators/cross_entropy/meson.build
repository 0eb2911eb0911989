engine_sources += files('cross_entropy.cpp')
interleaved_kernels += files('../../kernels/cross_entropy/table.cpp')
