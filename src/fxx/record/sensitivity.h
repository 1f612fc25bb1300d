#pragma once

namespace fxx {

/// What a recording depended on, besides the sizes, dtypes and devices of its inputs.
struct Sensitivity {
  bool strides = false;
  bool autocast = false;

  void include(const Sensitivity& other) {
    strides |= other.strides;
    autocast |= other.autocast;
  }
};

}  // namespace fxx
