#include "memory/allocator_config.h"

#include <algorithm>
#include <bit>
#include <cctype>
#include <charconv>
#include <string>
#include <vector>

#include "core/errors.h"

namespace memplan {
namespace {

constexpr std::size_t kMaxLength = 4096;

// Accepted by PyTorch, and without effect on where the GPU's blocks go.
constexpr auto kNeutralKeys = std::to_array<std::string_view>({
    "release_lock_on_cudamalloc",
    "release_lock_on_hipmalloc",
    "expandable_segments_reserve",
    "expandable_segments_reserve_by_class",
    "graph_capture_record_stream_reuse",
    "pinned_use_cuda_host_register",
    "pinned_use_hip_host_register",
    "pinned_free_catch_all",
    "pinned_reserve_segment_size_mb",
    "pinned_num_register_threads",
    "pinned_use_background_threads",
});

struct Setting {
  std::string key;
  std::string value;

  [[noreturn]] void reject(const std::string& expected) const {
    throw BadInput("allocator setting '" + key + ":" + value + "': expected " + expected);
  }

  [[nodiscard]] std::int64_t integer(std::int64_t least) const {
    std::int64_t number = 0;
    const char* end = value.data() + value.size();
    const auto parsed = std::from_chars(value.data(), end, number);
    if (parsed.ec != std::errc{} || parsed.ptr != end || number < least) {
      reject("a whole number of at least " + std::to_string(least));
    }
    return number;
  }

  [[nodiscard]] Bytes mebibytes(std::int64_t least) const {
    return std::min(integer(least), kMaxAllocation / kMiB) * kMiB;
  }

  [[nodiscard]] bool flag() const {
    if (value != "True" && value != "False") reject("True or False");
    return value == "True";
  }

  [[nodiscard]] double fraction() const {
    double number = 0;
    const char* end = value.data() + value.size();
    const auto parsed = std::from_chars(value.data(), end, number);
    if (parsed.ec != std::errc{} || parsed.ptr != end || !(number > 0 && number <= 1)) {
      reject("a number above 0, up to 1");
    }
    return number;
  }

  [[nodiscard]] int divisions() const {
    const std::int64_t number = integer(0);
    if (number > 1024 || std::popcount(static_cast<unsigned>(number)) > 1) {
      reject("a power of two, up to 1024");
    }
    return static_cast<int>(number);
  }
};

// Splits at commas outside brackets, and drops white space.
std::vector<Setting> split_settings(std::string_view text) {
  std::vector<std::string> items(1);
  bool in_list = false;
  for (const char c : text) {
    if (c == '[' || c == ']') in_list = c == '[';
    if (c == ',' && !in_list) {
      items.emplace_back();
    } else if (std::isspace(static_cast<unsigned char>(c)) == 0) {
      items.back() += c;
    }
  }
  std::vector<Setting> settings;
  for (const std::string& item : items) {
    if (item.empty()) continue;
    const std::size_t colon = item.find(':');
    if (colon == std::string::npos) {
      throw BadInput("allocator setting '" + item +
                     "': expected key:value, as in expandable_segments:True");
    }
    settings.push_back({item.substr(0, colon), item.substr(colon + 1)});
  }
  return settings;
}

std::array<int, 16> parse_divisions(const Setting& setting) {
  std::array<int, 16> table{};
  if (!setting.value.starts_with('[')) {
    table.fill(setting.divisions());
    return table;
  }
  if (!setting.value.ends_with(']')) setting.reject("a list such as [256:2,1024:4,>:1]");
  std::ptrdiff_t last = -1;
  for (const Setting& entry : split_settings(setting.value.substr(1, setting.value.size() - 2))) {
    const int divisions = entry.divisions();
    if (entry.key == ">") {
      std::fill(table.begin() + last + 1, table.end(), divisions);
      continue;
    }
    const auto mebibytes = static_cast<std::uint64_t>(Setting{setting.key, entry.key}.integer(1));
    if (!std::has_single_bit(mebibytes)) setting.reject("sizes that are powers of two");
    const std::ptrdiff_t index = std::min(std::countr_zero(mebibytes), 15);
    std::fill(table.begin() + (last < 0 ? 0 : index), table.begin() + index + 1, divisions);
    last = index;
  }
  return table;
}

void apply(const Setting& setting, AllocatorConfig& config) {
  const std::string& key = setting.key;
  if (key == "backend") {
    if (setting.value != "native" && setting.value != "cudaMallocAsync") {
      setting.reject("native or cudaMallocAsync");
    }
    config.backend = setting.value == "native" ? Backend::kNative : Backend::kCudaMallocAsync;
  } else if (key == "expandable_segments") {
    config.expandable_segments = setting.flag();
  } else if (key == "throw_on_cudamalloc_oom") {
    config.rejects_early = setting.flag();
  } else if (key == "max_split_size_mb") {
    config.max_split_size = setting.mebibytes(config.large_segment_size / kMiB);
  } else if (key == "max_non_split_rounding_mb") {
    config.max_non_split_rounding = setting.mebibytes(config.large_segment_size / kMiB);
  } else if (key == "garbage_collection_threshold") {
    config.garbage_collection_threshold = setting.fraction();
    if (config.garbage_collection_threshold == 1) setting.reject("a number below 1");
  } else if (key == "per_process_memory_fraction") {
    config.memory_fraction = setting.fraction();
  } else if (key == "roundup_power2_divisions") {
    config.roundup_divisions = parse_divisions(setting);
  } else if (key == "pinned_max_round_threshold_mb") {
    config.pinned_max_round_size = setting.mebibytes(0);
  } else if (key == "pinned_max_cached_size_mb") {
    config.pinned_max_cached_size = setting.mebibytes(0);
  } else if (key != "large_segment_size_mb" &&
             std::find(kNeutralKeys.begin(), kNeutralKeys.end(), key) == kNeutralKeys.end()) {
    throw BadInput("unknown allocator setting '" + key + "'");
  }
}

}  // namespace

AllocatorConfig parse_allocator_config(std::string_view text, TorchVersion torch) {
  if (text.size() > kMaxLength) throw BadInput("allocator settings are limited to 4096 characters");
  if (text == kArenaSettings) return {.backend = Backend::kCompacting};
  AllocatorConfig config;
  if (torch >= TorchVersion{2, 13}) config.tie_break = TieBreak::kOldestSegment;
  const std::vector<Setting> settings = split_settings(text);
  // Read this setting first, wherever it is in the text, since others are checked against it.
  for (const Setting& setting : settings) {
    if (setting.key == "large_segment_size_mb") {
      config.large_segment_size = config.max_non_split_rounding = setting.mebibytes(11);
    }
  }
  for (const Setting& setting : settings) apply(setting, config);
  return config;
}

}  // namespace memplan
