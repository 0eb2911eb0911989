engine_sources += files('pointwise.cpp')
