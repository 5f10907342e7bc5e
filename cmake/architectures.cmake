# Sets CMAKE_CUDA_ARCHITECTURES: from TORCH_CUDA_ARCH_LIST, else the visible GPUs, else a broad list.

set(requested "$ENV{TORCH_CUDA_ARCH_LIST}")
if(NOT requested)
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
    OUTPUT_VARIABLE visible RESULT_VARIABLE failed ERROR_QUIET)
  if(failed EQUAL 0)
    string(REGEX REPLACE "([0-9]+\\.[0-9])" "\\1+PTX" requested "${visible}")
  endif()
endif()
if(NOT requested)
  set(requested "7.5 8.0 9.0+PTX")  # 8.6 and 8.9 run 8.0's code; later cards compile the PTX
endif()

set(names Volta Turing Ampere Ada Hopper Blackwell)
set(numbers 7.0 7.5 8.0 8.9 9.0 10.0)
foreach(name number IN ZIP_LISTS names numbers)
  string(REPLACE ${name} ${number}+PTX requested "${requested}")
endforeach()

set(CMAKE_CUDA_ARCHITECTURES "")
string(REGEX MATCHALL "[^ ,;\r\n]+" entries "${requested}")
foreach(entry IN LISTS entries)
  if(NOT entry MATCHES "^([0-9]+)\\.([0-9][af]?)(\\+PTX)*$")
    message(FATAL_ERROR "TORCH_CUDA_ARCH_LIST has '${entry}'; it must read like '8.0 9.0+PTX'")
  endif()
  list(APPEND CMAKE_CUDA_ARCHITECTURES ${CMAKE_MATCH_1}${CMAKE_MATCH_2}-real)
  if(CMAKE_MATCH_3)
    list(APPEND CMAKE_CUDA_ARCHITECTURES ${CMAKE_MATCH_1}${CMAKE_MATCH_2}-virtual)
  endif()
endforeach()
list(REMOVE_DUPLICATES CMAKE_CUDA_ARCHITECTURES)
message(STATUS "CUDA architectures: ${CMAKE_CUDA_ARCHITECTURES}")
