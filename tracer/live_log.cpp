#include "tracer/live_log.h"

#include <ATen/record_function.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <c10/util/ThreadLocalDebugInfo.h>
#include <torch/csrc/profiler/orchestration/observer.h>

#include <bit>
#include <mutex>
#include <unordered_map>

#include "ops/probe/torch_values.h"
#include "tracer/attribution.h"
#include "tracer/op_clock.h"
#include "tracer/recorder.h"
#include "tracer/tracer.h"

namespace memplan::tracer {
namespace {

namespace profiler = torch::profiler::impl;

constexpr std::size_t kMaxLiveAllocations = 20'000'000;

// How deeply ops are nested. The outermost is the one that the script called.
thread_local int depth = 0;
// The events of the running op, which get their site when it ends.
thread_local std::vector<std::size_t> pending;

// The hook also reports the autograd engine's ranges and Python's autograd functions, which are not
// ops.
bool is_op(std::string_view name) {
  return name.find("::") != std::string_view::npos && !name.starts_with("autograd::") &&
         !name.starts_with("profiler::");
}

using Shapes = std::vector<std::pair<Address, TextId>>;

TextId shape_of(const at::Tensor& tensor) {
  std::string text = std::string(dtype_name(to_dtype(tensor.scalar_type()))) + '[';
  for (const std::int64_t size : tensor.sizes()) {
    if (text.back() != '[') text += ',';
    text += std::to_string(size);
  }
  return recorder().intern(text + ']');
}

Shapes shapes_of(std::span<const c10::IValue> results) {
  Shapes shapes;
  for (const c10::IValue& result : results) {
    for_each_torch_tensor(result, [&](const at::Tensor& tensor) {
      const bool is_dense = tensor.defined() && tensor.has_storage() && !tensor.is_nested() &&
                            !tensor.unsafeGetTensorImpl()->is_python_dispatch();
      if (is_dense && dtype_with_code(static_cast<std::int64_t>(tensor.scalar_type()))) {
        const auto& memory = tensor.storage().unsafeGetStorageImpl()->_mutable_data_ptr_no_checks();
        shapes.emplace_back(std::bit_cast<Address>(memory.get()), shape_of(tensor));
      }
    });
  }
  return shapes;
}

}  // namespace

// LibTorch casts whatever is in its profiler slot to a profiler's state. So this derives from one,
// with profiling disabled.
class LiveLog::State final : public profiler::ProfilerStateBase {
 public:
  State(c10::Device device, Listener listener, bool hears_every_op)
      : ProfilerStateBase(profiler::ProfilerConfig(profiler::ProfilerState::Disabled, false,
                                                   /*profile_memory=*/true)),
        clock(device),
        device_(device),
        listener_(std::move(listener)),
        hears_every_op_(hears_every_op) {}

  profiler::ActiveProfilerType profilerType() override {
    return profiler::ActiveProfilerType::NONE;
  }

  // The allocator holds its lock here, so this must not wait for Python's.
  void reportMemoryUsage(void* pointer, std::int64_t change, std::size_t total,
                         std::size_t reserved, c10::Device device) override {
    if (device != device_) return;
    const std::scoped_lock lock(mutex);
    const auto address = std::bit_cast<Address>(pointer);
    free(address);
    if (change > 0) allocate(address, change);
    // The CPU allocator's total omits what was allocated before the log began, so use our own.
    const Bytes now = device.is_cpu() ? allocated : static_cast<Bytes>(total);
    missed = std::max(missed, std::abs(now - allocated));
    peaks = {std::max(peaks.allocated, now),
             std::max({peaks.reserved, now, static_cast<Bytes>(reserved)})};
  }

  void reportOutOfMemory(std::int64_t bytes, std::size_t /*total*/, std::size_t /*reserved*/,
                         c10::Device device) override {
    const std::scoped_lock lock(mutex);
    if (device != device_ || !allocate(0, std::min(bytes, kMaxAllocation))) return;
    last_failure = trace.allocations.size() - 1;
    trace.allocations.back().optional = true;
    free(0);
  }

  bool allocate(Address address, Bytes bytes) {
    if (trace.allocations.size() == kMaxLiveAllocations) return false;
    const auto id = static_cast<AllocationId>(trace.allocations.size());
    const auto stream = c10::impl::VirtualGuardImpl(device_.type()).getStream(device_).id();
    const StreamId number = streams_.try_emplace(stream, streams_.size()).first->second;
    trace.allocations.push_back(
        {.bytes = bytes, .upper_bytes = bytes, .site = current_site(), .stream = number});
    live[address] = id;
    allocated += bytes;
    add(EventKind::kAlloc, id);
    return true;
  }

  static std::unique_ptr<at::ObserverContext> enter(const at::RecordFunction& op) {
    if (is_op(op.name())) ++depth;
    return nullptr;
  }

  // The site is taken after the op, because only then is it known whether it made an autograd node.
  static void leave(const at::RecordFunction& op, at::ObserverContext* /*context*/) {
    if (!is_op(op.name())) return;
    auto* state =
        dynamic_cast<State*>(c10::ThreadLocalDebugInfo::get(c10::DebugInfoKind::PROFILER_STATE));
    if (depth == 1 && state != nullptr) state->finish(op);
    if (--depth == 0) pending.clear();
  }

  // Breaks a reference cycle: the listener may own this log's owner.
  void forget_listener() { listener_ = nullptr; }

  std::mutex mutex;
  OpClock clock;
  Trace trace;
  std::unordered_map<Address, AllocationId> live;
  Bytes allocated = 0;
  Bytes missed = 0;
  LivePeaks peaks;
  std::optional<std::size_t> last_failure;

 private:
  void add(EventKind kind, AllocationId id) {
    if (depth > 0) pending.push_back(trace.events.size());
    trace.events.push_back({kind, current_site(), id});
  }

  void free(Address address) {
    if (const auto block = live.extract(address)) {
      allocated -= trace.allocations[block.mapped()].bytes;
      add(EventKind::kFree, block.mapped());
    }
  }

  void finish(const at::RecordFunction& op) {
    const std::string_view name = op.name();
    const SiteId site = enter_op(recorder().intern(name));
    const Shapes shapes = pending.empty() ? Shapes() : shapes_of(op.outputs());
    std::unique_lock lock(mutex);
    for (const auto& [address, shape] : shapes) {
      const auto block = live.find(address);
      if (block != live.end() && trace.allocations[block->second].shape == 0)
        trace.allocations[block->second].shape = shape;
    }
    for (const std::size_t index : pending) {
      Event& event = trace.events[index];
      event.site = site;
      if (event.kind == EventKind::kAlloc) trace.allocations[event.allocation].site = site;
    }
    // The others make views.
    if (!pending.empty() || name.ends_with('_')) {
      const std::size_t first = pending.empty() ? trace.events.size() : pending.front();
      trace.ops.push_back({std::max(first, trace.ops.empty() ? 0 : trace.ops.back().event), site});
      clock.tick();
    }
    const Bytes peak =
        std::exchange(announced_, peaks.allocated) < peaks.allocated ? peaks.allocated : 0;
    const Bytes now = allocated;
    lock.unlock();
    if (listener_ && (hears_every_op_ || peak > 0)) listener_(site, now, peak);
  }

  c10::Device device_;
  Listener listener_;
  bool hears_every_op_;
  Bytes announced_ = 0;
  std::unordered_map<c10::StreamId, StreamId> streams_{{0, 0}};
};

struct LiveLog::Hooks {
  explicit Hooks(const std::shared_ptr<State>& state)
      : guard(c10::DebugInfoKind::PROFILER_STATE, state),
        callback(at::addThreadLocalCallback(at::RecordFunctionCallback(State::enter, State::leave)
                                                .needsOutputs(true)
                                                .scopes({at::RecordScope::FUNCTION}))) {}
  Hooks(const Hooks&) = delete;
  Hooks& operator=(const Hooks&) = delete;
  ~Hooks() { at::removeCallback(callback); }

  c10::DebugInfoGuard guard;
  at::CallbackHandle callback;
};

LiveLog::LiveLog(c10::Device device, std::span<const std::pair<Address, Bytes>> blocks,
                 Bytes reserved, Listener listener, bool hears_every_op)
    : state_(std::make_shared<State>(device, std::move(listener), hears_every_op)) {
  install_attribution();
  restart_attribution();
  for (const auto& [address, bytes] : blocks) state_->allocate(address, bytes);
  state_->peaks = {state_->allocated, std::max(state_->allocated, reserved)};
  hooks_ = std::make_unique<Hooks>(state_);
}

LiveLog::~LiveLog() = default;

void LiveLog::stop() {
  hooks_.reset();
  state_->forget_listener();
}

void LiveLog::label(Address address, Category category, const std::string& name) {
  const TextId text = recorder().intern(name);
  const std::scoped_lock lock(state_->mutex);
  if (const auto block = state_->live.find(address); block != state_->live.end()) {
    state_->trace.allocations[block->second].category = category;
    state_->trace.allocations[block->second].name = text;
  }
}

void LiveLog::end_step() {
  const std::scoped_lock lock(state_->mutex);
  state_->trace.events.push_back({.kind = EventKind::kStepEnd});
  state_->clock.end_step(state_->trace.ops.size());
}

void LiveLog::note_fatal_failure() {
  const std::scoped_lock lock(state_->mutex);
  if (state_->last_failure) state_->trace.allocations[*state_->last_failure].optional = false;
}

Bytes LiveLog::allocated() const {
  const std::scoped_lock lock(state_->mutex);
  return state_->allocated;
}

LivePeaks LiveLog::peaks() const {
  const std::scoped_lock lock(state_->mutex);
  return state_->peaks;
}

Trace LiveLog::snapshot(std::string gpu) const {
  const std::scoped_lock lock(state_->mutex);
  Trace trace = state_->trace;
  state_->clock.fill_in(trace.ops);
  trace.gpu = std::move(gpu);
  trace.torch = torch_version();
  recorder().read([&](const Trace& tables) {
    std::tie(trace.texts, trace.sites) = std::tie(tables.texts, tables.sites);
  });
  if (state_->missed > 0) {
    trace.assumptions.push_back(
        "Up to " + std::to_string(state_->missed) +
        " bytes are in the peaks but not in the trace: other threads or another profiler had those "
        "events, or it passed 20 million allocations.");
  }
  return trace;
}

}  // namespace memplan::tracer
