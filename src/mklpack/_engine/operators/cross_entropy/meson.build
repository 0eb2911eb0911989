engine_sources += files('cross_entropy.cpp')
kernel_units += {'cross_entropy': [files('../../kernels/cross_entropy/table.cpp'), interleave]}
