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
add_compile_options(
  "$<$<COMPILE_LANGUAGE:CXX>:-ffp-contract=off;-fno-trapping-math;-fno-math-errno;-Wall;-Wextra>")

add_library(bindings OBJECT csrc/bindings/gate.cpp csrc/bindings/jobs.cpp)
target_link_libraries(bindings PUBLIC pybind11::module)

pybind11_add_module(_cpu NO_EXTRAS
  csrc/bindings/cpu_module.cpp csrc/bindings/watch.cpp
  csrc/core/isa.cpp csrc/core/threads.cpp
  csrc/cpu/ema.cpp csrc/cpu/fold.cpp csrc/cpu/rnn.cpp)
target_link_libraries(_cpu PRIVATE bindings)
