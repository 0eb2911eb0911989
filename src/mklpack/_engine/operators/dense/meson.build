engine_sources += files('dense.cpp', 'sums.cpp')
