#pragma once

#include <array>
#include <initializer_list>
#include <string_view>
#include <unordered_map>

#include "ops/sketch.h"

namespace memplan::rules {

using Rule = void (*)(Sketch&);
// By name without "aten::". A name without an overload serves every overload that has no entry.
using Table = std::unordered_map<std::string_view, Rule>;

inline void add(Table& table, std::initializer_list<std::string_view> ops, Rule rule) {
  for (const std::string_view op : ops) table.emplace(op, rule);
}

void add_attention(Table& table);
void add_convolution(Table& table);
void add_elementwise(Table& table);
void add_matmul(Table& table);
void add_normalization(Table& table);
void add_recurrent(Table& table);
void add_reduction(Table& table);

inline constexpr std::array kFamilies{add_attention, add_convolution,   add_elementwise,
                                      add_matmul,    add_normalization, add_recurrent,
                                      add_reduction};

// Allocates the results and nothing else.
inline void results_only(Sketch& s) { s.outputs(); }
// For a case that no rule covers.
void unknown_temporaries(Sketch& s);
void foreach_elementwise(Sketch& s);

}  // namespace memplan::rules
