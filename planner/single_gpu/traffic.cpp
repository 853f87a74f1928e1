#include "planner/single_gpu/traffic.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "planner/transfer_time.h"

namespace memplan::planner {
namespace {

// The shares of the link's rates that copies reach beside kernels, in one direction and in both.
constexpr double kOneWayShare = 0.97;
constexpr double kBothWaysShare = 0.89;

}  // namespace

Traffic::Traffic(const GpuProfile& gpu)
    : inward_{transfer_seconds_at_gb(1, kOneWayShare * gpu.to_device_gb_per_second)},
      outward_{transfer_seconds_at_gb(1, kOneWayShare * gpu.to_host_gb_per_second)},
      both_{transfer_seconds_at_gb(1, kBothWaysShare * gpu.both_ways_gb_per_second)} {}

double Traffic::copy(Queue& direction, Bytes bytes, double ready) {
  if (bytes == 0) return ready;
  for (Queue* queue : {&direction, &both_}) {
    queue->idle_at =
        std::max(queue->idle_at, ready) + static_cast<double>(bytes) * queue->seconds_per_byte;
  }
  return direction.idle_at = std::max(direction.idle_at, both_.idle_at);
}

double Traffic::idle_at() const { return std::max(inward_.idle_at, outward_.idle_at); }

std::size_t prefetch_distance(std::size_t slots) { return std::max<std::size_t>(slots, 3) - 2; }

Slots::Slots(Traffic& traffic, Bytes chunk_bytes, std::size_t slots, std::vector<std::size_t> order)
    : traffic_(traffic),
      chunk_bytes_(chunk_bytes),
      order_(std::move(order)),
      next_use_(order_.size()),
      slots_(slots) {
  if (order_.empty()) return;
  home_ready_at_.resize(std::ranges::max(order_) + 1);
  std::vector<std::size_t> first_use(home_ready_at_.size());
  for (const std::size_t step : {order_.size(), std::size_t{0}}) {
    for (std::size_t i = order_.size(); i-- > 0;)
      next_use_[i] = std::exchange(first_use[order_[i]], step + i);
  }
  auto slot = slots_.begin();
  for (const std::size_t chunk : std::views::reverse(order_)) {
    if (slot == slots_.end()) break;
    if (slot_of(chunk) == nullptr)
      *slot++ = {.chunk = chunk, .needed_at = first_use[chunk], .is_filled = true};
  }
}

Slots::Slot* Slots::slot_of(std::size_t chunk) {
  const auto found = std::ranges::find_if(
      slots_, [&](const Slot& slot) { return slot.is_filled && slot.chunk == chunk; });
  return found == slots_.end() ? nullptr : &*found;
}

// Null if every slot holds a chunk that is needed sooner.
Slots::Slot* Slots::load(std::size_t position) {
  const std::size_t chunk = order_[position % order_.size()];
  if (Slot* cached = slot_of(chunk)) return cached;
  Slot* victim = nullptr;
  const auto rank = [](const Slot& slot) { return std::pair(!slot.is_filled, slot.needed_at); };
  for (Slot& slot : slots_) {
    const bool is_free = &slot != in_use_ && (!slot.is_filled || slot.needed_at > position);
    if (is_free && (victim == nullptr || rank(slot) > rank(*victim))) victim = &slot;
  }
  if (victim == nullptr) return nullptr;
  const double start = std::max(victim->ready_at, home_ready_at_[chunk]);
  *victim = {chunk, position, traffic_.fetch(chunk_bytes_, start), true};
  return victim;
}

double Slots::use(std::size_t chunk, double now) {
  if (in_use_ != nullptr && in_use_->chunk == chunk) return now;
  if (Slot* last = std::exchange(in_use_, nullptr)) {
    last->ready_at =
        std::exchange(last->is_modified, false) ? traffic_.send(chunk_bytes_, now) : now;
    home_ready_at_[last->chunk] = std::max(home_ready_at_[last->chunk], last->ready_at);
  }
  in_use_ = load(position_);
  in_use_->needed_at = next_use_[position_];
  const std::size_t distance = prefetch_distance(slots_.size());
  for (std::size_t ahead = 1; ahead <= distance; ++ahead) load(position_ + ahead);
  ++position_;
  return std::max(now, in_use_->ready_at);
}

void Slots::modify_chunk_in_use() { in_use_->is_modified = true; }

void Slots::rewrite_on_host(std::size_t chunk, double until) {
  if (chunk >= home_ready_at_.size()) return;
  home_ready_at_[chunk] = until;
  if (Slot* slot = slot_of(chunk)) slot->is_filled = false;
}

}  // namespace memplan::planner
