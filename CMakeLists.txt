cmake_minimum_required(VERSION 3.18)
project(jitattn LANGUAGES CXX)

find_package(Python COMPONENTS Interpreter REQUIRED)
find_package(tvm_ffi CONFIG REQUIRED)
execute_process(
  COMMAND ${Python_EXECUTABLE} -c "import nvidia.cuda_runtime as m; print(m.__path__[0], end='')"
  OUTPUT_VARIABLE CUDA_HEADERS)

# The driver is opened at run time, so the library builds and loads on a host with no GPU.
add_library(launcher MODULE
  jitattn/runtime/csrc/copy.cc
  jitattn/runtime/csrc/counters.cc
  jitattn/runtime/csrc/launch.cc
  jitattn/runtime/csrc/lengths.cc
  jitattn/runtime/csrc/signature.cc)
set_target_properties(launcher PROPERTIES PREFIX "lib" CXX_VISIBILITY_PRESET hidden)
target_compile_features(launcher PRIVATE cxx_std_17)
target_compile_options(launcher PRIVATE -Wall -Wextra)
target_include_directories(launcher SYSTEM PRIVATE ${CUDA_HEADERS}/include)
target_link_libraries(launcher PRIVATE tvm_ffi::header tvm_ffi::shared ${CMAKE_DL_LIBS})
install(TARGETS launcher DESTINATION jitattn/runtime)

# An editable install reads the templates from the checkout.
if(NOT SKBUILD_STATE STREQUAL "editable")
  install(DIRECTORY templates DESTINATION jitattn PATTERN "__pycache__" EXCLUDE)
endif()
