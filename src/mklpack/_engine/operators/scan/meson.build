engine_sources += files('causal_convolution.cpp', 'gated_norm.cpp', 'linear_scan.cpp', 'state_space.cpp')
kernel_units += {
  'scan': [files('../../kernels/scan/table.cpp'), interleave],
  'scan_products': [files('../../kernels/scan/products.cpp'), in_order],
}
