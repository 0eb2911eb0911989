engine_sources += files('formula.cpp')
kernel_units += {'formula': [files('../../kernels/formula/table.cpp'), in_order]}
