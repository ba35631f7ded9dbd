// Remembers what was worked out for a problem. Planning takes longer than a small product, and training repeats the
// same few. Each thread keeps its own.
#pragma once

#include <string>
#include <unordered_map>

#include "ops/support/tensors.h"

namespace torchops {

template <class Value>
class Memo {
 public:
  // Starts a key.
  Memo& at(const strided::Target& t) {
    key_.clear();
    return with({t.processors, t.capability, t.shared_bytes, t.megahertz, t.gigabytes_per_second, t.l2_megabytes,
                 t.fp64_per_cycle, t.wgmma, int64_t(t.architecture), t.cuda, int64_t(t.routes),
                 reinterpret_cast<intptr_t>(t.named), t.tf32, t.split_k});
  }

  // Adds contiguous values that have no padding.
  template <class Values = std::initializer_list<int64_t>>
  Memo& with(const Values& values) {
    key_.push_back(static_cast<char>(values.size()));
    key_.append(reinterpret_cast<const char*>(std::data(values)), values.size() * sizeof(*std::data(values)));
    return *this;
  }

  // Adds all that a planner can know of a tensor.
  Memo& with_layout(const Tensor& t) {
    return with({int64_t(t.scalar_type()), alignment(t), t.is_conj()}).with(t.sizes()).with(t.strides());
  }

  // The result is valid until the next call. `make` must not use this memo.
  template <class Make>
  const Value& get(Make make) {
    constexpr size_t kCapacity = 4096;
    if (const auto found = values_.find(key_); found != values_.end()) return found->second;
    if (values_.size() >= kCapacity) values_.clear();
    return values_.emplace(key_, make()).first->second;
  }

 private:
  std::string key_;
  std::unordered_map<std::string, Value> values_;
};

}  // namespace torchops
