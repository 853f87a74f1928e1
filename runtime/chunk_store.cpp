#include "runtime/chunk_store.h"

#include <algorithm>
#include <string>
#include <tuple>
#include <utility>

#include "core/errors.h"

namespace memplan::runtime {
namespace {

std::size_t count_slots(const Memory& slots, Bytes chunk_bytes, std::size_t chunks) {
  if (chunk_bytes <= 0 || slots.bytes() < chunk_bytes || slots.kind() != MemoryKind::kGpu) {
    throw BadInput("a chunk store needs device memory for at least one chunk");
  }
  if (chunks > 1U << 20U) throw BadInput("a chunk store holds at most a million chunks");
  return std::min(static_cast<std::size_t>(slots.bytes() / chunk_bytes), chunks);
}

}  // namespace

ChunkStore::ChunkStore(Device& device, Bytes chunk_bytes, std::size_t chunks,
                       std::shared_ptr<Memory> slots)
    : chunk_bytes_(chunk_bytes),
      in_(device),
      out_(device),
      memory_(std::move(slots)),
      slots_(count_slots(memory_.memory(), chunk_bytes, chunks)) {
  memory_.memory().uses().synchronize();
  while (homes_.size() < chunks) homes_.push_back(allocate_pinned(device, chunk_bytes));
}

ChunkStore::~ChunkStore() {
  without_throwing([this] {
    for (Slot& slot : slots_) slot.uses.synchronize();
  });
}

void ChunkStore::set_order(std::vector<std::size_t> order, std::size_t distance) {
  const std::scoped_lock lock(mutex_);
  for (const std::size_t chunk : order) slot_of(chunk);
  order_ = std::move(order);
  position_ = order_.empty() ? 0 : order_.size() - 1;
  distance_ = std::min(distance, order_.size());
}

ChunkStore::Slot* ChunkStore::slot_of(std::size_t chunk) {
  if (chunk >= homes_.size()) throw BadInput("there is no chunk " + std::to_string(chunk));
  const auto found = std::ranges::find(slots_, std::optional(chunk), &Slot::chunk);
  return found == slots_.end() ? nullptr : &*found;
}

// How many acquires from now the chunk is needed: 0 if it was the latest, and the order's length if
// it is not in the order.
std::size_t ChunkStore::steps_until(std::size_t chunk) const {
  std::size_t steps = 0;
  while (steps < order_.size() && order_[(position_ + steps) % order_.size()] != chunk) ++steps;
  return steps;
}

// The chunk's slot, after starting its load if need be; null if no slot can be freed. It never
// evicts a chunk that is needed in fewer than `spare_until` steps.
ChunkStore::Slot* ChunkStore::load(std::size_t chunk, std::size_t spare_until) {
  if (Slot* cached = slot_of(chunk)) return cached;
  Slot* victim = nullptr;
  std::tuple<bool, std::size_t, std::int64_t> best;
  for (Slot& slot : slots_) {
    const std::size_t steps = slot.chunk ? steps_until(*slot.chunk) : spare_until;
    const std::tuple rank(!slot.chunk, steps, -slot.used_at);
    if (slot.holders > 0 || steps < spare_until || (victim != nullptr && rank <= best)) continue;
    victim = &slot;
    best = rank;
  }
  if (victim == nullptr) return nullptr;
  vacate(*victim);
  Memory& home = *homes_[chunk];
  victim->uses.precede(in_);
  home.uses().precede(in_);
  in_.device().copy(slot_data(index_of(*victim)), home.lock(), chunk_bytes_, in_.handle());
  victim->uses.add(in_);
  home.uses().add(in_);
  victim->chunk = chunk;
  victim->used_at = ++clock_;
  ++traffic_.loads;
  return victim;
}

void ChunkStore::write_back(Slot& slot) {
  if (!std::exchange(slot.modified, false)) return;
  Memory& home = *homes_[*slot.chunk];
  slot.uses.precede(out_);
  home.uses().precede(out_);
  out_.device().copy(home.lock(), slot_data(index_of(slot)), chunk_bytes_, out_.handle());
  slot.uses.add(out_);
  home.uses().add(out_);
  ++traffic_.write_backs;
}

void ChunkStore::vacate(Slot& slot) {
  if (slot.holders > 0) throw BadInput("the chunk is held: release it first");
  write_back(slot);
  slot.chunk.reset();
}

bool ChunkStore::prefetch(std::size_t chunk) {
  const std::scoped_lock lock(mutex_);
  return load(chunk, 0) != nullptr;
}

std::size_t ChunkStore::acquire(std::size_t chunk, const Stream& stream) {
  const std::scoped_lock lock(mutex_);
  if (const std::size_t steps = steps_until(chunk); steps < order_.size()) {
    position_ = (position_ + steps) % order_.size();
  }
  // A load that found its slot still modified would have to wait for the write-back first.
  for (Slot& other : slots_) {
    const bool will_be_evicted = distance_ > 0 && slots_.size() < homes_.size();
    if (will_be_evicted && other.holders == 0 && other.chunk != chunk) write_back(other);
  }
  Slot* slot = load(chunk, 0);
  if (slot == nullptr) throw OutOfMemory("every slot of the chunk store is held");
  slot->uses.precede(stream);
  slot->used_at = ++clock_;
  ++slot->holders;
  for (std::size_t ahead = 1; ahead <= distance_; ++ahead) {
    load(order_[(position_ + ahead) % order_.size()], ahead);
  }
  return index_of(*slot);
}

void ChunkStore::release(std::size_t chunk, const Stream& stream, bool modified) {
  const std::scoped_lock lock(mutex_);
  Slot* slot = slot_of(chunk);
  if (slot == nullptr || slot->holders == 0) throw BadInput("the chunk was not acquired");
  slot->uses.add(stream);
  slot->modified = slot->modified || modified;
  --slot->holders;
}

void ChunkStore::evict(std::size_t chunk) {
  const std::scoped_lock lock(mutex_);
  if (Slot* slot = slot_of(chunk)) vacate(*slot);
}

const std::shared_ptr<Memory>& ChunkStore::on_host(std::size_t chunk) {
  evict(chunk);
  homes_[chunk]->uses().synchronize();
  return homes_[chunk];
}

std::byte* ChunkStore::slot_data(std::size_t slot) const {
  return memory_.data() + static_cast<Bytes>(slot) * chunk_bytes_;
}

bool ChunkStore::is_resident(std::size_t chunk) {
  const std::scoped_lock lock(mutex_);
  return slot_of(chunk) != nullptr;
}

ChunkStore::Traffic ChunkStore::traffic() {
  const std::scoped_lock lock(mutex_);
  return traffic_;
}

}  // namespace memplan::runtime
