engine_sources += files('transpose.cpp')
