// The exceptions that memplan throws.
#pragma once

#include <stdexcept>
#include <string>

namespace memplan {

class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// An error that says that memplan will not go on. A traced script may catch it and go on anyway, so
// the tracer sets a listener, which hears of each one before it is thrown.
class Refusal : public Error {
 public:
  static inline void (*listener)(const std::string& message) = nullptr;

  explicit Refusal(const std::string& message) : Error(message) {
    if (listener != nullptr) listener(message);
  }
};

// A file, name or setting that cannot be understood. The message names the cause.
class BadInput : public Refusal {
 public:
  using Refusal::Refusal;
};

// A valid program that memplan cannot predict. The message gives the remedy.
class Unsupported : public Refusal {
 public:
  using Refusal::Refusal;
};

// A device, a pool or an arena has no room for a request.
class OutOfMemory : public Error {
 public:
  using Error::Error;
};

}  // namespace memplan
