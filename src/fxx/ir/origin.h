// Where in the user's program a node came from. Nodes share the links of these chains, and no text
// is made until someone asks for it.
#pragma once

#include <memory>
#include <string>

namespace fxx {

struct SourceLine {
  std::string file;
  int number = 0;
  std::string function;  ///< Qualified by its class, as in `Router.forward`.
  std::string text;
};

/// A function of the host language.
class Code {
 public:
  virtual ~Code() = default;
  virtual SourceLine line_at(int offset) const = 0;
  /// False for PyTorch's own functions, whose lines tell a user less than their own do.
  virtual bool belongs_to_user() const = 0;
};

struct CallSite {
  std::shared_ptr<const CallSite> caller;
  std::shared_ptr<const Code> code;
  int offset;

  /// As a traceback shows it. Empty unless it is in the user's code or in a `forward`.
  std::string describe() const;
};

struct ModuleCall {
  std::shared_ptr<const ModuleCall> caller;
  std::string path;  ///< From the root module, which has the empty path.
  std::string type;
  int earlier_calls;
  /// The class itself, if the host keeps it.
  std::shared_ptr<const void> host_type;

  /// The path, with `@1` and so on for later calls.
  std::string key() const;
};

/// What the user has tagged nodes with.
class Annotations {
 public:
  virtual ~Annotations() = default;
  /// Throws if JSON cannot hold them.
  virtual std::string json() const = 0;
};

/// The node that a pass has made another from.
struct Provenance {
  std::shared_ptr<const Provenance> earlier;
  std::string name;
  std::string target;
  std::string pass;
};

struct Origin {
  std::shared_ptr<const CallSite> site;
  std::shared_ptr<const ModuleCall> module;
  std::shared_ptr<const Annotations> custom;
  std::shared_ptr<const Provenance> from;

  /// The user's frames and every `forward`, outermost first, in the form of a Python traceback.
  std::string stack_trace() const;
  /// The innermost line of the user's, as in `model.py:41 in Router.forward (router):  if x:`.
  /// Empty if there is no site.
  std::string user_line() const;
};

}  // namespace fxx
