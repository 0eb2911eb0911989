engine_sources += files('blocks.cpp', 'crew.cpp', 'team.cpp')

# Apart from the engine's one unit, so that the system's headers meet none of our names.
system_library = static_library(
  'system', host_machine.system() + '.cpp',
  include_directories: source_root,
  dependencies: system_dependencies,
  gnu_symbol_visibility: 'hidden',
)
