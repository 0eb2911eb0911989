kernel_units += {'formula': [files('../../kernels/formula/table.cpp'), in_order]}
