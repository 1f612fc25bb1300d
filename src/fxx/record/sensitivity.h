#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace fxx {

/// Something that the model asked about its call. The graph holds only for the answer that it got.
struct Condition {
  enum class Kind : uint8_t {
    GradMode,
    InferenceMode,
    DefaultDtype,
    Setting,       ///< The subject is its name.
    RequiresGrad,  ///< The subjects are the names of placeholders, which have the answers.
    SameTensor,    ///< The subjects are the names of two placeholders.
    IsLeaf,        ///< The subject is the name of a placeholder.
    Attribute,     ///< The subjects are a placeholder's name, the attribute's, and its `repr`.
  };

  Kind kind;
  int64_t answer = 0;
  std::vector<std::string> subjects;
  std::string line;  ///< Where the model first asked.

  bool asks_same(const Condition& other) const {
    return kind == other.kind && subjects == other.subjects;
  }
};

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
