cmake_minimum_required(VERSION 3.21)
project(opweld_native LANGUAGES C CXX)

option(OPWELD_ONEDNN "Use oneDNN, if it is found" ON)
option(OPWELD_BUNDLE_ONEDNN "Copy oneDNN into the package, under a name of its own" ON)
option(OPWELD_SANITIZE "Build with AddressSanitizer and UBSan" OFF)
option(OPWELD_HOST_ISA_ONLY "Compile the vector code for this CPU's instruction set alone" ${OPWELD_SANITIZE})

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
find_package(Threads REQUIRED)

# -fwrapv: ONNX's integers wrap around.
add_compile_options(-Wall -Wextra -Wno-missing-field-initializers -fno-math-errno -fwrapv)
include_directories(cpp src/opweld_native/include)
if(OPWELD_SANITIZE)
  add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all -g1 -Og)
  add_link_options(-fsanitize=address,undefined)
endif()

file(GLOB_RECURSE sources CONFIGURE_DEPENDS cpp/runtime/*.cpp cpp/gemm/*.cpp cpp/ops/*.cpp cpp/python/*.cpp)
file(GLOB simd_sources CONFIGURE_DEPENDS cpp/ukernels/*.cpp)
pybind11_add_module(_native NO_EXTRAS ${sources})
target_link_libraries(_native PRIVATE gomp Threads::Threads) # see runtime/openmp.cpp
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU)  # Clang would generate calls into another runtime than oneDNN's
  set_source_files_properties(cpp/runtime/openmp.cpp PROPERTIES COMPILE_OPTIONS -fopenmp SKIP_PRECOMPILE_HEADERS ON)
endif()
# Most files spend more time parsing headers than compiling.
target_precompile_headers(_native PRIVATE <algorithm> <atomic> <chrono> <cmath> <functional> <map> <memory> <mutex>
                          <numeric> <optional> <set> <sstream> <variant> <vector>)
file(GLOB python_sources cpp/python/*.cpp)
set_source_files_properties(${python_sources} PROPERTIES UNITY_GROUP python)
set_target_properties(_native PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)

set(instruction_sets baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_compile_definitions(OPWELD_X86)
  list(APPEND instruction_sets avx2 avx512)
  set(avx2_flags -mavx2 -mfma -mf16c)
  set(avx512_flags ${avx2_flags} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mprefer-vector-width=512)
endif()
if(OPWELD_HOST_ISA_ONLY)  # the vector code takes minutes for each instruction set
  file(READ /proc/cpuinfo cpu)
  if(cpu MATCHES " avx512vl")
    set(instruction_sets avx512)
  elseif(cpu MATCHES " avx2")
    set(instruction_sets avx2)
  else()
    set(instruction_sets baseline)
  endif()
endif()
if(NOT instruction_sets MATCHES ";")
  add_compile_definitions(OPWELD_ONLY_ISA=${instruction_sets})
endif()
foreach(isa IN LISTS instruction_sets)
  add_library(simd_${isa} OBJECT ${simd_sources})
  target_compile_definitions(simd_${isa} PRIVATE OPWELD_ISA=${isa})
  # GCC 12 warns of the undefined vectors in its own intrinsics.
  target_compile_options(simd_${isa} PRIVATE ${${isa}_flags} -ffp-contract=fast -fno-trapping-math
                                             -Wno-uninitialized $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
  target_precompile_headers(simd_${isa} PRIVATE cpp/ukernels/vec.h)
  target_link_libraries(_native PRIVATE simd_${isa})
endforeach()

if(OPWELD_ONEDNN)
  include(onednn.cmake)
endif()
if(NOT dnnl_FOUND)
  target_sources(_native PRIVATE cpp/onednn/stub/without_onednn.cpp)
endif()

pybind11_add_module(_lrn NO_EXTRAS cpp/portable/lrn.cpp)

install(TARGETS _native _lrn DESTINATION opweld_native)
