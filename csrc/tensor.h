// Reads Python tensors into Views, and refuses whatever a kernel could not address safely.
#pragma once

#include <pybind11/pybind11.h>

#include <string>

#include "dlpack.h"
#include "view.h"

namespace ff {

namespace py = pybind11;

// Looks up torch's DLPack table, and what else is used of its Python side.
void use_torch(py::handle torch);

struct Device {
  int32_t type = dlpack::kCpu, index = 0;
};
void* current_stream(Device device);

// A borrowed tensor argument, or None. Failed checks raise errors that name it.
class Argument {
 public:
  Argument(py::handle object, const char* name, Device device = {});
  static Argument optional(py::handle object, const char* name, Device device = {}) {
    return object.is_none() ? Argument(name) : Argument(object, name, device);
  }

  bool present() const { return present_; }
  int64_t count() const { return count_; }
  int dims() const { return tensor_.ndim; }
  Type type() const { return type_; }
  bool is_dense() const;
  bool has_shape(py::handle sizes) const;  // a tuple of integers

  static constexpr int64_t kAny = -1;
  View rows(int64_t rows, int64_t width) const;  // floats, the last dimension as the row
  View matrix(int64_t rows, int64_t width) const;
  View vector(int64_t width) const;
  View columns(int64_t rows, int64_t width) const;  // the transpose of a matrix of floats
  char* dense(int64_t count) const;                 // elements that lie in order in memory
  char* dense(int64_t count, Type type) const;
  uint64_t seed() const;  // one int64; 0 when absent

  // New tensors on this one's device.
  py::object new_rows(int64_t width) const;  // with its dtype and its leading shape
  py::object new_floats(int64_t count) const;

  void require(bool condition, const char* problem) const {
    if (!condition) throw py::value_error(std::string(name_) + " " + problem);
  }

 private:
  explicit Argument(const char* name) : name_(name) {}
  View view(const int64_t* shape, const int64_t* strides, int64_t rows, int64_t width) const;

  py::handle object_;
  const char* name_;
  bool present_ = false;
  dlpack::Tensor tensor_{};
  char* data_ = nullptr;
  Type type_ = Type::f32;
  int64_t count_ = 1;
};

}  // namespace ff
