# The vector kernels are built once for each instruction set, and chosen at run time.

set(vector_folder ${PROJECT_SOURCE_DIR}/src/fxx/targets/cpu/vector)
set(vector_sources portable.cpp avx2.cpp avx512.cpp)
list(TRANSFORM vector_sources PREPEND ${vector_folder}/)
# Only a fused multiply-add that the code asks for, so that rounding is eager's.
set_property(SOURCE ${vector_sources} PROPERTY COMPILE_OPTIONS
             -ffp-contract=off -fno-math-errno -fno-trapping-math -ftree-vectorize -Wno-psabi)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c)
  set_property(SOURCE ${vector_folder}/avx2.cpp APPEND PROPERTY COMPILE_OPTIONS ${avx2})
  # GCC 12 warns of its own `_mm512_undefined_ps`.
  set_property(SOURCE ${vector_folder}/avx512.cpp APPEND PROPERTY COMPILE_OPTIONS
               ${avx2} -mavx512f -mavx512bw -mavx512vl -mavx512dq -Wno-uninitialized)
endif()

# The linker keeps the first copy of an inline function, which must be one that any processor runs.
list(REMOVE_ITEM core_sources ${vector_sources})
list(APPEND core_sources ${vector_sources})
set_source_files_properties(${vector_sources} src/fxx/targets/cpu/machine.cpp PROPERTIES
                            SKIP_UNITY_BUILD_INCLUSION ON SKIP_PRECOMPILE_HEADERS ON)

# ATen's threads are OpenMP's, and its `parallel_for` is serial without the flag.
find_package(OpenMP COMPONENTS CXX)
if(OpenMP_FOUND)
  set_property(SOURCE src/fxx/targets/cpu/machine.cpp PROPERTY COMPILE_OPTIONS ${OpenMP_CXX_FLAGS})
  target_link_options(torch::cpu INTERFACE ${OpenMP_CXX_FLAGS})
endif()
