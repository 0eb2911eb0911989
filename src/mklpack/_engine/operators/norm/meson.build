engine_sources += files('batch_norm.cpp', 'instance_norm.cpp')
in_order_kernels += files('../../kernels/norm/table.cpp')
