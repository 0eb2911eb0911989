in_order_kernels += files('../../kernels/convolution/table.cpp')
engine_sources += files('convolution.cpp', 'direct.cpp', 'job.cpp', 'products.cpp', 'toom_cook.cpp', 'windows.cpp')
