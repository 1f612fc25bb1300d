# cmake -S . -B build -DCMAKE_PREFIX_PATH="$(python -c 'import fxx; print(fxx.cmake_prefix_path)')"
# cmake --build build && build/classifier .
cmake_minimum_required(VERSION 3.18)
project(classifier LANGUAGES CXX)

find_package(fxx 0.1 REQUIRED)

foreach(program classifier chat)
  add_executable(${program} ${program}.cpp)
  target_link_libraries(${program} PRIVATE fxx::fxx)
endforeach()
