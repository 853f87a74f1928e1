// Moves plain structs between C++ and Python by the names of their fields, never by position.
#pragma once

#include <vector>

#include "python/bindings/topics.h"

namespace memplan::bindings {

// A specialisation lists a struct's fields: `static void visit(auto& record, const auto& field)`
// calls `field(name, member)` for each.
template <class T>
struct Fields;

template <class T>
concept Record = requires { sizeof(Fields<T>); };

template <class T>
concept RecordList = Record<typename T::value_type> || Record<typename T::value_type::value_type>;

// Fills `target` from the attributes of a Python object.
template <class T>
void read_into(T& target, const py::handle& source) {
  if constexpr (Record<T>) {
    Fields<T>::visit(target,
                     [&](const char* name, auto& field) { read_into(field, source.attr(name)); });
  } else if constexpr (RecordList<T>) {
    target.clear();
    for (const py::handle item : source) read_into(target.emplace_back(), item);
  } else {
    target = source.cast<T>();
  }
}

template <class T>
T from_attributes(const py::handle& source) {
  T value{};
  read_into(value, source);
  return value;
}

// A struct becomes a dict, which Python converts to its own typed value.
template <class T>
py::object to_builtins(const T& value) {
  if constexpr (Record<T>) {
    py::dict fields;
    Fields<T>::visit(
        value, [&](const char* name, const auto& field) { fields[name] = to_builtins(field); });
    return fields;
  } else if constexpr (RecordList<T>) {
    py::list items;
    for (const auto& item : value) items.append(to_builtins(item));
    return items;
  } else {
    return py::cast(value);
  }
}

}  // namespace memplan::bindings
