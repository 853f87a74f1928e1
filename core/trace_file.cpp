#include "core/trace_file.h"

#include <limits>
#include <type_traits>

#include "core/errors.h"

namespace memplan {
namespace {

constexpr std::size_t kChecksumBytes = 8;

// FNV-1a, little-endian.
std::string checksum(std::string_view data) {
  std::uint64_t hash = 0xcbf29ce484222325;
  for (const char byte : data) hash = (hash ^ static_cast<unsigned char>(byte)) * 0x100000001b3;
  std::string digest;
  for (std::size_t i = 0; i < kChecksumBytes; ++i) digest += static_cast<char>(hash >> (8 * i));
  return digest;
}

template <class T>
concept Number = std::is_integral_v<T> || std::is_enum_v<T>;

// Each record's fields are listed once, for reading and for writing.
template <class Archive, class Record>
void visit_fields(Archive& archive, Record& r) {
  using Plain = std::remove_const_t<Record>;
  const auto each = [&](auto&... fields) { (archive(fields), ...); };
  if constexpr (std::is_same_v<Plain, Site>) {
    each(r.op, r.module, r.user_line, r.library_line, r.phase);
  } else if constexpr (std::is_same_v<Plain, Allocation>) {
    each(r.bytes, r.upper_bytes, r.site, r.stream, r.shape, r.name, r.category, r.optional,
         r.pinned, r.pool.number, r.pool.lends, r.pool.unsplit);
  } else if constexpr (std::is_same_v<Plain, Event>) {
    each(r.kind, r.site, r.allocation, r.value);
  } else if constexpr (std::is_same_v<Plain, Op>) {
    each(r.event, r.site, r.operands_end, r.flops, r.nanoseconds);
  } else if constexpr (std::is_same_v<Plain, SegmentChange>) {
    each(r.event, r.address, r.bytes, r.stream, r.pool, r.released, r.small, r.expandable);
  } else if constexpr (std::is_same_v<Plain, Placement>) {
    each(r.addresses, r.segments, r.inherited_allocations, r.inherited_segments);
  } else {
    each(r.gpu, r.torch.major, r.torch.minor, r.properties, r.assumptions, r.op_counts.measured,
         r.op_counts.ruled, r.op_counts.estimated, r.texts, r.sites, r.allocations, r.events, r.ops,
         r.operands, r.recorded);
  }
}

class Writer {
 public:
  explicit Writer(std::string& out) : out_(out) {}

  template <class T>
  void operator()(const T& value) {
    if constexpr (Number<T>) {
      auto rest = static_cast<std::uint64_t>(value);
      for (; rest >= 0x80; rest >>= 7) out_ += static_cast<char>(rest | 0x80);
      out_ += static_cast<char>(rest);
    } else if constexpr (std::is_same_v<T, std::string>) {
      (*this)(value.size());
      out_ += value;
    } else if constexpr (requires { value.second; }) {
      (*this)(value.first);
      (*this)(value.second);
    } else if constexpr (requires { value.size(); }) {
      (*this)(value.size());
      for (const auto& item : value) (*this)(item);
    } else {
      visit_fields(*this, value);
    }
  }

 private:
  std::string& out_;
};

class Reader {
 public:
  explicit Reader(std::string_view data) : rest_(data) {}

  [[nodiscard]] bool done() const { return rest_.empty(); }

  template <class T>
  void operator()(T& value) {
    if constexpr (std::is_enum_v<T>) {
      value = static_cast<T>(number(std::numeric_limits<std::underlying_type_t<T>>::max()));
    } else if constexpr (Number<T>) {
      value = static_cast<T>(number(std::numeric_limits<T>::max()));
    } else if constexpr (std::is_same_v<T, std::string>) {
      const std::size_t length = count();
      value = rest_.substr(0, length);
      rest_.remove_prefix(length);
    } else if constexpr (requires { typename T::mapped_type; }) {
      for (std::size_t left = count(); left > 0; --left) {
        std::string key;
        (*this)(key);
        (*this)(value[key]);
      }
    } else if constexpr (requires { value.size(); }) {
      value.clear();
      for (std::size_t left = count(); left > 0; --left) (*this)(value.emplace_back());
    } else {
      visit_fields(*this, value);
    }
  }

 private:
  std::uint64_t number(std::uint64_t largest) {
    std::uint64_t value = 0;
    for (int shift = 0; shift < 63 && !rest_.empty(); shift += 7) {
      const auto byte = static_cast<unsigned char>(rest_.front());
      rest_.remove_prefix(1);
      value |= std::uint64_t{byte & 0x7fU} << shift;
      if (value > largest) break;
      if (byte < 0x80) return value;
    }
    throw BadInput("the trace is damaged: a number is cut off or out of range");
  }

  // Every item takes a byte or more, so a forged count cannot outgrow the file.
  std::size_t count() {
    const std::uint64_t items = number(std::numeric_limits<std::uint32_t>::max());
    if (items > rest_.size()) throw BadInput("the trace is damaged: a table is cut off");
    return items;
  }

  std::string_view rest_;
};

}  // namespace

std::string encode_trace(const Trace& trace) {
  std::string data(kTraceMagic);
  Writer write(data);
  write(kTraceFormat);
  write(trace);
  return data + checksum(data);
}

Trace decode_trace(std::string_view data) {
  if (!data.starts_with(kTraceMagic)) throw BadInput("not a memplan trace");
  if (data.size() <= kTraceMagic.size() + kChecksumBytes) throw BadInput("the trace is cut off");
  const std::string_view body = data.substr(0, data.size() - kChecksumBytes);
  Reader read(body.substr(kTraceMagic.size()));
  std::uint64_t format = 0;
  read(format);
  if (format != kTraceFormat) {
    throw BadInput("the trace has format " + std::to_string(format) +
                   ", which this release does not know: upgrade memplan");
  }
  if (checksum(body) != data.substr(body.size())) {
    throw BadInput("the trace is cut off or damaged: its checksum does not match");
  }
  Trace trace;
  read(trace);
  if (!read.done()) throw BadInput("the trace is damaged: bytes follow its end");
  validate(trace);
  return trace;
}

}  // namespace memplan
