#include "planner/parallel/layouts.h"

#include "planner/estimates.h"
#include "planner/parallel/part_peaks.h"
#include "python/bindings/profile.h"
#include "python/bindings/records.h"
#include "python/bindings/survey.h"

namespace memplan::bindings {

template <>
struct Fields<planner::Degrees> {
  static void visit(auto& degrees, const auto& field) {
    field("dp", degrees.dp);
    field("shard", degrees.shard);
    field("tp", degrees.tp);
    field("pp", degrees.pp);
    field("cp", degrees.cp);
    field("ep", degrees.ep);
  }
};

template <>
struct Fields<planner::Part> {
  static void visit(auto& part, const auto& field) {
    field("weights", part.weights);
    field("gradients", part.gradients);
    field("saved", part.saved);
    field("temporary", part.temporary);
    field("forward_seconds", part.forward_seconds);
    field("backward_seconds", part.backward_seconds);
    field("forward_reductions", part.forward_reductions);
    field("backward_reductions", part.backward_reductions);
    field("with_gradients", part.with_gradients);
    field("expert_weights", part.expert_weights);
    field("expert_gradients", part.expert_gradients);
    field("routed", part.routed);
    field("keys_and_values", part.keys_and_values);
    field("kind", part.kind);
  }
};

template <>
struct Fields<planner::Relief> {
  static void visit(auto& relief, const auto& field) {
    field("saving", relief.saving);
    field("host", relief.host);
    field("in_transit", relief.in_transit);
    field("seconds", relief.seconds);
    field("deferred", relief.deferred);
  }
};

template <>
struct Fields<planner::LayerOption> {
  static void visit(auto& option, const auto& field) {
    field("relief", option.relief);
    field("is_checkpoint", option.is_checkpoint);
    field("is_whole", option.is_whole);
  }
};

// The arguments of a LayerGraph.
struct PricedGraph {
  SectionRun run;
  planner::RunPrices prices;
  planner::PassSeconds idle;
};

template <>
struct Fields<PricedGraph> {
  static void visit(auto& graph, const auto& field) {
    field("run", graph.run);
    field("bytes", graph.prices.bytes);
    field("seconds", graph.prices.seconds);
    field("cover_seconds", graph.prices.cover_seconds);
    field("forward_idle", graph.idle.forward);
    field("backward_idle", graph.idle.backward);
  }
};

template <>
struct Fields<planner::Variant> {
  static void visit(auto& variant, const auto& field) {
    field("rows", variant.rows);
    field("hidden", variant.hidden);
    field("reduced", variant.reduced);
    field("embedding", variant.embedding);
    field("layers", variant.layers);
    field("head", variant.head);
    field("tied", variant.tied);
    field("options", variant.options);
  }
};

template <>
struct Fields<planner::OptimizerCost> {
  static void visit(auto& cost, const auto& field) {
    field("state", cost.state);
    field("temporary", cost.temporary);
    field("seconds", cost.seconds);
    field("host_seconds", cost.host_seconds);
  }
};

template <>
struct Fields<planner::Cluster> {
  static void visit(auto& cluster, const auto& field) {
    field("node_size", cluster.node_size);
    field("node_rate", cluster.node_rate);
    field("network_rate", cluster.network_rate);
    field("host_rate", cluster.host_rate);
  }
};

template <>
struct Fields<planner::Workload> {
  static void visit(auto& workload, const auto& field) {
    field("variants", workload.variants);
    field("optimizer", workload.optimizer);
    field("cluster", workload.cluster);
    field("batch", workload.batch);
    field("is_portable", workload.is_portable);
    field("zero_stages", workload.zero_stages);
    field("interleaves", workload.interleaves);
  }
};

template <>
struct Fields<planner::Estimate> {
  static void visit(auto& estimate, const auto& field) {
    field("parameter_bytes", estimate.parameter_bytes);
    field("saved_bytes", estimate.saved_bytes);
    field("temporary_bytes", estimate.temporary_bytes);
    field("workspace_bytes", estimate.workspace_bytes);
    field("flops", estimate.flops);
    field("kernels", estimate.kernels);
    field("seconds", estimate.seconds);
    field("forward_seconds", estimate.forward_seconds);
  }
};

namespace {

using namespace py::literals;
using namespace planner;

py::object describe_best(const Workload& workload, const py::object& degrees, double limit,
                         double seconds_to_beat) {
  const auto layout =
      best_layout(workload, from_attributes<Degrees>(degrees), limit, seconds_to_beat);
  if (!layout) return py::none();
  py::list stages;
  for (const StageChoice& s : layout->stages) {
    stages.append(py::dict("options"_a = layout->options[stages.size()],
                           "peak_reserved"_a = py::int_(py::float_(s.peak)),
                           "host_bytes"_a = py::int_(py::float_(s.host))));
  }
  return py::dict("variant"_a = layout->variant, "micro_batches"_a = layout->schedule.micro_batches,
                  "accumulation"_a = layout->schedule.accumulation,
                  "offload_state"_a = layout->schedule.offloads_state,
                  "zero"_a = layout->schedule.zero, "interleave"_a = layout->schedule.interleave,
                  "stages"_a = stages, "chunks"_a = layout->chunks,
                  "seconds_per_step"_a = layout->seconds);
}

std::vector<double> peaks_of_stages(const Workload& workload, const py::object& layout,
                                    const py::object& reliefs) {
  const auto count = [](const py::handle& source, const char* name) {
    return source.attr(name).cast<std::int64_t>();
  };
  // A layout's `zero` is 0 where nothing is sharded, and FSDP then runs as it does at 3.
  const Schedule schedule{count(layout, "micro_batches"), count(layout, "accumulation"),
                          layout.attr("offload_state").cast<bool>(),
                          count(layout, "zero") == 0 ? 3 : count(layout, "zero"),
                          count(layout, "interleave")};
  return stage_peaks(workload, from_attributes<Degrees>(layout), schedule,
                     from_attributes<std::vector<std::vector<Relief>>>(reliefs));
}

py::list describe_prices(const Trace& trace, const py::object& runs) {
  const Timeline timeline(trace);
  py::list all;
  for (const SectionRun& run : from_attributes<std::vector<SectionRun>>(runs)) {
    const RunPrices prices = prices_of(run, timeline);
    std::vector<std::string> modules;
    for (const SurveyOp& op : run.ops) {
      const auto kernel = std::min(static_cast<std::size_t>(op.first_kernel), trace.ops.size() - 1);
      modules.push_back(trace.texts[trace.sites[trace.ops.at(kernel).site].module]);
    }
    all.append(py::make_tuple(prices.bytes, prices.seconds, modules));
  }
  return all;
}

py::list describe_choices(const py::object& layer, const py::object& profile,
                          std::optional<std::pair<Keys, Keys>> given) {
  auto [run, prices, idle] = from_attributes<PricedGraph>(layer);
  const LayerGraph graph(std::move(run), std::move(prices), idle);
  const auto gpu = from_attributes<GpuProfile>(profile);
  py::list found;
  for (const SectionChoice& choice :
       given ? std::vector{SectionChoice{given->first, given->second}} : graph.best_choices(gpu))
    found.append(py::make_tuple(choice.recompute, choice.offload,
                                to_builtins(graph.relief_of(choice, gpu))));
  return found;
}

py::dict describe_estimates(const Trace& trace, std::optional<std::size_t> step) {
  const Estimates all = estimate(trace, step);
  py::dict modules;
  for (const auto& [name, each] : all.modules) modules[py::str(name)] = to_builtins(each);
  return py::dict("modules"_a = modules, "update"_a = to_builtins(all.update),
                  "parameter_order"_a = all.parameter_order);
}

// A separate call, because a step has many thousands of ops and few callers want them.
py::list describe_op_estimates(const Trace& trace, std::optional<std::size_t> step) {
  py::list ops;
  for (const auto& [site, each] : estimate(trace, step).ops)
    ops.append(py::make_tuple(site, to_builtins(each)));
  return ops;
}

}  // namespace

void bind_layouts(py::module_& module) {
  py::class_<Workload>(module, "Workload")
      .def(py::init(&from_attributes<Workload>))
      .def("best_layout", describe_best)
      .def("peaks", peaks_of_stages);
  module.def("uses_fsdp", [](const py::object& degrees, bool offloads_state) {
    return uses_fsdp(from_attributes<Degrees>(degrees), offloads_state);
  });
  module.def("part_peaks",
             [](const Trace& trace, std::size_t step, const std::vector<std::string>& modules) {
               py::list peaks;
               for (const PartPeak& each : part_peaks(trace, step, modules))
                 peaks.append(py::make_tuple(each.without_gradients, each.with_gradients));
               return peaks;
             });
  module.def("section_prices", describe_prices);
  module.def("layer_choices", describe_choices);
  module.def("all_reduce_seconds", [](const py::object& cluster, std::int64_t ranks, double bytes) {
    return from_attributes<Cluster>(cluster).all_reduce(bytes, ranks, 1);
  });
  module.def("estimate", describe_estimates);
  module.def("estimate_ops", describe_op_estimates);
}

}  // namespace memplan::bindings
