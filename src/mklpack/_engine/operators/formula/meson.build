engine_sources += files('formula.cpp')
in_order_kernels += files('../../kernels/formula/table.cpp')
