cmake_minimum_required(VERSION 3.20)
project(opweld_text LANGUAGES CXX)

option(OPWELD_SANITIZE "Build with AddressSanitizer and UBSan" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

add_compile_options(-Wall -Wextra)
if(OPWELD_SANITIZE)
  add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all -g1 -Og)
  add_link_options(-fsanitize=address,undefined)
endif()

pybind11_add_module(_tokens NO_EXTRAS cpp/scanner.cpp cpp/tokens.cpp)

install(TARGETS _tokens DESTINATION opweld_text)
