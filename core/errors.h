// The exceptions that memplan throws.
#pragma once

#include <stdexcept>

namespace memplan {

class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// A file, name or setting that cannot be understood. The message names the cause.
class BadInput : public Error {
 public:
  using Error::Error;
};

// A valid program that memplan cannot predict. The message gives the remedy.
class Unsupported : public Error {
 public:
  using Error::Error;
};

// A device, a pool or an arena has no room for a request.
class OutOfMemory : public Error {
 public:
  using Error::Error;
};

}  // namespace memplan
