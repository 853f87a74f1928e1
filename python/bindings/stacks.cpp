#include "python/bindings/stacks.h"

#include "core/errors.h"

namespace memplan::bindings {
namespace {

constexpr std::size_t kLongestName = 1000;

std::string_view text_of(PyObject* object) {
  Py_ssize_t length = 0;
  const char* text =
      object != nullptr && PyUnicode_Check(object) ? PyUnicode_AsUTF8AndSize(object, &length) : "";
  if (text == nullptr) PyErr_Clear();
  return text == nullptr ? "?" : std::string_view(text, static_cast<std::size_t>(length));
}

// "at::_ops::mm::call(...)" is aten::mm.
std::string op_in(std::string_view function) {
  constexpr std::string_view kOps = "at::_ops::";
  if (!function.starts_with(kOps)) return "";
  function = function.substr(kOps.size(), kLongestName);
  const auto is_word = [](unsigned char c) {
    return c == '_' || (c < 128 && std::isalnum(c) != 0);
  };
  return "aten::" + std::string(function.begin(), std::ranges::find_if_not(function, is_word));
}

}  // namespace

StackReader::File& StackReader::file_of(PyObject* frame) {
  if (!PyDict_Check(frame)) throw BadInput("a stack frame is not a dict");
  PyObject* name = PyDict_GetItem(frame, filename_key_.ptr());
  if (const auto found = files_by_object_.find(name); found != files_by_object_.end()) {
    return *found->second;
  }
  const std::string_view text = text_of(name);
  const auto [entry, added] = files_.try_emplace(std::string(text.substr(0, kLongestName)));
  if (added) {
    std::tie(entry->second.shown, entry->second.role) =
        describe_file_(py::bytes(entry->first)).cast<std::pair<std::string, std::string>>();
  }
  // Pickles mostly share their strings. One that does not would only fill this.
  if (files_by_object_.size() < 100'000) files_by_object_[name] = &entry->second;
  return entry->second;
}

TextId StackReader::line_of(PyObject* frame, File& file) {
  PyObject* number = PyDict_GetItem(frame, line_key_.ptr());
  int overflow = 0;
  const long line =
      number != nullptr && PyLong_Check(number) ? PyLong_AsLongAndOverflow(number, &overflow) : 0;
  TextId& text = file.lines[line];
  if (text == 0) text = tables_.intern(file.shown + ':' + std::to_string(line));
  return text;
}

std::string_view StackReader::name_of(PyObject* frame) const {
  return text_of(PyDict_GetItem(frame, name_key_.ptr()));
}

void StackReader::read(PyObject* frames, HistoryEntry& entry) {
  if (frames == nullptr || frames == Py_None) return;
  if (!PyList_Check(frames) && !PyTuple_Check(frames)) throw BadInput("'frames' is not a list");
  Site site{.phase = Phase::kOther};
  bool in_loop = true;
  bool has_python = false;
  // From the outermost frame inward.
  for (Py_ssize_t i = PySequence_Fast_GET_SIZE(frames); i-- > 0;) {
    PyObject* frame = PySequence_Fast_GET_ITEM(frames, i);
    File& file = file_of(frame);
    const std::string_view role = file.role;
    if (role == "native") {
      const std::string_view name = name_of(frame);
      if (name.starts_with("torch::autograd::Engine")) site.phase = Phase::kBackward;
      if (site.op == 0) site.op = tables_.intern(op_in(name));
      continue;
    }
    has_python = true;
    if (role == "user" || role == "library") {
      const std::string_view name = name_of(frame);
      if (name == "forward" && site.phase == Phase::kOther) site.phase = Phase::kForward;
      const bool builds = name == "__init__" || name == "from_pretrained" || name == "from_config";
      if (builds && site.phase == Phase::kOther) site.phase = Phase::kSetup;
      in_loop = in_loop && site.phase == Phase::kOther && (role == "user" || entry.loop_line == 0);
      const TextId line = line_of(frame, file);
      (role == "user" ? site.user_line : site.library_line) = line;
      if (role == "user") site.library_line = 0;
      if (role == "user" && in_loop) entry.loop_line = line;
    } else if (role == "module" && name_of(frame) == "_apply") {
      site.phase = Phase::kSetup;
    } else if (role == "module" && site.phase != Phase::kSetup) {
      const bool again = site.phase == Phase::kBackward || site.phase == Phase::kRecompute;
      site.phase = again ? Phase::kRecompute : Phase::kForward;
    } else if (role == "optimizer") {
      site.phase = Phase::kOptimizer;
    } else if (role == "autograd" && site.phase != Phase::kForward) {
      site.phase = Phase::kBackward;
    }
  }
  saw_python_ = saw_python_ || has_python;
  if (site.phase == Phase::kSetup) {
    entry.category = Category::kParameter;
    entry.loop_line = 0;
  }
  if (has_python || site.op != 0) entry.site = tables_.intern(site);
}

void StackReader::mark_backward(std::vector<HistoryEntry>& entries) {
  if (!saw_python_) return;
  const SiteId backward = tables_.intern(Site{.phase = Phase::kBackward});
  for (HistoryEntry& entry : entries) {
    if (entry.site == 0) entry.site = backward;
  }
}

}  // namespace memplan::bindings
