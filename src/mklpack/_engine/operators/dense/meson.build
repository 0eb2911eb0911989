engine_sources += files('dense.cpp', 'product.cpp', 'sums.cpp')
