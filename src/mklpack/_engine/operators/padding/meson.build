engine_sources += files('padding.cpp')
