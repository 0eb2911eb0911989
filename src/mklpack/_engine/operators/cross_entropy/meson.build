kernel_units += {'cross_entropy': [files('../../kernels/cross_entropy/table.cpp'), in_order]}
