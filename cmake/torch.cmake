# Defines torch::cpu, torch::python and TORCH_VERSION for the torch of the Python being built for.
# find_package(Torch) is avoided: for the PyPI wheel it demands a CUDA toolkit that fxx never uses.

execute_process(
  COMMAND ${Python_EXECUTABLE} -c [[
import importlib.metadata, importlib.util, sys
package = importlib.util.find_spec("torch").submodule_search_locations[0]
print(importlib.metadata.version("torch"), package, sys.prefix, sep=";", end="")]]
  OUTPUT_VARIABLE torch_facts
  RESULT_VARIABLE torch_status)
if(NOT torch_status EQUAL 0)
  message(FATAL_ERROR "fxx builds against torch, which ${Python_EXECUTABLE} does not have.")
endif()

# The rest are the places to look: PyPI keeps everything in the package, conda in the prefix.
list(POP_FRONT torch_facts TORCH_VERSION)
if(TORCH_VERSION VERSION_LESS 2.11)
  message(FATAL_ERROR "fxx needs torch 2.11 or later, and found ${TORCH_VERSION}.")
endif()
set(torch_search PATHS ${torch_facts} NO_DEFAULT_PATH NO_CACHE REQUIRED)

find_path(torch_headers ATen/ATen.h PATH_SUFFIXES include ${torch_search})
find_path(torch_python_headers torch/csrc/Exceptions.h PATH_SUFFIXES include ${torch_search})
foreach(library c10 torch_cpu torch_python)
  find_library(${library}_file ${library} PATH_SUFFIXES lib ${torch_search})
endforeach()

# pybind11 must be the one that torch was built with, or the two would not share their types.
find_path(pybind11_headers pybind11/pybind11.h PATH_SUFFIXES include ${torch_search})

add_library(torch::cpu INTERFACE IMPORTED)
target_include_directories(torch::cpu INTERFACE ${torch_headers})
target_link_libraries(torch::cpu INTERFACE ${torch_cpu_file} ${c10_file})

add_library(torch::python INTERFACE IMPORTED)
target_include_directories(torch::python INTERFACE ${torch_python_headers} ${pybind11_headers})
target_link_libraries(torch::python INTERFACE ${torch_python_file} torch::cpu)
