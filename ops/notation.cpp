#include "ops/notation.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>
#include <utility>

#include "core/errors.h"

namespace memplan {
namespace {

constexpr std::size_t kMaxLength = std::size_t{16} << 20U;
constexpr std::size_t kMaxRank = 64;
constexpr int kMaxNesting = 4;

constexpr auto kFlagNames = std::to_array<std::pair<std::string_view, bool MathFlags::*>>({
    {"deterministic", &MathFlags::deterministic},
    {"tf32", &MathFlags::tf32},
    {"cudnn_benchmark", &MathFlags::cudnn_benchmark},
    {"cudnn_deterministic", &MathFlags::cudnn_deterministic},
    {"cudnn_disabled", &MathFlags::cudnn_disabled},
});

constexpr auto kStepNames = std::to_array<std::pair<std::string_view, StepKind>>({
    {"blaslt", StepKind::kBlasLt},
    {"blas", StepKind::kBlas},
    {"empty_cache", StepKind::kEmptyCache},
});

struct Printer {
  std::string out;

  void operator()(std::monostate /*none*/) { out += "none"; }
  void operator()(bool truth) { out += truth ? "true" : "false"; }
  void operator()(std::int64_t whole) { out += std::to_string(whole); }

  void operator()(double real) {
    std::array<char, 32> digits{};
    out += '~';
    out.append(digits.data(), std::to_chars(digits.begin(), digits.end(), real).ptr);
  }

  void operator()(const std::string& text) {
    out += '"';
    for (const char c : text) out += c == '"' || c < ' ' ? '_' : c;
    out += '"';
  }

  void operator()(const TensorSpec& tensor) {
    if (!tensor.defined()) {
      out += "undefined";
      return;
    }
    if (!tensor.on_device()) out += tensor.place == Place::kHost ? "host:" : "number:";
    out += tensor.shape_text() + '{';
    for (std::size_t i = 0; i < tensor.strides.size(); ++i) {
      out += (i > 0 ? "," : "") + std::to_string(tensor.strides[i]);
    }
    out += '}';
    if (tensor.offset != 0) out += '+' + std::to_string(tensor.offset);
    if (tensor.block >= 0) out += '#' + std::to_string(tensor.block);
    if (tensor.argument >= 0) out += '@' + std::to_string(tensor.argument);
  }

  void operator()(const Value::List& list) {
    out += '(';
    for (std::size_t i = 0; i < list.size(); ++i) {
      if (i > 0) out += ',';
      std::visit(*this, list[i].held);
    }
    out += ')';
  }
};

class Parser {
 public:
  explicit Parser(std::string_view text) : length_(text.size()), rest_(text) {
    if (length_ > kMaxLength) fail("at most 16 MiB of text");
  }

  OpCall call() {
    OpCall call;
    call.op = word(":.");
    call.arguments = list(0);
    while (accept("|")) flag(call.flags);
    finish();
    return call;
  }

  Footprint footprint() {
    Footprint footprint;
    std::vector<Bytes> live;  // by block; -1 once freed
    while (!accept("=> ")) {
      footprint.steps.push_back(step(live));
      expect(" ");
    }
    footprint.results = list(0);
    finish();
    for (const Value& result : footprint.results) {
      for_each_tensor(result, [&](const TensorSpec& tensor) {
        const bool placed = 0 <= tensor.block && tensor.block < std::ssize(live);
        const Bytes room = placed ? live[static_cast<std::size_t>(tensor.block)] : 0;
        const bool needs_block = tensor.block >= 0 || (tensor.on_device() && tensor.argument < 0);
        if (needs_block && (tensor.storage_bytes() > room || (tensor.block >= 0 && !placed))) {
          fail("each result to lie in a live block");
        }
      });
    }
    return footprint;
  }

 private:
  [[noreturn]] void fail(const std::string& expected) const {
    throw BadInput("expected " + expected + " at character " +
                   std::to_string(length_ - rest_.size() + 1));
  }

  bool accept(std::string_view token) {
    if (!rest_.starts_with(token)) return false;
    rest_.remove_prefix(token.size());
    return true;
  }

  void expect(std::string_view token) {
    if (!accept(token)) fail("'" + std::string(token) + "'");
  }

  void finish() const {
    if (!rest_.empty()) fail("the end");
  }

  std::string_view word(std::string_view extra = "") {
    const auto* end = std::find_if(rest_.begin(), rest_.end(), [&](char c) {
      return std::isalnum(static_cast<unsigned char>(c)) == 0 && c != '_' &&
             extra.find(c) == std::string_view::npos;
    });
    const std::string_view found(rest_.begin(), end);
    if (found.empty()) fail("a name");
    rest_.remove_prefix(found.size());
    return found;
  }

  template <class T>
  T number() {
    T value{};
    const auto parsed = std::from_chars(rest_.data(), rest_.data() + rest_.size(), value);
    if (parsed.ec != std::errc{}) fail("a number");
    rest_.remove_prefix(static_cast<std::size_t>(parsed.ptr - rest_.data()));
    return value;
  }

  std::int64_t count(std::int64_t most = kMaxAllocation) {
    const auto value = number<std::int64_t>();
    if (value < 0 || value > most) fail("a number from 0 to " + std::to_string(most));
    return value;
  }

  int index() { return static_cast<int>(count(1 << 24)); }

  Dims dims(std::string_view open, std::string_view close) {
    Dims values;
    for (expect(open); !accept(close); values.push_back(count())) {
      if (values.size() == kMaxRank) fail("at most 64 dimensions");
      if (!values.empty()) expect(",");
    }
    return values;
  }

  DType dtype() {
    const auto found = dtype_named(word());
    if (!found) fail("a dtype");
    return *found;
  }

  TensorSpec tensor() {
    TensorSpec tensor{.place = Place::kDevice};
    if (accept("host:")) tensor.place = Place::kHost;
    if (accept("number:")) tensor.place = Place::kNumber;
    tensor.dtype = dtype();
    tensor.sizes = dims("[", "]");
    tensor.strides = dims("{", "}");
    if (tensor.sizes.size() != tensor.strides.size()) fail("one stride for each size");
    if (accept("+")) tensor.offset = count();
    if (accept("#")) tensor.block = index();
    if (accept("@")) tensor.argument = index();
    double elements = 1;
    double span = 0;
    for (std::size_t i = 0; i < tensor.sizes.size(); ++i) {
      elements *= static_cast<double>(std::max<std::int64_t>(tensor.sizes[i], 1));
      span += static_cast<double>(tensor.sizes[i]) * static_cast<double>(tensor.strides[i]);
    }
    if (std::max(elements, span) > 64.0 * kMaxAllocation) fail("a smaller tensor");
    return tensor;
  }

  Value value(int nesting) {
    if (rest_.starts_with('(')) return {list(nesting + 1)};
    if (accept("none")) return {};
    if (accept("true")) return {true};
    if (accept("false")) return {false};
    if (accept("undefined")) return {TensorSpec{}};
    if (accept("~")) return {number<double>()};
    if (accept("\"")) {
      std::string text(rest_.substr(0, rest_.find('"')));
      rest_.remove_prefix(text.size());
      expect("\"");
      return {std::move(text)};
    }
    if (!rest_.empty() && std::isalpha(static_cast<unsigned char>(rest_[0])) != 0)
      return {tensor()};
    return {number<std::int64_t>()};
  }

  Value::List list(int nesting) {
    if (nesting > kMaxNesting) fail("lists at most 4 deep");
    Value::List items;
    for (expect("("); !accept(")"); items.push_back(value(nesting))) {
      if (!items.empty()) expect(",");
    }
    return items;
  }

  void flag(MathFlags& flags) {
    if (accept("default=")) {
      flags.default_dtype = dtype();
      return;
    }
    for (const auto& [name, member] : kFlagNames) {
      if (accept(name)) {
        flags.*member = true;
        return;
      }
    }
    fail("a flag");
  }

  Step step(std::vector<Bytes>& live) {
    Step step;
    if (accept("+")) {
      step.bytes = count();
      step.upper_bytes = accept("..") ? count() : step.bytes;
      if (step.upper_bytes < step.bytes) fail("an upper bound above the size");
      step.optional = accept("?");
      live.push_back(step.bytes);
      return step;
    }
    if (accept("-")) {
      step.kind = StepKind::kFree;
      step.block = index();
      if (step.block >= std::ssize(live) ||
          std::exchange(live[static_cast<std::size_t>(step.block)], -1) < 0) {
        fail("a live block");
      }
      return step;
    }
    for (const auto& [name, kind] : kStepNames) {
      if (accept(name)) return {.kind = kind};
    }
    fail("a step");
  }

  std::size_t length_;
  std::string_view rest_;
};

}  // namespace

std::string to_text(const OpCall& call) {
  Printer print{call.op};
  print(call.arguments);
  for (const auto& [name, member] : kFlagNames) {
    if (call.flags.*member) (print.out += '|') += name;
  }
  if (call.flags.default_dtype != DType::kF32) {
    (print.out += "|default=") += dtype_name(call.flags.default_dtype);
  }
  return print.out;
}

std::string to_text(const Footprint& footprint) {
  Printer print;
  for (const Step& step : footprint.steps) {
    if (step.kind == StepKind::kAllocate) {
      print.out += '+' + std::to_string(step.bytes);
      if (step.upper_bytes != step.bytes) print.out += ".." + std::to_string(step.upper_bytes);
      if (step.optional) print.out += '?';
    } else if (step.kind == StepKind::kFree) {
      print.out += '-' + std::to_string(step.block);
    }
    for (const auto& [name, kind] : kStepNames) {
      if (step.kind == kind) print.out += name;
    }
    print.out += ' ';
  }
  print.out += "=> ";
  print(footprint.results);
  return print.out;
}

OpCall parse_op_call(std::string_view text) { return Parser(text).call(); }

Footprint parse_footprint(std::string_view text) { return Parser(text).footprint(); }

}  // namespace memplan
