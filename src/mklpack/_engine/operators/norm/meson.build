engine_sources += files('batch_norm.cpp', 'instance_norm.cpp')
