// The table of rules, and the helpers that rules share. A rule acts out the allocations that one
// op's CUDA kernel makes.
#pragma once

#include <array>
#include <initializer_list>
#include <string_view>
#include <unordered_map>

#include "ops/sketch.h"

namespace memplan::rules {

using Rule = void (*)(Sketch&);
// Rules by op name, without "aten::". An entry for "add" serves every overload, such as
// "add.Tensor", that has no entry of its own.
using Table = std::unordered_map<std::string_view, Rule>;

inline void add(Table& table, std::initializer_list<std::string_view> ops, Rule rule) {
  for (const std::string_view op : ops) table.emplace(op, rule);
}

void add_attention(Table& table);
void add_convolution(Table& table);
void add_elementwise(Table& table);
void add_embedding(Table& table);
void add_indexing(Table& table);
void add_loss(Table& table);
void add_matmul(Table& table);
void add_normalization(Table& table);
void add_recurrent(Table& table);
void add_reduction(Table& table);
void add_resampling(Table& table);
void add_sharding(Table& table);
void add_sorting(Table& table);

inline constexpr std::array kFamilies{
    add_attention,  add_convolution, add_elementwise,   add_embedding, add_indexing,
    add_loss,       add_matmul,      add_normalization, add_recurrent, add_reduction,
    add_resampling, add_sharding,    add_sorting};

// Allocates the results and nothing else.
inline void results_only(Sketch& s) { s.outputs(); }

// Holds contiguous copies of these arguments, and frees them in reverse.
class Packed {
 public:
  Packed(Sketch& s, std::initializer_list<std::size_t> arguments, bool channels_last = false) {
    for (const std::size_t index : arguments)
      copies_.push_back(s.contiguous(s.tensor(index), channels_last));
  }
  Packed(const Packed&) = delete;
  Packed& operator=(const Packed&) = delete;
  ~Packed() {
    while (!copies_.empty()) copies_.pop_back();
  }

 private:
  std::vector<Buffer> copies_;
};

template <std::size_t... arguments>
void results_then_packed(Sketch& s) {
  s.outputs();
  const Packed packed(s, {arguments...});
}

// In deterministic mode, PyTorch fills the memory that a resize adds, and makes a one-element
// tensor to do so.
inline void fill_resized(Sketch& s, Bytes item) {
  if (s.flags().deterministic) s.scratch(item);
}

[[nodiscard]] inline Buffer arange(Sketch& s, std::int64_t count, Bytes item = 8) {
  Buffer range = s.temporary(count * item);
  fill_resized(s, item);
  return range;
}

// For a case that no rule covers.
void unknown_temporaries(Sketch& s);
void foreach_elementwise(Sketch& s);

}  // namespace memplan::rules
