// NumPy's `.npy` format, and safetensors. A file may hold anything, so each size in it is checked
// against the length of the file before memory is set aside for it. Failures throw `Error`.
#pragma once

#include "fxx/archive/atomic_file.h"
#include "fxx/fxx.h"

namespace fxx::cli {

using archive::AtomicFile;

/// The tensor of a `.npy` file has no name. The contents tell the format, and the name does not.
NamedTensors read_tensors(const std::filesystem::path& path);

void write_npy(const std::string& name, const at::Tensor& tensor, AtomicFile& output);
void write_safetensors(NamedTensors tensors, AtomicFile& output);

}  // namespace fxx::cli
