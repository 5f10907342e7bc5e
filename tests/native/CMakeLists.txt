# The CUDA sources, compiled as C++ against a runtime that loops over the grid.
set(root ${PROJECT_SOURCE_DIR}/csrc)
file(GLOB emulated CONFIGURE_DEPENDS ${root}/cuda/*.cu)
set_source_files_properties(${emulated} PROPERTIES LANGUAGE CXX)
include_directories(BEFORE emulated)

pybind11_add_module(emulated_cuda NO_EXTRAS
  emulated/deferral.cpp ${root}/bindings/cuda_module.cpp ${emulated})
target_link_libraries(emulated_cuda PRIVATE bindings)
target_compile_options(emulated_cuda PRIVATE -O1)
# Optimising pybind11's templates takes longer than the tests spend in them.
target_compile_options(bindings PRIVATE -O0)
set_source_files_properties(${root}/bindings/cuda_module.cpp PROPERTIES COMPILE_OPTIONS -O0)
set_target_properties(emulated_cuda PROPERTIES OUTPUT_NAME _cuda)

add_executable(kernels kernels.cpp ${emulated}
  ${root}/core/isa.cpp ${root}/core/threads.cpp
  ${root}/cpu/batch_norm.cpp ${root}/cpu/ema.cpp ${root}/cpu/fold.cpp ${root}/cpu/optim.cpp ${root}/cpu/rnn.cpp)
set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
target_compile_options(kernels PRIVATE -O1 ${sanitizers})
target_link_options(kernels PRIVATE ${sanitizers} -pthread)
