#pragma once

#include <tuple>

#include "python/bindings/topics.h"

namespace memplan::bindings {

// Fills the fields from a list's items, in order.
template <class... Fields>
void unpack(const py::handle& row, Fields&... fields) {
  std::tie(fields...) = row.cast<std::tuple<Fields...>>();
}

}  // namespace memplan::bindings
