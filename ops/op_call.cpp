#include "ops/op_call.h"

#include "core/errors.h"

namespace memplan {
namespace {

template <class T>
const T& expect(const Value& value, const char* kind) {
  if (const T* held = std::get_if<T>(&value.held)) return *held;
  throw Error(std::string("an op's argument is not ") + kind);
}

}  // namespace

std::int64_t Value::integer() const { return expect<std::int64_t>(*this, "an integer"); }

double Value::number() const {
  if (const auto* truth = std::get_if<bool>(&held)) return *truth ? 1 : 0;
  if (const auto* whole = std::get_if<std::int64_t>(&held)) return static_cast<double>(*whole);
  return expect<double>(*this, "a number");
}

const TensorSpec& Value::tensor() const {
  static const TensorSpec undefined;
  return is_none() ? undefined : expect<TensorSpec>(*this, "a tensor");
}

const Value::List& Value::list() const {
  static const List empty;
  return is_none() ? empty : expect<List>(*this, "a list");
}

Dims Value::dims() const {
  if (std::holds_alternative<std::int64_t>(held)) return {integer()};
  Dims values;
  for (const Value& item : list()) values.push_back(item.integer());
  return values;
}

}  // namespace memplan
