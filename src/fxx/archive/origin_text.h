// A node's origin, as a file has it. Nodes share most of their stack traces and module stacks.
#pragma once

#include <map>
#include <set>
#include <string>
#include <unordered_map>

#include "fxx/archive/json.h"
#include "fxx/ir/origin.h"

namespace fxx::archive {

class OriginPrinter {
 public:
  /// The JSON of a node's `metadata`.
  std::string metadata(const Origin& origin);
  /// As a JSON string.
  const std::string& module_stack(const ModuleCall* call);

  /// For nodes of no module, since PyTorch's unflatten needs one for each.
  const ModuleCall* root = nullptr;

 private:
  std::map<std::pair<const Code*, int>, std::string> frames_;
  std::unordered_map<const ModuleCall*, std::string> stacks_;
};

class OriginParser {
 public:
  /// Calls of anything but these modules are left out.
  explicit OriginParser(std::set<std::string, std::less<>> modules)
      : modules_(std::move(modules)) {}

  Origin origin(const Json& metadata);
  std::shared_ptr<const ModuleCall> call(std::string_view module_stack);
  /// The call whose `key()` this is, or null.
  std::shared_ptr<const ModuleCall> find(const std::string& key) const;

 private:
  std::shared_ptr<const CallSite> site(const std::string& stack_trace);

  std::set<std::string, std::less<>> modules_;
  std::unordered_map<std::string, std::shared_ptr<const CallSite>> sites_;
  std::map<std::string, std::shared_ptr<const ModuleCall>, std::less<>> calls_;
  std::unordered_map<std::string, std::shared_ptr<const ModuleCall>> by_key_;
};

}  // namespace fxx::archive
