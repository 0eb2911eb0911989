engine_sources += files('batch_norm.cpp', 'group_norm.cpp')
