engine_sources += files('causal_convolution.cpp', 'gated_norm.cpp', 'linear_scan.cpp', 'state_space.cpp')
interleaved_kernels += files('../../kernels/scan/table.cpp')
in_order_kernels += files('../../kernels/scan/products.cpp')
