engine_sources += files(
  'backward.cpp', 'driver.cpp', 'forward.cpp', 'plan.cpp', 'schedule.cpp', 'stack.cpp', 'stream.cpp', 'tape.cpp',
  'time_loop.cpp',
)
