// Gives every value on the device an identity, made from the op and the operands that made it.
// Copies keep an identity, and running an op again gives the same one. Two runs of a program
// compute the same value wherever the identities agree, which is how a plan is proved.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "core/contents.h"
#include "tracer/op_traits.h"

namespace memplan::tracer {

struct Sighting {
  Identity identity = 0;
  SiteId site = 0;
};

struct IdentityLog {
  std::vector<Sighting> made;  // every value that an op computed, in order
  std::vector<Sighting> read;  // every value that was copied to the host
};

// Until this is called, no identities are kept, and they cost nothing.
void start_identities();
IdentityLog identity_log();
// While paused, the calling thread's ops change no identity. Returns whether it was paused.
bool pause_identities(bool paused);

// Of the values and their layout. It is 0 for a tensor with no memory of its own on the device.
Identity identity_of(const at::Tensor& tensor);
// Says what a tensor holds, for work that is done while identities are paused.
void declare_identity(const at::Tensor& tensor, Identity identity);
// Stands for a copy of the bytes of one dense tensor to another, whatever their dtypes.
void move_identity(const at::Tensor& to, const at::Tensor& from);

// Where the bytes of the tensor's storage came from. Null if identities are not kept.
std::shared_ptr<Contents> contents_of(const at::Tensor& tensor);

// For the kernels, after they have allocated their results.
void identify_op(const OpTraits& op, Arguments arguments, const c10::Stack& results);
void identify_kernel(std::string_view name, std::span<const at::Tensor> reads,
                     std::span<const at::Tensor> writes);
void note_read(const at::Tensor& tensor);

}  // namespace memplan::tracer
