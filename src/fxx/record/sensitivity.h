#pragma once

namespace fxx {

/// What a recording depended on, besides the sizes, dtypes and devices of its inputs.
struct Sensitivity {
  bool strides = false;
  bool storage_offsets = false;
  bool autocast = false;

  void include(const Sensitivity& other) {
    strides |= other.strides;
    storage_offsets |= other.storage_offsets;
    autocast |= other.autocast;
  }
};

}  // namespace fxx
