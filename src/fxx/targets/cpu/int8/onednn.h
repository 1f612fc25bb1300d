// The int8 convolution of oneDNN, which libtorch offers through the dispatcher.
#pragma once

#include <memory>

#include "fxx/targets/cpu/int8/layer.h"

namespace fxx::int8::onednn {

/// A filter's weight in the kernel's own layout, which is remembered while the weight lives and
/// does not change. Null if oneDNN is absent or turned off, or would be wrong or slow for it.
/// Its layout suits the sizes of the first `input`. With others the kernel may have to change it.
std::shared_ptr<const Packed> pack(const Filter& filter, const at::Tensor& input);

/// Whether the kernel is right for inputs like this one. On AMX it may crash if a window misses the
/// input. And it is wrong for some strided convolutions, by no simple rule, so each that is strided
/// or dilated is tried once for each size.
bool is_right_for(const Activation& input, const Filter& filter, const Packed& packed);

/// Gives bytes if there is a `grid`, in which case a residual must be bytes too.
at::Tensor convolve(const Activation& input, const Filter& filter, const Packed& packed,
                    const std::optional<Activation>& residual, bool relu,
                    std::optional<QParams> grid);

}  // namespace fxx::int8::onednn
