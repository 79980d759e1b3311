cmake_minimum_required(VERSION 3.20)
project(opweld_ml LANGUAGES CXX)

option(OPWELD_SANITIZE "Build with AddressSanitizer and UBSan" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

add_compile_options(-Wall -Wextra -fno-math-errno -fno-trapping-math -ffp-contract=fast -fopenmp-simd)
if(OPWELD_SANITIZE)
  add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all -g1 -Og)
  add_link_options(-fsanitize=address,undefined)
endif()

pybind11_add_module(_kernels NO_EXTRAS cpp/lookup.cpp cpp/module.cpp cpp/python_objects.cpp cpp/svm.cpp)

set_target_properties(_kernels PROPERTIES UNITY_BUILD ON)  # pybind11 is then compiled once

install(TARGETS _kernels DESTINATION opweld_ml)
