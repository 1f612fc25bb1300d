#ifdef __x86_64__
#define CPU_CAPABILITY AVX512
#define CPU_CAPABILITY_AVX512
#include "fxx/targets/cpu/vector/all.h"

constinit const fxx::kernels::Kernels fxx::kernels::kAvx512 = AVX512::all("AVX-512");
#endif
