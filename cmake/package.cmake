# What C++ users get: libfxx, its header, its CMake package and fxx-run. None of them needs Python.

include(CMakePackageConfigHelpers)

file(STRINGS pyproject.toml FXX_VERSION REGEX "^version = ")
string(REGEX MATCH "[0-9.]+" FXX_VERSION "${FXX_VERSION}")
string(REGEX MATCH "^[0-9]+\\.[0-9]+" FXX_TORCH_VERSION "${TORCH_VERSION}")
cmake_path(GET torch_cpu_file PARENT_PATH torch_libraries)
cmake_path(GET torch_libraries PARENT_PATH FXX_TORCH_ROOT)

fxx_sources(api_sources api)
add_library(fxx SHARED ${api_sources})
target_include_directories(fxx PUBLIC include)
target_include_directories(fxx SYSTEM INTERFACE ${torch_headers}/torch/csrc/api/include)
target_link_libraries(fxx PUBLIC torch::cpu PRIVATE fxx_core json::headers)
target_link_options(fxx PRIVATE LINKER:--no-undefined)
target_compile_definitions(fxx PRIVATE FXX_VERSION="${FXX_VERSION}")

fxx_sources(cli_sources cli)
add_executable(fxx-run ${cli_sources} src/fxx/archive/atomic_file.cpp)
target_include_directories(fxx-run PRIVATE src)
target_link_libraries(fxx-run PRIVATE fxx json::headers ${CMAKE_DL_LIBS})

if(SKBUILD)
  # The package is site-packages/fxx, beside torch. Conda has libtorch in the prefix instead.
  set(package fxx/)
  set(programs ${SKBUILD_SCRIPTS_DIR})
  set(library_paths $ORIGIN/../../torch/lib $ORIGIN/../../../..)
  set(program_paths $ORIGIN/../lib)
  set(python python${Python_VERSION_MAJOR}.${Python_VERSION_MINOR})
  foreach(site lib/${python}/site-packages lib64/${python}/site-packages lib/${python}/dist-packages)
    list(APPEND program_paths $ORIGIN/../${site}/fxx/lib $ORIGIN/../${site}/torch/lib)
  endforeach()
  # The torch that a wheel is built against may be in a temporary folder.
  set(FXX_TORCH_ROOT "")
else()
  set(package "")
  set(programs bin)
  set(library_paths $ORIGIN ${torch_libraries})
  set(program_paths $ORIGIN/../lib ${torch_libraries})
endif()
set_target_properties(fxx PROPERTIES INSTALL_RPATH "${library_paths}")
set_target_properties(fxx-run PROPERTIES INSTALL_RPATH "${program_paths}")

configure_file(cmake/fxxConfig.cmake.in package/fxxConfig.cmake @ONLY)
write_basic_package_version_file(package/fxxConfigVersion.cmake VERSION ${FXX_VERSION}
                                 COMPATIBILITY SameMinorVersion)
install(TARGETS fxx DESTINATION ${package}lib COMPONENT cpp)
install(TARGETS fxx-run DESTINATION ${programs} COMPONENT cpp)
install(DIRECTORY include/fxx DESTINATION ${package}include COMPONENT cpp)
install(DIRECTORY ${PROJECT_BINARY_DIR}/package/ DESTINATION ${package}lib/cmake/fxx COMPONENT cpp)
