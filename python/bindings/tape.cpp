#include "core/errors.h"
#include "python/bindings/owned.h"
#include "python/bindings/survey.h"
#include "python/bindings/tensors.h"
#include "python/bindings/topics.h"
#include "tape/planned_tape.h"
#include "tape/survey_tape.h"

// From libtorch_python, whose headers would take longer to compile than all of tape/.
namespace torch {
C10_IMPORT void translate_exception_to_python(const std::exception_ptr& thrown);
}

namespace memplan::bindings {
namespace {

using namespace tape;
using Keys = std::unordered_set<std::string>;

struct PlanHandle {
  std::shared_ptr<const PlannedTape::Plan> plan;
};

struct RunsHandle {
  std::shared_ptr<SurveyTape::Runs> runs = std::make_shared<SurveyTape::Runs>();
};

class PythonTrip final : public Trip {
 public:
  explicit PythonTrip(py::object trip) : trip_(shared(std::move(trip))) {}

  void finish() override {
    const py::gil_scoped_acquire gil;
    trip_->attr("finish")();
  }
  void fetch(const at::Tensor& bytes) override {
    const py::gil_scoped_acquire gil;
    trip_->attr("fetch")(to_python(bytes));
  }
  void wait() override {
    const py::gil_scoped_acquire gil;
    trip_->attr("wait")();
  }

 private:
  std::shared_ptr<py::object> trip_;
};

Send send_through(py::function start) {
  return [start = shared(std::move(start))](const at::Tensor& bytes,
                                            const std::vector<c10::Stream>& streams) {
    const Unobserved unobserved;
    const py::gil_scoped_acquire gil;
    py::list ids;
    for (const c10::Stream& stream : streams) ids.append(stream.id());
    return std::make_shared<PythonTrip>((*start)(to_python(bytes), ids));
  };
}

// `function` returns some tensors' handles, and an object that keeps them alive.
template <class... Arguments>
Tensors tensors_from(const py::object& function, const Arguments&... arguments) {
  const py::tuple result = function(arguments...);
  return tensors_at(result[0].cast<std::vector<std::uintptr_t>>());
}

bool follow_function(std::string name, const std::vector<std::uintptr_t>& inputs,
                     const py::object& run, py::object again) {
  FunctionCall call{std::move(name), tensors_at(inputs), [&] { return tensors_from(run); }, {}};
  if (!again.is_none()) {
    call.replay = [again = shared(std::move(again))](const Tensors& operands) {
      const py::gil_scoped_acquire gil;
      py::list given;
      for (const at::Tensor& operand : operands) given.append(to_python(operand));
      return tensors_from(*again, given);
    };
  }
  return Tape::take(call);
}

std::unordered_set<StorageId> storages_of(const std::vector<std::uintptr_t>& tensors) {
  std::unordered_set<StorageId> storages;
  for (const std::uintptr_t cdata : tensors) {
    if (const at::Tensor tensor = tensor_at(cdata); tensor.has_storage())
      storages.insert(id_of(tensor));
  }
  return storages;
}

// An op that fails while it is recomputed raises torch's own exception, because scripts catch
// torch.OutOfMemoryError by its class.
py::object unpack_saved(const Saved& saved) {
  at::Tensor tensor;
  try {
    const py::gil_scoped_release unlocked;
    tensor = saved.unpack();
  } catch (const Error&) {
    throw;
  } catch (const py::error_already_set&) {
    throw;
  } catch (const std::exception&) {
    torch::translate_exception_to_python(std::current_exception());
    throw py::error_already_set();
  }
  return to_python(tensor);
}

// A run that never ended belongs to a forward pass that is still in progress.
py::list finished_runs(const RunsHandle& handle) {
  py::list runs;
  for (const SectionRun& run : *handle.runs) {
    if (run.end > 0) runs.append(to_builtins(run));
  }
  return runs;
}

}  // namespace

void bind_tape(py::module_& module) {
  module.def("announce_write",
             [](const std::vector<std::uintptr_t>& tensors, const std::string& writer) {
               for (const std::uintptr_t cdata : tensors) announce_write(tensor_at(cdata), writer);
             });
  module.def("follow_function", follow_function);
  module.def("pause_tape", Tape::pause);
  module.def("resume_tape", Tape::resume);
  py::class_<Saved, std::shared_ptr<Saved>>(module, "Saved").def("unpack", unpack_saved);
  py::class_<Tape>(module, "Tape")
      .def("start", &Tape::start)
      .def("next_section", &Tape::next_section)
      .def("stop", &Tape::stop)
      .def("add_refilled",
           [](Tape& tape, const std::vector<std::uintptr_t>& tensors) {
             tape.add_refilled(storages_of(tensors));
           })
      .def("unmatched_sections", &Tape::unmatched_sections)
      .def("pack", [](Tape& tape, std::uintptr_t cdata) { return tape.pack(tensor_at(cdata)); });
  py::class_<PlanHandle>(module, "Decisions")
      .def(py::init([](std::map<std::string, std::pair<Keys, Keys>> sections) {
        auto plan = std::make_shared<PlannedTape::Plan>();
        for (auto& [name, keys] : sections)
          (*plan)[name] = {std::move(keys.first), std::move(keys.second)};
        return PlanHandle{std::move(plan)};
      }))
      .def("tape",
           [](const PlanHandle& handle, const std::string& device,
              const std::vector<std::uintptr_t>& persistent,
              py::function send) -> std::unique_ptr<Tape> {
             return std::make_unique<PlannedTape>(c10::Device(device), storages_of(persistent),
                                                  handle.plan, send_through(std::move(send)));
           });
  py::class_<RunsHandle>(module, "SectionRuns")
      .def(py::init())
      .def("finished", finished_runs)
      .def("tape",
           [](const RunsHandle& handle, const std::string& device,
              const std::vector<std::uintptr_t>& persistent) -> std::unique_ptr<Tape> {
             return std::make_unique<SurveyTape>(c10::Device(device), storages_of(persistent),
                                                 handle.runs);
           });
}

}  // namespace memplan::bindings
