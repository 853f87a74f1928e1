#include "planner/layouts.h"

#include "planner/estimates.h"
#include "python/bindings/rows.h"

namespace memplan::bindings {
namespace {

using namespace py::literals;
using namespace planner;

Part read_part(const py::handle& row) {
  Part p;
  unpack(row, p.weights, p.gradients, p.saved, p.temporary, p.forward_seconds, p.backward_seconds,
         p.forward_reductions, p.backward_reductions, p.light_saving, p.light_seconds);
  return p;
}

Workload read_workload(const py::list& variants, const py::tuple& optimizer,
                       const py::tuple& cluster, std::int64_t batch, bool is_portable) {
  Workload w{
      .variants = {}, .optimizer = {}, .cluster = {}, .batch = batch, .is_portable = is_portable};
  unpack(optimizer, w.optimizer.state, w.optimizer.temporary, w.optimizer.seconds,
         w.optimizer.host_seconds);
  unpack(cluster, w.cluster.node_size, w.cluster.node_rate, w.cluster.network_rate,
         w.cluster.host_rate);
  for (const py::handle row : variants) {
    Variant& variant = w.variants.emplace_back();
    py::object embedding;
    py::object head;
    py::list layers;
    unpack(row, variant.tp, variant.rows, variant.hidden, embedding, layers, head, variant.tied);
    variant.embedding = read_part(embedding);
    variant.head = read_part(head);
    for (const py::handle layer : layers) variant.layers.push_back(read_part(layer));
  }
  return w;
}

py::object describe_best(const Workload& workload, const std::array<std::int64_t, 4>& degrees,
                         double limit) {
  const auto layout =
      best_layout(workload, {degrees[0], degrees[1], degrees[2], degrees[3]}, limit);
  if (!layout) return py::none();
  py::list stages;
  for (const StagePlan& s : layout->stages) {
    stages.append(py::dict("layers"_a = s.end - s.first, "recomputed"_a = s.recomputed,
                           "offloaded"_a = s.offloaded, "lightened"_a = s.lightened,
                           "peak_reserved"_a = py::int_(py::float_(s.peak)),
                           "host_bytes"_a = py::int_(py::float_(s.host))));
  }
  return py::dict("variant"_a = layout->variant, "micro_batches"_a = layout->schedule.micro_batches,
                  "accumulation"_a = layout->schedule.accumulation,
                  "offload_state"_a = layout->schedule.offloads_state, "stages"_a = stages,
                  "seconds_per_step"_a = layout->seconds);
}

auto row_of(const Estimate& e) {
  return std::tuple(e.parameter_bytes, e.saved_bytes, e.temporary_bytes, e.workspace_bytes, e.flops,
                    e.kernels, e.seconds, e.forward_seconds);
}

py::tuple describe_estimates(const Trace& trace, std::optional<std::size_t> step) {
  const Estimates all = estimate(trace, step);
  py::list ops;
  py::list modules;
  for (const auto& [site, each] : all.ops) ops.append(py::make_tuple(site, row_of(each)));
  for (const auto& [name, each] : all.modules) modules.append(py::make_tuple(name, row_of(each)));
  return py::make_tuple(ops, modules, row_of(all.update), all.parameter_order);
}

}  // namespace

void bind_layouts(py::module_& module) {
  py::class_<Workload>(module, "Workload")
      .def(py::init(&read_workload))
      .def("best_layout", describe_best);
  module.def("uses_fsdp", [](std::int64_t dp, std::int64_t shard, std::int64_t pp, bool offloads) {
    return uses_fsdp({.dp = dp, .shard = shard, .pp = pp}, offloads);
  });
  module.def("estimate", describe_estimates);
}

}  // namespace memplan::bindings
