engine_sources += files('blocks.cpp', 'caches.cpp', 'crew.cpp', 'team.cpp')
