#include "planner/single_gpu/rehearsal.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <utility>

#include "planner/single_gpu/traffic.h"

namespace memplan::planner {
namespace {

// The share of a CPU update's time that Python loses, since the update's threads take its cores.
constexpr double kCpuUpdatePythonShare = 0.6;
// A shared host launches this much more slowly while its neighbours are busy.
constexpr double kBusyHostSlowness = 1.4;

}  // namespace

double Timing::on_busy_host() const { return std::max(seconds, kBusyHostSlowness * host_work); }

double Timing::cautious_seconds() const { return std::midpoint(seconds, on_busy_host()); }

Rehearsal::Rehearsal(const Step& step, const std::vector<SectionOptions>& sections,
                     const Packing& packing, const Habits& habits, std::optional<StateMode> mode)
    : step_(step), packing_(packing), habits_(habits), mode_(mode) {
  add_runs(sections);
  if (mode) add_chunks();
  points_.push_back({.event = step.update_begin});
  for (Point& point : points_) point.event = std::min(point.event, step.update_begin);
  std::ranges::stable_sort(points_, {}, &Point::event);
  for (std::int64_t from = step.begin; Point& point : points_)
    point.before = step.timeline.stretch(std::exchange(from, point.event), point.event);
  if (!mode) last_ = step.timeline.stretch(step.update_begin, step.end);
}

void Rehearsal::add_runs(const std::vector<SectionOptions>& sections) {
  std::map<std::string_view, Run> next;
  for (std::size_t i = 0; i < sections.size(); ++i) next[sections[i].name].section = i;
  for (const SectionRun& run : step_.survey.runs) {
    if (!step_.contains(run.begin)) continue;
    points_.push_back({run.begin, Moment::kSectionBegins, runs_.size()});
    points_.push_back({run.end, Moment::kSectionEnds, runs_.size()});
    if (run.backward_begin >= 0)
      points_.push_back({run.backward_begin, Moment::kSectionsBackward, runs_.size()});
    Run& own = next.at(run.name);
    runs_.push_back({&run, own.section, own.number++, following_seconds(run, step_.gpu)});
  }
}

void Rehearsal::add_chunks() {
  const Timeline& timeline = step_.timeline;
  Phase phase = Phase::kSetup;  // of the latest use
  for (std::int64_t op = timeline.kernel_at(step_.begin);
       mode_->slots > 0 && op < timeline.kernel_at(step_.update_begin); ++op) {
    const auto kernel = static_cast<std::size_t>(op);
    for (const AllocationId id : operands_of(timeline.trace(), kernel)) {
      const auto chunk = packing_.pageable_chunk_of.find(id);
      if (chunk == packing_.pageable_chunk_of.end()) continue;
      const auto event = static_cast<std::int64_t>(timeline.trace().ops[kernel].event);
      if (points_.empty() || points_.back().moment != Moment::kWeightsUsed ||
          points_.back().index != chunk->second || timeline.phase_of(kernel) != phase)
        points_.push_back({event, Moment::kWeightsUsed, chunk->second});
      ++points_.back().uses;
      phase = timeline.phase_of(kernel);
    }
  }
  for (std::size_t i = 0; const Chunk& chunk : packing_.chunks) {
    updates_.push_back(update_seconds(step_, packing_, chunk, *mode_));
    if (chunk.ready_at >= 0) {
      points_.push_back({chunk.ready_at, Moment::kGradientsReady, i});
      update_order_.push_back(i);
    }
    ++i;
  }
  std::ranges::stable_sort(update_order_, {},
                           [&](std::size_t i) { return packing_.chunks[i].ready_at; });
}

// One go through the step. Its methods mirror the executor's: tape/planned_tape.cpp for sections,
// and _executor/updates.py for chunks.
class Rehearsal::Walk {
 public:
  Walk(const Rehearsal& rehearsal, std::span<const SectionOption* const> sections,
       std::span<const ChunkOption* const> chunks)
      : rehearsal_(rehearsal),
        step_(rehearsal.step_),
        mode_(rehearsal.mode_.value_or(StateMode{})),
        sections_(sections),
        chunks_(chunks),
        is_following_(std::ranges::any_of(
            sections,
            [](auto* each) { return !each->recompute.empty() || !each->offload.empty(); })),
        traffic_(step_.gpu),
        slots_(traffic_, rehearsal.packing_.chunk_bytes, static_cast<std::size_t>(mode_.slots),
               order_of_uses()),
        fetched_at_(rehearsal.runs_.size(), kNotYet) {}

  Timing run() {
    start_overlapped_updates();
    for (const Point& point : rehearsal_.points_) {
      go_through(point.before);
      act(point);
    }
    go_through(rehearsal_.last_);
    return {std::max({now(), traffic_.idle_at(), updated_on_cpu_at_}), waiting_for_host_,
            host_work_};
  }

 private:
  static constexpr double kNotYet = -1;

  [[nodiscard]] double now() const { return std::max(clocks_.host, clocks_.device); }
  [[nodiscard]] const Chunk& chunk_at(std::size_t index) const {
    return rehearsal_.packing_.chunks[index];
  }
  [[nodiscard]] const RunWork& work_of(std::size_t run) const {
    return sections_[rehearsal_.runs_[run].section]->runs[rehearsal_.runs_[run].number];
  }
  [[nodiscard]] bool updates_in_slot(std::size_t chunk) const {
    return chunks_[chunk]->weights_on_host && !chunks_[chunk]->cpu_update();
  }

  void launch(double host_seconds, double device_seconds) {
    waiting_for_host_ += std::max(0.0, clocks_.host + host_seconds - clocks_.device);
    host_work_ += host_seconds;
    clocks_.launch(host_seconds, device_seconds);
  }
  void go_through(const Stretch& stretch) {
    const double unhindered = stretch.after({-HUGE_VAL, clocks_.device}).device;
    clocks_ = stretch.after(clocks_);
    host_work_ += stretch.host_seconds();
    waiting_for_host_ += clocks_.device - unhindered;
  }
  void wait_until(double time) { clocks_.device = std::max(clocks_.device, time); }

  // The chunks on the host in the order of their use, as act() will ask for them.
  [[nodiscard]] std::vector<std::size_t> order_of_uses() const {
    std::vector<std::size_t> order;
    if (mode_.slots == 0) return order;
    const auto note = [&](std::size_t chunk) {
      if (chunks_[chunk]->weights_on_host && (order.empty() || order.back() != chunk))
        order.push_back(chunk);
    };
    for (const auto& [event, moment, index, uses, before] : rehearsal_.points_) {
      if (moment == Moment::kWeightsUsed) {
        note(index);
      } else if (moment == Moment::kSectionsBackward) {
        for (const Rerun& rerun : work_of(index).reruns) {
          if (rerun.chunk) note(*rerun.chunk);
        }
      } else if (moment == Moment::kGradientsReady && mode_.in_backward) {
        if (updates_in_slot(index)) note(index);
      } else if (moment == Moment::kUpdateBegins && !mode_.in_backward) {
        for (const std::size_t chunk : rehearsal_.update_order_) {
          if (updates_in_slot(chunk)) note(chunk);
        }
      }
    }
    return order;
  }

  void act(const Point& point) {
    switch (point.moment) {
      case Moment::kSectionBegins:
        if (is_following_) begin_section(point.index);
        break;
      case Moment::kSectionEnds:
        end_section(point.index);
        break;
      case Moment::kSectionsBackward:
        if (is_following_) begin_backward_of(point.index);
        break;
      case Moment::kWeightsUsed:
        use_weights(point.index, point.uses);
        break;
      case Moment::kGradientsReady:
        mode_.in_backward ? update(point.index) : send_gradients(point.index);
        break;
      case Moment::kUpdateBegins:
        if (rehearsal_.mode_ && !mode_.in_backward) update_all();
        break;
    }
  }

  void begin_section(std::size_t run) {
    launch(rehearsal_.runs_[run].following.forward + work_of(run).host.forward, 0);
  }

  void end_section(std::size_t run) {
    wait_until(offloaded_at_);
    offloaded_at_ = traffic_.send(work_of(run).offloaded_bytes, now());
    if (rehearsal_.runs_[run].surveyed->is_last) wait_until(offloaded_at_);
  }

  void begin_backward_of(std::size_t run) {
    const bool has_earlier = run > 0 && !rehearsal_.runs_[run - 1].surveyed->is_last;
    for (const std::size_t each : {run, run - (has_earlier ? 1 : 0)}) {
      if (fetched_at_[each] == kNotYet)
        fetched_at_[each] = traffic_.fetch(work_of(each).offloaded_bytes, now());
    }
    launch(rehearsal_.runs_[run].following.backward + work_of(run).host.backward, 0);
    wait_until(fetched_at_[run]);
    for (const Rerun& rerun : work_of(run).reruns) {
      if (rerun.chunk && mode_.slots > 0) use_weights(*rerun.chunk, 1);
      go_through(rerun.kernels);
    }
  }

  void use_weights(std::size_t chunk, double uses) {
    if (!chunks_[chunk]->weights_on_host) return;
    launch(step_.on_host(python::kPageWeight) * uses, 0);
    wait_until(slots_.use(chunk, now()));
  }

  // Memory that is on its way to the host is freed before more takes its place.
  void make_room(bool is_needed) {
    if (is_needed || leaving_is_large_) wait_until(left_at_);
  }
  void leave(std::size_t chunk, Bytes bytes) {
    if (bytes == 0) return;
    left_at_ = traffic_.send(bytes, now());
    leaving_is_large_ = chunk_at(chunk).oversize;
  }

  void send_gradients(std::size_t chunk) {
    make_room(chunks_[chunk]->gradients_on_host);
    if (chunks_[chunk]->gradients_on_host) leave(chunk, chunk_at(chunk).trained);
  }

  void update_all() {
    for (const std::size_t chunk : rehearsal_.update_order_) {
      if (!chunks_[chunk]->gradients_on_host) continue;
      launch(0, gradient_pass_seconds(step_, chunk_at(chunk), rehearsal_.habits_));
    }
    for (const std::size_t chunk : rehearsal_.update_order_) update(chunk);
  }

  // What comes to the GPU for the chunk's update.
  [[nodiscard]] Bytes visiting_bytes(std::size_t chunk) const {
    const ChunkOption& option = *chunks_[chunk];
    if (option.cpu_update()) return 0;
    return (option.state_on_host ? chunk_at(chunk).state : 0) +
           (option.gradients_on_host ? chunk_at(chunk).trained : 0);
  }

  void prefetch_next_visitor() {
    const std::vector<std::size_t>& order = rehearsal_.update_order_;
    for (std::size_t i = updated_; arrived_at_ == kNotYet && i < order.size(); ++i) {
      const Bytes bytes = visiting_bytes(order[i]);
      if (bytes == 0) continue;
      if (i == updated_ || !chunk_at(order[i]).oversize) arrived_at_ = traffic_.fetch(bytes, now());
      return;
    }
  }

  void update(std::size_t chunk) {
    const ChunkOption& option = *chunks_[chunk];
    make_room(option.state_on_host || option.gradients_on_host);
    launch(option.update_host_seconds, 0);
    if (option.cpu_update()) {
      if (mode_.in_backward) leave(chunk, chunk_at(chunk).trained);
      if (option.updater == Updater::kCpu) updated_on_cpu_at_ = update_on_cpu(chunk, left_at_);
    } else {
      update_on_gpu(chunk);
    }
    ++updated_;
    prefetch_next_visitor();
  }

  void update_on_gpu(std::size_t chunk) {
    if (visiting_bytes(chunk) > 0) {
      prefetch_next_visitor();
      wait_until(std::exchange(arrived_at_, kNotYet));
    }
    if (updates_in_slot(chunk)) {
      wait_until(slots_.use(chunk, now()));
      slots_.modify_chunk_in_use();
    }
    launch(0, rehearsal_.updates_[chunk].device);
    if (chunks_[chunk]->state_on_host) leave(chunk, chunk_at(chunk).state);
  }

  // Returns when the new weights are where they live.
  double update_on_cpu(std::size_t chunk, double ready) {
    const double seconds = rehearsal_.updates_[chunk].cpu;
    cpu_idle_at_ = std::max({cpu_idle_at_, ready, clocks_.host}) + seconds;
    clocks_.host += kCpuUpdatePythonShare * seconds;
    if (chunks_[chunk]->weights_on_host) {
      slots_.rewrite_on_host(chunk, cpu_idle_at_);
      return cpu_idle_at_;
    }
    // The link's queue cannot take a copy that starts later, so its share of the link counts now.
    const Bytes bytes = chunk_at(chunk).trained;
    traffic_.fetch(bytes, now());
    return cpu_idle_at_ +
           transfer_seconds_at_gb(static_cast<double>(bytes), step_.gpu.to_device_gb_per_second);
  }

  // Those that the step before left, in the order in which the forward pass needs them.
  void start_overlapped_updates() {
    for (std::size_t chunk = 0; chunk < chunks_.size(); ++chunk) {
      if (chunks_[chunk]->updater == Updater::kCpuOverlapped) update_on_cpu(chunk, 0);
    }
  }

  const Rehearsal& rehearsal_;
  const Step& step_;
  StateMode mode_;
  std::span<const SectionOption* const> sections_;
  std::span<const ChunkOption* const> chunks_;
  bool is_following_;  // the executor follows each op as soon as any section has a measure

  Clocks clocks_;
  Traffic traffic_;
  Slots slots_;
  double waiting_for_host_ = 0;
  double host_work_ = 0;

  double offloaded_at_ = 0;         // of the latest run's activations
  std::vector<double> fetched_at_;  // of each run's
  std::size_t updated_ = 0;         // chunks
  double arrived_at_ = kNotYet;     // of the next chunk's state
  double left_at_ = 0;              // of the latest chunk's state or gradients
  bool leaving_is_large_ = false;
  double cpu_idle_at_ = 0;
  double updated_on_cpu_at_ = 0;
};

Timing Rehearsal::time(std::span<const SectionOption* const> sections,
                       std::span<const ChunkOption* const> chunks) const {
  return Walk(*this, sections, chunks).run();
}

double seconds_with(const Trace& trace, const Survey& survey, const GpuProfile& gpu,
                    const std::map<std::string, SectionChoice>& choices) {
  const Timeline timeline(trace, host_slowness(gpu));
  const Step step = heaviest_step(timeline, survey, gpu);
  const Packing no_chunks;
  const Habits habits = habits_of(step);
  const std::vector<SectionOptions> priced = priced_choices(step, no_chunks, choices);
  std::vector<const SectionOption*> sections(priced.size());
  for (std::size_t i = 0; i < sections.size(); ++i) sections[i] = &priced[i].options.front();
  return Rehearsal(step, priced, no_chunks, habits, std::nullopt).time(sections, {}).seconds;
}

}  // namespace memplan::planner
