#include "tensor.h"

namespace ff {
namespace {

const dlpack::ExchangeApi* api = nullptr;
PyTypeObject* tensor_class = nullptr;
py::handle new_empty, float32, dtype_keyword;  // looked up once, and never released

// tensor.new_empty(size), or with dtype=float32
py::object call_new_empty(py::handle tensor, py::handle size, bool as_float32) {
  PyObject* arguments[] = {tensor.ptr(), size.ptr(), float32.ptr()};
  PyObject* made = PyObject_Vectorcall(new_empty.ptr(), arguments, 2,
                                       as_float32 ? dtype_keyword.ptr() : nullptr);
  if (!made) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(made);
}

Type read_type(const dlpack::Tensor& tensor, const char* name) {
  const auto is = [&](dlpack::TypeCode code, int bits) {
    return tensor.type_code == code && tensor.type_bits == bits && tensor.type_lanes == 1;
  };
  if (is(dlpack::kFloat, 32)) return Type::f32;
  if (is(dlpack::kBfloat, 16)) return Type::bf16;
  if (is(dlpack::kFloat, 16)) return Type::f16;
  if (is(dlpack::kFloat, 64)) return Type::f64;
  if (is(dlpack::kInt, 64)) return Type::i64;
  if (is(dlpack::kUInt, 8)) return Type::u8;
  throw py::type_error(std::string(name) + " has an unsupported dtype");
}

}  // namespace

void use_torch(py::handle torch) {
  const py::object tensor_type = torch.attr("Tensor");
  const py::capsule capsule = tensor_type.attr("__dlpack_c_exchange_api__");
  api = capsule.get_pointer<dlpack::ExchangeApi>();
  if (api->major != 1) throw py::import_error("this torch uses an unknown version of DLPack");
  tensor_class = reinterpret_cast<PyTypeObject*>(tensor_type.inc_ref().ptr());
  new_empty = py::getattr(tensor_type, "new_empty").release();
  float32 = py::getattr(torch, "float32").release();
  dtype_keyword = py::make_tuple("dtype").release();
}

void* current_stream(Device device) {
  void* stream = nullptr;
  if (api->current_stream(device.type, device.index, &stream) != 0) throw py::error_already_set();
  return stream;
}

Argument::Argument(py::handle object, const char* name, Device device)
    : object_(object), name_(name), present_(true) {
  if (!tensor_class || !PyObject_TypeCheck(object.ptr(), tensor_class))
    throw py::type_error(std::string(name) + " must be a tensor");
  if (api->borrow(object.ptr(), &tensor_) != 0) throw py::error_already_set();
  require(tensor_.device_type == device.type &&
              (device.type == dlpack::kCpu || tensor_.device_id == device.index),
          "is on the wrong device");
  type_ = read_type(tensor_, name);
  for (int dim = 0; dim < tensor_.ndim; ++dim) count_ *= tensor_.shape[dim];
  require(tensor_.data || count_ == 0, "has no memory behind it");
  if (count_) data_ = static_cast<char*>(tensor_.data) + tensor_.byte_offset;
}

View Argument::view(const int64_t* shape, const int64_t* strides, int64_t rows,
                    int64_t width) const {
  require(type_ != Type::i64 && type_ != Type::u8, "must be floating point");
  const int last = tensor_.ndim - 1;
  const int64_t size = size_of(type_);
  View view;
  view.data = data_;
  view.type = type_;
  view.rows = 1;
  view.width = shape[last];
  view.step = view.width == 1 ? size : strides[last] * size;
  for (int dim = last - 1; dim >= 0; --dim) {
    view.rows *= shape[dim];
    if (shape[dim] == 1 || count_ == 0) continue;
    auto* inner = view.dims ? &view.leading[view.dims - 1] : nullptr;
    if (inner && inner->size * inner->stride == strides[dim] * size) {
      inner->size *= shape[dim];
    } else {
      require(view.dims < kMaxDims, "has over 16 separately strided dimensions");
      view.leading[view.dims++] = {shape[dim], strides[dim] * size};
    }
  }
  require(view.width > 0 && (rows == kAny || view.rows == rows) &&
              (width == kAny || view.width == width),
          "has the wrong shape");
  return view;
}

View Argument::rows(int64_t rows, int64_t width) const {
  if (!present_) return View();
  require(tensor_.ndim >= 1, "must have at least one dimension");
  return view(tensor_.shape, tensor_.strides, rows, width);
}

View Argument::matrix(int64_t rows, int64_t width) const {
  require(tensor_.ndim == 2, "must be a matrix");
  return this->rows(rows, width);
}

View Argument::vector(int64_t width) const {
  require(!present_ || tensor_.ndim == 1, "must have one dimension");
  return rows(1, width);
}

View Argument::columns(int64_t rows, int64_t width) const {
  require(tensor_.ndim == 2 && count_ > 0, "must be a non-empty matrix");
  const int64_t shape[] = {tensor_.shape[1], tensor_.shape[0]};
  const int64_t strides[] = {tensor_.strides[1], tensor_.strides[0]};
  return view(shape, strides, rows, width);
}

bool Argument::is_dense() const {
  int64_t expected = 1;
  for (int dim = tensor_.ndim - 1; dim >= 0 && count_; expected *= tensor_.shape[dim--])
    if (tensor_.shape[dim] != 1 && tensor_.strides[dim] != expected) return false;
  return true;
}

bool Argument::has_shape(py::handle sizes) const {
  if (!PyTuple_Check(sizes.ptr()) || PyTuple_GET_SIZE(sizes.ptr()) != tensor_.ndim) return false;
  for (int dim = 0; dim < tensor_.ndim; ++dim)
    if (py::cast<int64_t>(PyTuple_GET_ITEM(sizes.ptr(), dim)) != tensor_.shape[dim]) return false;
  return true;
}

char* Argument::dense(int64_t count) const {
  require(!present_ || (count_ == count && is_dense()), "has the wrong size or is not contiguous");
  return data_;
}

char* Argument::dense(int64_t count, Type type) const {
  require(!present_ || type_ == type, "has the wrong dtype");
  return dense(count);
}

uint64_t Argument::seed() const {
  if (!present_) return 0;
  require(type_ == Type::i64 && count_ == 1, "must hold one int64");
  return *reinterpret_cast<const uint64_t*>(data_);
}

py::object Argument::new_rows(int64_t width) const {
  py::tuple shape(tensor_.ndim);
  for (int dim = 0; dim < tensor_.ndim; ++dim)
    shape[dim] = dim + 1 < tensor_.ndim ? tensor_.shape[dim] : width;
  return call_new_empty(object_, shape, false);
}

py::object Argument::new_floats(int64_t count) const {
  return call_new_empty(object_, py::int_(count), true);
}

}  // namespace ff
