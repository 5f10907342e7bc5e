# The native modules. They need Python and pybind11, and neither include nor link torch.
cmake_minimum_required(VERSION 3.24)
project(torchfast LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

include_directories(csrc)
# Without fused multiply-adds every instruction set gives the same bits. The two other flags
# change no value; they let loops with selects and square roots vectorise.
set(flags -ffp-contract=off -fno-trapping-math -fno-math-errno -Wall -Wextra)
if(MSVC)
  # It compiles for one instruction set, so the build takes that of the machine that it runs on.
  include(CheckCXXSourceRuns)
  check_cxx_source_runs("#include \"${CMAKE_SOURCE_DIR}/csrc/core/compiler.h\"
    int main() { return !torchfast::this_processor().has_avx2; }" HAS_AVX2)
  set(flags /fp:precise /Zc:preprocessor /permissive- /utf-8 /bigobj)
  if(HAS_AVX2)
    list(APPEND flags /arch:AVX2)
  endif()
endif()
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${flags}>")
# The expression keeps Visual Studio from adding a folder for the configuration.
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY "$<1:${CMAKE_BINARY_DIR}>")

add_library(bindings OBJECT csrc/bindings/validator.cpp csrc/bindings/jobs.cpp csrc/bindings/optim.cpp)
target_link_libraries(bindings PUBLIC pybind11::module)

pybind11_add_module(_cpu NO_EXTRAS
  csrc/bindings/cpu_module.cpp csrc/bindings/dict_version.cpp csrc/bindings/change_detector.cpp
  csrc/core/isa.cpp csrc/core/threads.cpp
  csrc/cpu/batch_norm.cpp csrc/cpu/ema.cpp csrc/cpu/fold.cpp csrc/cpu/optim.cpp csrc/cpu/rnn.cpp)
target_link_libraries(_cpu PRIVATE bindings)

if(TORCHFAST_CUDA)
  include(cmake/architectures.cmake)
  enable_language(CUDA)
  set(CMAKE_CUDA_STANDARD 17)
  find_package(CUDAToolkit REQUIRED)
  pybind11_add_module(_cuda NO_EXTRAS
    csrc/bindings/cuda_module.cpp csrc/cuda/batch_norm.cu csrc/cuda/ema.cu csrc/cuda/ema_lists.cu
    csrc/cuda/fold.cu csrc/cuda/optim.cu csrc/cuda/rnn.cu)
  target_link_libraries(_cuda PRIVATE bindings CUDA::cudart_static)
  # The runtime's symbols stay private, so that they never meet those of torch's runtime.
  target_link_options(_cuda PRIVATE "$<$<PLATFORM_ID:Linux>:LINKER:--exclude-libs,ALL>")
  target_compile_options(_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:--fmad=false;--threads=0>")
endif()

if(TORCHFAST_TESTS)
  unset(CMAKE_LIBRARY_OUTPUT_DIRECTORY)
  add_subdirectory(tests/native)
endif()
