cmake_minimum_required(VERSION 3.20)
project(opweld_trees LANGUAGES CXX)

option(OPWELD_SANITIZE "Build with AddressSanitizer and UBSan" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

add_compile_options(-Wall -Wextra -fno-math-errno)
if(OPWELD_SANITIZE)
  add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all -g1 -Og)
  add_link_options(-fsanitize=address,undefined)
endif()

pybind11_add_module(_kernel NO_EXTRAS cpp/ensemble.cpp cpp/forest.cpp cpp/leaves.cpp cpp/module.cpp cpp/scores.cpp
                    cpp/bottom_up.cpp cpp/traversal.cpp)

set(instruction_sets baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_compile_definitions(_kernel PRIVATE TREES_X86)
  list(APPEND instruction_sets avx2 avx512)
  set(avx2_flags -mavx2)
  # GCC 12 warns of the undefined vectors in its own intrinsics.
  set(avx512_flags -mavx512f -mavx512bw -mavx512dq -mavx512vl -Wno-uninitialized)
endif()
foreach(isa IN LISTS instruction_sets)
  add_library(ukernels_${isa} OBJECT cpp/ukernels.cpp)
  target_compile_definitions(ukernels_${isa} PRIVATE TREES_UKERNELS=${isa}_ukernels)
  target_compile_options(ukernels_${isa} PRIVATE ${${isa}_flags})
  target_link_libraries(_kernel PRIVATE ukernels_${isa})
endforeach()

install(TARGETS _kernel DESTINATION opweld_trees)
