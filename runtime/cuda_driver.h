// The CUDA driver's C interface, as far as the runtime uses it. It is declared here and loaded by
// name, so that building needs no toolkit and importing needs no driver.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace memplan::runtime::cuda {

inline constexpr int kSuccess = 0;
inline constexpr int kOutOfMemory = 2;
inline constexpr int kDeinitialized = 4;
inline constexpr int kNotReady = 600;

inline constexpr unsigned kStreamNonBlocking = 1;
inline constexpr unsigned kEventWithoutTiming = 2;
inline constexpr unsigned kHostMemoryPortable = 1;
inline constexpr int kPoolReleaseThreshold = 4;
inline constexpr int kPoolReserved = 5;
inline constexpr int kPoolUsed = 7;

struct Location {
  int type = 1;  // a device
  int device = 0;
};

struct PoolProperties {
  int type = 1;  // pinned
  int handle_types = 0;
  Location location;
  std::array<std::uint64_t, 9> unused{};
};

struct AllocationProperties {
  int type = 1;  // pinned
  int handle_types = 0;
  Location location;
  std::array<std::uint64_t, 2> unused{};
};

struct Access {
  Location location;
  int flags = 3;  // read and write
};

// Throws Unsupported if there is no driver, or it lacks the function.
void* find_function(const char* name);
// Throws OutOfMemory or Error unless the call succeeded.
void check(int status, const char* name);

template <class... Parameters>
class Function {
 public:
  explicit Function(const char* name)
      : name_(name), function_(reinterpret_cast<int (*)(Parameters...)>(find_function(name))) {}

  void operator()(Parameters... arguments) const { check(function_(arguments...), name_); }
  [[nodiscard]] int status(Parameters... arguments) const { return function_(arguments...); }

 private:
  const char* name_;
  int (*function_)(Parameters...);
};

// The driver declares device pointers as 64-bit integers. They are passed the same way as pointers,
// so they are declared as pointers here.
struct Driver {
  using Size = std::int64_t;
  using Flags = std::uint64_t;

  Function<unsigned> init{"cuInit"};
  Function<int*, int> get_device{"cuDeviceGet"};
  Function<void**, int> retain_context{"cuDevicePrimaryCtxRetain"};
  Function<void**> get_context{"cuCtxGetCurrent"};
  Function<void*> set_context{"cuCtxSetCurrent"};
  Function<> synchronize{"cuCtxSynchronize"};

  Function<void**, unsigned> create_stream{"cuStreamCreate"};
  Function<void*> destroy_stream{"cuStreamDestroy_v2"};
  Function<void*> synchronize_stream{"cuStreamSynchronize"};
  Function<void*, void*, unsigned> wait{"cuStreamWaitEvent"};
  Function<void*, void (*)(void*), void*> call_on_host{"cuLaunchHostFunc"};
  Function<void**, unsigned> create_event{"cuEventCreate"};
  Function<void*> destroy_event{"cuEventDestroy_v2"};
  Function<void*, void*> record{"cuEventRecord"};
  Function<void*> query_event{"cuEventQuery"};
  Function<void*> synchronize_event{"cuEventSynchronize"};

  Function<void*, const void*, Size, void*> copy{"cuMemcpyAsync"};
  Function<void*, unsigned char, Size, void*> fill{"cuMemsetD8Async"};
  Function<std::byte**, Size, unsigned> allocate_pinned{"cuMemHostAlloc"};
  Function<void*> free_pinned{"cuMemFreeHost"};
  Function<void*, Size, unsigned> pin{"cuMemHostRegister_v2"};
  Function<void*> unpin{"cuMemHostUnregister"};
  Function<std::byte**, Size> allocate{"cuMemAlloc_v2"};
  Function<void*> free{"cuMemFree_v2"};

  Function<void**, const PoolProperties*> create_pool{"cuMemPoolCreate"};
  Function<void*, int, void*> set_pool_attribute{"cuMemPoolSetAttribute"};
  Function<void*, int, void*> get_pool_attribute{"cuMemPoolGetAttribute"};
  Function<std::byte**, Size, void*, void*> pool_allocate{"cuMemAllocFromPoolAsync"};
  Function<void*, void*> pool_free{"cuMemFreeAsync"};
  Function<void*, Size> trim_pool{"cuMemPoolTrimTo"};

  Function<Size*, const AllocationProperties*, int> granularity{"cuMemGetAllocationGranularity"};
  Function<std::byte**, Size, Size, void*, Flags> reserve_addresses{"cuMemAddressReserve"};
  Function<void*, Size> free_addresses{"cuMemAddressFree"};
  Function<std::uint64_t*, Size, const AllocationProperties*, Flags> create_pages{"cuMemCreate"};
  Function<std::uint64_t> release_pages{"cuMemRelease"};
  Function<void*, Size, Size, std::uint64_t, Flags> map{"cuMemMap"};
  Function<void*, Size, const Access*, Size> set_access{"cuMemSetAccess"};
  Function<void*, Size> unmap{"cuMemUnmap"};
};

}  // namespace memplan::runtime::cuda
