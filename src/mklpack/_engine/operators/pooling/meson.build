engine_sources += files('pooling.cpp')
kernel_units += {'pooling': [files('../../kernels/pooling/table.cpp'), in_order]}
