kernel_units += {'convolution': [files('../../kernels/convolution/table.cpp'), in_order]}
engine_sources += files('convolution.cpp', 'direct.cpp', 'job.cpp', 'products.cpp', 'toom_cook.cpp', 'windows.cpp')
