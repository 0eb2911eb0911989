engine_sources += files('gating.cpp')
