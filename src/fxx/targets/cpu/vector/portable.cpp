// On ARM, `at::vec` makes this the NEON build.
#define CPU_CAPABILITY DEFAULT
#include "fxx/targets/cpu/vector/all.h"

constinit const fxx::kernels::Kernels fxx::kernels::kPortable = DEFAULT::all("portable");
