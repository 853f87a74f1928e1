// Stands in for the CUDA runtime where LibTorch asks for it: devices, streams, events, generators.
#include <ATen/EmptyTensor.h>
#include <ATen/core/Generator.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/version.h>

#include <array>
#include <atomic>
#include <cstring>

#include "tracer/attribution.h"
#include "tracer/device_memory.h"
#include "tracer/install.h"
#include "tracer/session.h"

namespace memplan::tracer {
namespace {

using c10::Device;
using c10::DeviceIndex;
using c10::Stream;

Stream stream_with(c10::StreamId id) { return Stream(Stream::UNSAFE, own_device(), id); }

class DeviceGuard final : public c10::impl::DeviceGuardImplInterface {
 public:
  [[nodiscard]] c10::DeviceType type() const override { return c10::kCUDA; }
  [[nodiscard]] DeviceIndex deviceCount() const noexcept override { return device_count(); }
  [[nodiscard]] Device getDevice() const override { return own_device(); }
  void uncheckedSetDevice(Device /*device*/) const noexcept override {}

  void setDevice(Device device) const override { check_device(device.index()); }

  [[nodiscard]] Device exchangeDevice(Device device) const override {
    setDevice(device);
    return own_device();
  }

  [[nodiscard]] Stream getStream(Device /*device*/) const override {
    return stream_with(current_stream());
  }
  [[nodiscard]] Stream getDefaultStream(Device /*device*/) const override { return stream_with(0); }

  // PyTorch hands out 32 streams of each priority in turn.
  [[nodiscard]] Stream getNewStream(Device /*device*/, int priority) const override {
    static std::array<std::atomic<int>, 4> handed_out{};
    const int level = std::clamp(-priority, 0, 3);
    return stream_with(1 + 32 * level + handed_out.at(static_cast<std::size_t>(level))++ % 32);
  }

  [[nodiscard]] Stream getStreamFromGlobalPool(Device device, bool urgent) const override {
    return getNewStream(device, urgent ? -3 : 0);
  }

  [[nodiscard]] Stream exchangeStream(Stream stream) const override {
    const Stream previous = stream_with(current_stream());
    set_current_stream(static_cast<StreamId>(stream.id()));
    return previous;
  }

  void record(void** event, const Stream& /*stream*/, const DeviceIndex /*device*/,
              const c10::EventFlag /*flag*/) const override {
    static char recorded = 0;
    *event = &recorded;
  }

  void recordDataPtrOnStream(const c10::DataPtr& pointer, const Stream& stream) const override {
    if (pointer.get() == nullptr || !pointer.device().is_cuda()) return;
    recorder().record_stream(static_cast<Block*>(pointer.get_context())->ticket,
                             static_cast<StreamId>(stream.id()), current_site());
  }

  void block(void* /*event*/, const Stream& /*stream*/) const override {}
  bool queryEvent(void* /*event*/) const override { return true; }
  [[nodiscard]] bool queryStream(const Stream& /*stream*/) const override { return true; }
  void synchronizeStream(const Stream& /*stream*/) const override { wait(); }
  void synchronizeEvent(void* /*event*/) const override { wait(); }
  void synchronizeDevice(const DeviceIndex /*device*/) const override { wait(); }

  // Not zero, since scripts divide by it.
  double elapsedTime(void* /*from*/, void* /*to*/, const DeviceIndex /*device*/) const override {
    return 1;
  }

#if TORCH_VERSION_MINOR >= 16
  void waitStream(const Stream& /*waiter*/, const Stream& /*source*/) const override {}
#endif

 private:
  static void wait() { recorder().mark(EventKind::kSynchronize); }
};

// Keeps a seed and an offset, in CUDA's 16-byte format, and draws nothing.
class Generator final : public c10::GeneratorImpl {
 public:
  Generator() : GeneratorImpl(own_device(), c10::DispatchKeySet(c10::DispatchKey::CUDA)) {}

  void set_current_seed(std::uint64_t seed) override { state_ = {seed, 0}; }
  void set_offset(std::uint64_t offset) override { state_[1] = offset; }
  [[nodiscard]] std::uint64_t get_offset() const override { return state_[1]; }
  [[nodiscard]] std::uint64_t current_seed() const override { return state_[0]; }
  std::uint64_t seed() override { return state_[0]; }

  void set_state(const c10::TensorImpl& state) override {
    at::detail::check_rng_state(state);
    const auto bytes = std::min(sizeof(state_), static_cast<std::size_t>(state.numel()));
    if (bytes > 0) std::memcpy(state_.data(), state.data(), bytes);
  }

  [[nodiscard]] c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    const at::TensorBase state = at::detail::empty_cpu({sizeof(state_)}, c10::kByte);
    std::memcpy(state.data_ptr(), state_.data(), sizeof(state_));
    return state.getIntrusivePtr();
  }

  // Compiled code swaps states in and out when it recomputes. A trace draws nothing from them.
  void graphsafe_set_state(const c10::intrusive_ptr<c10::GeneratorImpl>& other) override {
    state_ = {other->current_seed(), other->get_offset()};
  }
  [[nodiscard]] c10::intrusive_ptr<c10::GeneratorImpl> graphsafe_get_state() const override {
    return clone();
  }

 private:
  [[nodiscard]] Generator* clone_impl() const override {
    auto* copy = new Generator;
    copy->state_ = state_;
    return copy;
  }

  std::array<std::uint64_t, 2> state_{};
};

class Hooks final : public at::CUDAHooksInterface {
 public:
  void init() const override {}
  [[nodiscard]] bool isBuilt() const override { return true; }
  [[nodiscard]] bool isAvailable() const override { return true; }
  [[nodiscard]] bool hasCUDA() const override { return true; }
  [[nodiscard]] bool hasCUDART() const override { return true; }
  [[nodiscard]] bool hasCuDNN() const override { return true; }
  [[nodiscard]] bool hasCuSOLVER() const override { return true; }
  [[nodiscard]] bool hasCuBLASLt() const override { return true; }
  [[nodiscard]] bool compiledWithCuDNN() const override { return true; }
  [[nodiscard]] bool supportsDilatedConvolutionWithCuDNN() const override { return true; }
  [[nodiscard]] bool supportsDepthwiseConvolutionWithCuDNN() const override { return true; }
  [[nodiscard]] bool supportsBFloat16ConvolutionWithCuDNNv8() const override { return has_bf16(); }
  [[nodiscard]] bool supportsBFloat16RNNWithCuDNN() const override { return has_bf16(); }
  [[nodiscard]] long versionCuDNN() const override { return session().target.cudnn; }
  [[nodiscard]] long versionRuntimeCuDNN() const override { return versionCuDNN(); }
  [[nodiscard]] long versionCUDART() const override { return 13000; }
  [[nodiscard]] double batchnormMinEpsilonCuDNN() const override { return 0; }
  [[nodiscard]] std::string showConfig() const override { return "  - memplan's virtual GPU\n"; }

  [[nodiscard]] bool hasPrimaryContext(DeviceIndex /*device*/) const override { return true; }
  [[nodiscard]] DeviceIndex current_device() const override { return own_device().index(); }
  [[nodiscard]] DeviceIndex getCurrentDevice() const override { return own_device().index(); }
  [[nodiscard]] DeviceIndex deviceCount() const override { return device_count(); }
  [[nodiscard]] int getNumGPUs() const override { return device_count(); }
  void deviceSynchronize(DeviceIndex /*device*/) const override {}
  Device getDeviceFromPtr(void* /*pointer*/) const override { return own_device(); }

  [[nodiscard]] c10::Allocator* getCUDADeviceAllocator() const override {
    return device_allocator();
  }
  [[nodiscard]] c10::Allocator* getPinnedMemoryAllocator() const override {
    return pinned_allocator();
  }
  bool isPinnedPtr(const void* pointer) const override { return is_pinned(pointer); }

  [[nodiscard]] const at::Generator& getDefaultGenerator(DeviceIndex /*device*/) const override {
    static const auto* const generator = new at::Generator(getNewGenerator(0));
    return *generator;
  }

  [[nodiscard]] at::Generator getNewGenerator(DeviceIndex /*device*/) const override {
    return at::make_generator<Generator>();
  }

 private:
  static bool has_bf16() { return session().target.gpu.major >= 8; }
};

}  // namespace

void install_runtime() {
  c10::impl::device_guard_impl_registry.at(static_cast<std::size_t>(c10::kCUDA)) = new DeviceGuard;
  c10::SetAllocator(c10::kCUDA, device_allocator(), /*priority=*/255);
  // LibTorch has no way to replace its CUDA hooks, so ours are built over them. That is sound only
  // while the object is a lone vtable pointer.
  static_assert(sizeof(Hooks) == sizeof(void*));
  // NOLINTNEXTLINE(cppcoreguidelines-pro-type-const-cast)
  new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) Hooks;
}

}  // namespace memplan::tracer
