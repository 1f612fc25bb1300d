# Defines json::headers: nlohmann/json from the Python being built for, or else from the system.

execute_process(
  COMMAND ${Python_EXECUTABLE} -c [[
import importlib.util
print(*importlib.util.find_spec("nlohmann_json").submodule_search_locations, end="")]]
  OUTPUT_VARIABLE json_package
  ERROR_QUIET)
find_path(json_headers nlohmann/json.hpp HINTS ${json_package} PATH_SUFFIXES include NO_CACHE)
if(NOT json_headers)
  message(FATAL_ERROR "fxx needs nlohmann/json: install nlohmann-json with pip, or your system's package.")
endif()

add_library(json::headers INTERFACE IMPORTED)
target_include_directories(json::headers INTERFACE ${json_headers})
