engine_sources += files('pooling.cpp')
in_order_kernels += files('../../kernels/pooling/table.cpp')
