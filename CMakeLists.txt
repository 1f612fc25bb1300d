cmake_minimum_required(VERSION 3.26)
project(fxx LANGUAGES CXX)

option(FXX_TESTS "Build the C++ tests" OFF)
option(CMAKE_UNITY_BUILD "Compile each folder as one file" ON)
option(FXX_SANITIZE "Build with AddressSanitizer and UBSan" OFF)
option(FXX_FUZZ "Build the fuzzers, with Clang and its sanitizers" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
string(REPLACE "-O3" "-O2" CMAKE_CXX_FLAGS_RELEASE "${CMAKE_CXX_FLAGS_RELEASE}")
add_compile_options(-fno-plt -Wall -Wextra -Wno-missing-field-initializers)
# GCC 12 raises these falsely inside std::string and std::variant.
add_compile_options("$<$<CXX_COMPILER_ID:GNU>:-Wno-restrict;-Wno-maybe-uninitialized>")
# libtorch hides the type information that a check of virtual pointers would need.
set(sanitizers -fsanitize=address,undefined -fno-sanitize=vptr -fno-sanitize-recover=all)
if(FXX_SANITIZE)
  add_compile_options(-g1 ${sanitizers})
  add_link_options(${sanitizers})
endif()
if(FXX_FUZZ)
  add_compile_options(-O1 -gline-tables-only -fsanitize=fuzzer-no-link ${sanitizers})
endif()

find_program(CCACHE ccache)
if(CCACHE)
  # With a base directory, checkouts in different folders share their cache entries.
  set(CMAKE_CXX_COMPILER_LAUNCHER ${CMAKE_COMMAND} -E env CCACHE_BASEDIR=${PROJECT_SOURCE_DIR}
                                  CCACHE_DEPEND=1 CCACHE_SLOPPINESS=pch_defines,time_macros ${CCACHE})
endif()

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
include(cmake/torch.cmake)
include(cmake/json.cmake)
find_package(ZLIB REQUIRED)

# Torch's headers take most of the time of a file, so each of these folders is compiled as one.
function(fxx_sources result)
  foreach(folder ${ARGN})
    file(GLOB_RECURSE files CONFIGURE_DEPENDS src/fxx/${folder}/*.cpp)
    string(REPLACE "/" "_" group ${folder})
    set_property(SOURCE ${files} PROPERTY UNITY_GROUP ${group})
    list(APPEND all ${files})
  endforeach()
  list(REMOVE_DUPLICATES all)
  set(${result} ${all} PARENT_SCOPE)
endfunction()
set(common_headers <ATen/core/dispatch/Dispatcher.h> <torch/library.h> <algorithm> <deque> <map>
                   <ranges> <set> <span>)

# An object library, because an archive would drop the objects that only register operators.
fxx_sources(core_sources ir ops shape shape/rules record interpreter passes targets plan plan/rules
            training runtime archive)
include(cmake/kernels.cmake)
add_library(fxx_core OBJECT ${core_sources})
target_include_directories(fxx_core PUBLIC src)
target_link_libraries(fxx_core PUBLIC torch::cpu PRIVATE json::headers ZLIB::ZLIB)
target_precompile_headers(fxx_core PRIVATE ${common_headers})

fxx_sources(python_sources python/cpython python/convert python/model python/objects python/codegen
            python/export python/trace python/compile python/bindings)
Python_add_library(_C MODULE WITH_SOABI ${python_sources})
target_link_libraries(_C PRIVATE fxx_core torch::python)
target_precompile_headers(_C PRIVATE <pybind11/pybind11.h> ${common_headers})
target_link_options(_C PRIVATE LINKER:--wrap=__cxa_guard_acquire)  # See python/cpython/statics.cpp.

configure_file(cmake/_build_info.py.in _build_info.py @ONLY)
install(TARGETS _C DESTINATION fxx)
install(FILES ${PROJECT_BINARY_DIR}/_build_info.py DESTINATION fxx)
include(cmake/package.cmake)
set_target_properties(fxx_core _C fxx fxx-run PROPERTIES UNITY_BUILD_MODE GROUP
                                                         UNITY_BUILD_RELOCATABLE ON)

if(FXX_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
if(FXX_FUZZ)
  add_subdirectory(tests/fuzz)
endif()
