kernel_units += {'scan': [files('../../kernels/scan/table.cpp'), in_order]}
