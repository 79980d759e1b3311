# Adds the kernels in cpp/onednn to _native, if oneDNN is found.

# Sets dnnl_DIR to an installed oneDNN that is newer than Intel's wheel, uses OpenMP and no GPU, and loads in this Python.
function(prefer_installed_onednn)
  find_library(library dnnl NO_CACHE)
  cmake_path(REPLACE_FILENAME library cmake/dnnl OUTPUT_VARIABLE config_directory)
  if(NOT library OR NOT EXISTS "${config_directory}/dnnl-config.cmake")
    return()
  endif()
  include("${config_directory}/dnnl-config-version.cmake")
  file(READ "${config_directory}/dnnl-config.cmake" config)
  if(PACKAGE_VERSION VERSION_LESS_EQUAL 3.2.0 OR NOT config MATCHES "DNNL_CPU_RUNTIME \"OMP\".*DNNL_GPU_RUNTIME \"NONE\"")
    return()
  endif()
  # The package bundles a copy, which does not find the libraries beside the original.
  set(copy "${CMAKE_CURRENT_BINARY_DIR}/libdnnl-probe.so")
  file(COPY_FILE "${library}" "${copy}")
  execute_process(COMMAND "${Python_EXECUTABLE}" -c "import ctypes, sys; ctypes.CDLL(sys.argv[1])" "${copy}"
                  RESULT_VARIABLE status ERROR_QUIET)
  if(status EQUAL 0)
    message(STATUS "Using oneDNN ${PACKAGE_VERSION} from ${library}")
    set(dnnl_DIR "${config_directory}" CACHE PATH "The directory of dnnl-config.cmake" FORCE)
  endif()
endfunction()
if(NOT dnnl_DIR AND NOT DEFINED ENV{OPWELD_RELEASE}) # a published wheel must not depend on the build machine
  prefer_installed_onednn()
endif()

# Intel's wheels install beside site-packages, where CMake does not look. Set dnnl_DIR to use another build.
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c
          "import importlib.metadata as m; print(m.distribution('onednn-devel-cpu-gomp').locate_file('../../..').resolve())"
  OUTPUT_VARIABLE wheel_prefix OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
find_package(dnnl 3.2 CONFIG QUIET PATHS "${wheel_prefix}" NO_DEFAULT_PATH)
find_package(dnnl 3.2 CONFIG)
if(NOT dnnl_FOUND)
  message(STATUS "Building without oneDNN: every model runs on opweld's own kernels")
  return()
endif()

file(GLOB onednn_sources CONFIGURE_DEPENDS cpp/onednn/*.cpp)
# One translation unit, so that dnnl.hpp is parsed once.
add_library(onednn_kernels OBJECT ${onednn_sources})
set_target_properties(onednn_kernels PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
get_target_property(headers DNNL::dnnl INTERFACE_INCLUDE_DIRECTORIES)
target_include_directories(onednn_kernels SYSTEM PRIVATE ${headers})
target_link_libraries(_native PRIVATE onednn_kernels)

if(OPWELD_BUNDLE_ONEDNN)
  # Paddle and others ship a libdnnl.so.3 too, and a process gets only the first library of each name.
  find_program(PATCHELF patchelf REQUIRED)
  get_target_property(original DNNL::dnnl LOCATION)
  set(bundled "${CMAKE_CURRENT_BINARY_DIR}/libdnnl-opweld.so")
  add_custom_command(OUTPUT "${bundled}" DEPENDS "${original}"
                     COMMAND "${PATCHELF}" --set-soname libdnnl-opweld.so --output "${bundled}" "${original}")
  target_sources(_native PRIVATE "${bundled}")
  target_link_libraries(_native PRIVATE "${bundled}")
  set_target_properties(_native PROPERTIES INSTALL_RPATH "$ORIGIN")
  # Plugins compile against these.
  find_path(onednn_include oneapi/dnnl/dnnl.h HINTS ${headers} REQUIRED NO_DEFAULT_PATH)
  install(DIRECTORY "${onednn_include}/oneapi/dnnl" DESTINATION opweld_native/include/oneapi)
  file(GLOB short_headers "${onednn_include}/dnnl*.h" "${onednn_include}/dnnl*.hpp")
  install(FILES ${short_headers} DESTINATION opweld_native/include)
  install(PROGRAMS "${bundled}" DESTINATION opweld_native)
  foreach(name onednn dnnl) # Intel's wheel has the first name, and other builds the second
    install(DIRECTORY "${dnnl_DIR}/../../../share/doc/${name}/" DESTINATION opweld_native/onednn-licenses OPTIONAL)
  endforeach()
else()
  target_link_libraries(_native PRIVATE DNNL::dnnl)
  set_target_properties(_native PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
endif()
