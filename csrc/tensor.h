// Reads Python tensors into Views, and refuses whatever a kernel could not address safely.
#pragma once

#include <pybind11/pybind11.h>

#include <string>

#include "dlpack.h"
#include "view.h"

namespace ff {

namespace py = pybind11;

// Looks up torch's DLPack table. `tensor_type` is torch.Tensor.
void use_tensor_type(py::handle tensor_type);

// A borrowed tensor argument, or None. Failed checks raise errors that name it.
class Argument {
 public:
  Argument(py::handle object, const char* name, dlpack::DeviceType device = dlpack::kCpu);
  static Argument optional(py::handle object, const char* name) {
    return object.is_none() ? Argument(name) : Argument(object, name);
  }

  static constexpr int64_t kAny = -1;
  View rows(int64_t rows, int64_t width) const;     // floats, the last dimension as the row
  View vector(int64_t width) const;
  View columns(int64_t rows, int64_t width) const;  // the transpose of a matrix of floats
  uint64_t seed() const;                            // one int64; 0 when absent

  void require(bool condition, const char* problem) const {
    if (!condition) throw py::value_error(std::string(name_) + " " + problem);
  }

 private:
  explicit Argument(const char* name) : name_(name) {}
  View view(const int64_t* shape, const int64_t* strides, int64_t rows, int64_t width) const;

  const char* name_;
  bool present_ = false;
  dlpack::Tensor tensor_{};
  char* data_ = nullptr;
  Type type_ = Type::f32;
  int64_t count_ = 1;
};

}  // namespace ff
