#include "tracer/identities.h"

#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>

#include <algorithm>
#include <atomic>
#include <unordered_map>
#include <utility>

#include "tracer/attribution.h"
#include "tracer/device_memory.h"

namespace memplan::tracer {
namespace {

// A host storage whose bytes have reached the device.
struct Upload {
  // Weak, so that no other storage can take its address.
  c10::weak_intrusive_ptr<c10::StorageImpl> storage;
  std::int64_t version = 0;
  Identity source = 0;
};

// Guarded by the recorder's lock, which is safe across a fork.
struct Ledger {
  IdentityLog log;
  std::unordered_map<const c10::StorageImpl*, Upload> uploads;
  std::unordered_map<std::size_t, std::uint64_t> uploads_of_size;
};

std::atomic<Ledger*> ledger{nullptr};
thread_local bool identities_are_paused = false;

bool is_following() { return ledger != nullptr && !identities_are_paused; }

Identity hash_of(std::string_view bytes) { return std::hash<std::string_view>{}(bytes); }

struct ByteRange {
  Bytes begin;
  Bytes size;
};

// From the tensor's first byte to its last, with any gaps between.
ByteRange range_of(const at::Tensor& tensor) {
  return {tensor.storage_offset() * tensor.element_size(),
          static_cast<Bytes>(at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(),
                                                              tensor.itemsize()))};
}

Identity layout_of(const at::Tensor& tensor) {
  auto layout = static_cast<Identity>(tensor.scalar_type());
  for (std::int64_t dim = 0; dim < tensor.dim(); ++dim) {
    const std::int64_t size = tensor.size(dim);
    layout = mix(mix(layout, static_cast<std::uint64_t>(size)),
                 size == 1 ? 0 : static_cast<std::uint64_t>(tensor.stride(dim)));
  }
  return layout;
}

// Data from the host is known by its size and its turn, and not by its bytes. A script that draws
// its batches at random then still gets the same identities in every run.
Identity identity_on_host(const at::Tensor& tensor) {
  if (!tensor.is_cpu() || !tensor.has_storage() || tensor.numel() == 0) return 0;
  if (tensor.dim() == 0) {
    return mix(layout_of(tensor),
               hash_of({static_cast<const char*>(tensor.const_data_ptr()), tensor.itemsize()}));
  }
  const c10::Storage& storage = tensor.storage();
  const std::int64_t version = tensor.is_inference() ? 0 : tensor._version();
  const std::scoped_lock lock(recorder().mutex());
  Ledger& kept = *ledger;
  const auto [entry, is_new] = kept.uploads.try_emplace(storage.unsafeGetStorageImpl(),
                                                        Upload{storage.getWeakStorageImpl()});
  Upload& upload = entry->second;
  if (std::exchange(upload.version, version) != version || is_new)
    upload.source = mix(storage.nbytes(), kept.uploads_of_size[storage.nbytes()]++);
  return mix(mix(upload.source, layout_of(tensor)),
             static_cast<std::uint64_t>(tensor.storage_offset()));
}

Identity identity_of_argument(const c10::IValue& value) {
  if (value.isTensor()) {
    const at::Tensor& tensor = value.toTensor();
    if (!tensor.defined()) return 0;
    return tensor.is_cuda() ? identity_of(tensor) : identity_on_host(tensor);
  }
  if (value.isInt()) return static_cast<Identity>(value.toInt());
  if (value.isBool()) return value.toBool() ? 1 : 0;
  if (value.isDouble()) return std::bit_cast<Identity>(value.toDouble());
  if (value.isString()) return hash_of(value.toStringRef());
  Identity identity = 0;
  if (value.isList()) {
    for (const c10::IValue& item : value.toListRef())
      identity = mix(identity, identity_of_argument(item));
  }
  return identity;
}

void note(std::vector<Sighting> IdentityLog::* list, Identity identity) {
  const Sighting sighting{identity, current_site()};
  const std::scoped_lock lock(recorder().mutex());
  (ledger.load()->log.*list).push_back(sighting);
}

void write_identity(const at::Tensor& tensor, Identity source) {
  const std::shared_ptr<Contents> contents = contents_of(tensor);
  if (!contents) return;
  const auto [begin, size] = range_of(tensor);
  // The bytes in its gaps stay as they were, so they are a part of what the range now holds.
  if (!tensor.is_non_overlapping_and_dense()) source = mix(source, identity_of(tensor));
  contents->write(begin, size, source);
}

bool holds_zeros(const at::Tensor& tensor) {
  const std::shared_ptr<Contents> contents = contents_of(tensor);
  const auto [begin, size] = range_of(tensor);
  return contents && contents->is_zero(begin, size);
}

void identify_copy(const at::Tensor& to, const at::Tensor& from) {
  if (!to.is_cuda()) {
    note_read(from);
  } else if (from.is_cuda() && to.is_non_overlapping_and_dense() &&
             layout_of(to) == layout_of(from)) {
    move_identity(to, from);
  } else {
    write_identity(to, mix(hash_of("copy"), identity_of_argument(from)));
  }
}

bool equals(const c10::IValue& value, int number) {
  return value.isScalar() && value.toScalar().toComplexDouble() == c10::complex<double>(number);
}

// Handles the ops that compute nothing, and returns whether this is one of them.
bool identify_movement(const OpTraits& op, Arguments arguments) {
  if (op.custom) return false;
  if (op.base == "empty" || op.base == "empty_strided") return true;
  if (op.base == "zero_" || op.base == "_foreach_zero_" ||
      (op.base == "fill_" && equals(arguments[1], 0))) {
    write_identity(arguments[0].toTensor(), Contents::kZeros);
    return true;
  }
  // A gradient is the same whether it is added to zeros or takes the place of None.
  const bool adds_to_zeros = op.name == "aten::add_.Tensor" && equals(arguments[2], 1) &&
                             holds_zeros(arguments[0].toTensor());
  if (op.base != "copy_" && !adds_to_zeros) return false;
  identify_copy(arguments[0].toTensor(), arguments[1].toTensor());
  return true;
}

// Advances the generator as a real kernel does, so that each draw has an identity of its own. The
// seed is left out, since a script may take it from the clock.
Identity next_draw(Arguments arguments) {
  const auto* given = std::ranges::find_if(arguments, [](const c10::IValue& argument) {
    return argument.isGenerator() && argument.toGenerator().device().is_cuda();
  });
  at::Generator generator = given != arguments.end()
                                ? given->toGenerator()
                                : at::globalContext().defaultGenerator(own_device());
  const std::uint64_t offset = generator.get_offset();
  generator.set_offset(offset + 4);
  return offset;
}

// In training, batch norm's results do not depend on its running statistics. It updates them,
// although most of its schemas do not say so.
bool is_training_statistic(const OpTraits& op, Arguments arguments, std::size_t index) {
  const auto& declared = op.handle.schema().arguments();
  if (op.custom || !declared[index].name().starts_with("running_")) return false;
  const auto flag = std::ranges::find_if(
      declared, [](const c10::Argument& each) { return each.name().starts_with("train"); });
  if (flag == declared.end()) return !op.base.ends_with("no_update");
  return arguments[static_cast<std::size_t>(flag - declared.begin())].toBool();
}

void identify_call(const OpTraits& op, Arguments arguments, Arguments results) {
  if (identify_movement(op, arguments)) return;
  // Autograd picks between an op and its in-place form by reference counts, so they are one here.
  Identity call = hash_of(std::string_view(op.base).substr(0, op.base.find_last_not_of('_') + 1));
  c10::SmallVector<std::size_t, 2> statistics;
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    if (is_training_statistic(op, arguments, i)) {
      statistics.push_back(i);
    } else if (!op.parameters[i].overwritten) {
      call = mix(call, identity_of_argument(arguments[i]));
    }
  }
  if (op.random) call = mix(call, next_draw(arguments));
  note(&IdentityLog::made, call);

  std::uint64_t outputs = 0;
  const auto write = [&](const at::Tensor& tensor) {
    write_identity(tensor, mix(call, outputs++));
  };
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    if (op.parameters[i].written && std::ranges::count(statistics, i) == 0)
      for_each_torch_tensor(arguments[i], write);
  }
  for (std::size_t i = 0; i < results.size(); ++i) {
    if (op.returned[i] < 0) for_each_torch_tensor(results[i], write);
  }
  if (op.base.ends_with("backward")) return;
  for (const std::size_t i : statistics) {
    for_each_torch_tensor(arguments[i], [&](const at::Tensor& statistic) {
      write_identity(statistic, mix(call, identity_of(statistic)));
    });
  }
}

c10::Stack elements_at(Arguments values, std::size_t index, std::size_t count) {
  c10::Stack elements;
  for (const c10::IValue& value : values) {
    const bool has_one_each = value.isList() && value.toListRef().size() == count;
    elements.push_back(has_one_each ? value.toListRef()[index] : value);
  }
  return elements;
}

}  // namespace

void start_identities() { delete ledger.exchange(new Ledger); }

IdentityLog identity_log() {
  const std::scoped_lock lock(recorder().mutex());
  return ledger != nullptr ? ledger.load()->log : IdentityLog{};
}

bool pause_identities(bool paused) { return std::exchange(identities_are_paused, paused); }

std::shared_ptr<Contents> contents_of(const at::Tensor& tensor) {
  if (ledger == nullptr || find_block(tensor) == nullptr) return nullptr;
  std::shared_ptr<Contents>& contents = block_of(tensor).contents;
  if (!contents) contents = std::make_shared<Contents>();
  return contents;
}

Identity identity_of(const at::Tensor& tensor) {
  const std::shared_ptr<Contents> contents = contents_of(tensor);
  if (!contents) return 0;
  const auto [begin, size] = range_of(tensor);
  return mix(layout_of(tensor), contents->identity(begin, size));
}

void declare_identity(const at::Tensor& tensor, Identity identity) {
  if (ledger == nullptr) return;
  static const TextId op = recorder().intern("declared");
  enter_op(op);
  note(&IdentityLog::made, identity);
  write_identity(tensor, identity);
}

void move_identity(const at::Tensor& to, const at::Tensor& from) {
  const std::shared_ptr<Contents> target = contents_of(to);
  const std::shared_ptr<Contents> source = contents_of(from);
  if (!target || !source) return;
  const auto size = static_cast<Bytes>(std::min(to.nbytes(), from.nbytes()));
  target->copy(range_of(to).begin, size, *source, range_of(from).begin);
}

void identify_op(const OpTraits& op, Arguments arguments, const c10::Stack& results) {
  if (!is_following()) return;
  if (op.custom || op.base.find("_foreach_") == std::string::npos || !arguments[0].isList()) {
    identify_call(op, arguments, results);
    return;
  }
  // Each element is a call of its own, so it does not matter how the tensors are grouped in lists.
  const std::size_t count = arguments[0].toListRef().size();
  for (std::size_t i = 0; i < count; ++i)
    identify_call(op, elements_at(arguments, i, count), elements_at(results, i, count));
}

void identify_kernel(std::string_view name, std::span<const at::Tensor> reads,
                     std::span<const at::Tensor> writes) {
  if (!is_following()) return;
  Identity call = hash_of(name);
  // It may write only a part of a tensor, so what that held before counts too.
  for (const auto tensors : {reads, writes}) {
    for (const at::Tensor& tensor : tensors) call = mix(call, identity_of(tensor));
  }
  note(&IdentityLog::made, call);
  for (std::size_t i = 0; i < writes.size(); ++i) write_identity(writes[i], mix(call, i));
}

void note_read(const at::Tensor& tensor) {
  if (is_following()) note(&IdentityLog::read, identity_of(tensor));
}

}  // namespace memplan::tracer
