#ifdef __x86_64__
#define CPU_CAPABILITY AVX2
#define CPU_CAPABILITY_AVX2
#include "fxx/targets/cpu/vector/all.h"

constinit const fxx::kernels::Kernels fxx::kernels::kAvx2 = AVX2::all("AVX2");
#endif
