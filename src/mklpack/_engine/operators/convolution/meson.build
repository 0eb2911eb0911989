kernel_units += {'convolution': [files('../../kernels/convolution/table.cpp'), in_order]}
