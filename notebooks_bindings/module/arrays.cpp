#include "arrays.hpp"

#include <pybind11/numpy.h>
#ifdef __linux__
#include <sys/mman.h>
#endif

#include <algorithm>
#include <array>
#include <chrono>
#include <memory>
#include <optional>
#include <thread>

namespace lastbit::python {
namespace {

constexpr std::array all_dtypes{DType::bfloat16, DType::float16, DType::float32,
                                DType::float64,  DType::int32,   DType::int64};

/// References that are never released, as the interpreter may be gone before static destructors
/// run.
py::handle keep(py::object object) { return object.release(); }
py::handle intern(const char* name) { return PyUnicode_InternFromString(name); }

py::object checked(PyObject* result) {
  if (result == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

py::object get(py::handle object, py::handle name) {
  return checked(PyObject_GetAttr(object.ptr(), name.ptr()));
}
py::object call(py::handle object, py::handle name) {
  return checked(PyObject_CallMethodNoArgs(object.ptr(), name.ptr()));
}

/// What the adapter needs of torch, looked up once.
struct Torch {
  explicit Torch(py::handle torch)
      : tensor(keep(torch.attr("Tensor"))),
        empty_like(keep(torch.attr("empty_like"))),
        bytes(keep(torch.attr("uint8"))),
        current_stream(
            keep(py::getattr(torch.attr("_C"), "_cuda_getCurrentRawStream", py::none()))) {
    for (const DType each : all_dtypes) {
      dtypes[static_cast<int>(each)] = keep(torch.attr(std::string(name_of(each)).c_str()));
    }
  }

  /// like.new_empty(*sizes, dtype=element), in the form that torch parses fastest. A null
  /// `element` keeps the dtype.
  [[nodiscard]] py::object new_tensor(py::handle like, const py::tuple& sizes,
                                      py::handle element) const {
    std::array<PyObject*, max_dims + 2> arguments{like.ptr(), sizes.ptr()};  // () for no axes
    for (std::size_t axis = 0; axis < sizes.size(); ++axis)
      arguments.at(axis + 1) = sizes[axis].ptr();
    const std::size_t count = 1 + std::max<std::size_t>(sizes.size(), 1);
    arguments.at(count) = element.ptr();
    PyObject* keywords = element ? dtype_keyword.ptr() : nullptr;
    return checked(PyObject_VectorcallMethod(new_empty.ptr(), arguments.data(), count, keywords));
  }

  py::handle tensor, empty_like, bytes, current_stream;
  std::array<py::handle, all_dtypes.size()> dtypes;
  py::handle dtype = intern("dtype"), shape = intern("shape"), stride = intern("stride"),
             data_ptr = intern("data_ptr"), is_cuda = intern("is_cuda"), is_cpu = intern("is_cpu"),
             get_device = intern("get_device"), is_neg = intern("is_neg"),
             new_empty = intern("new_empty");
  py::handle dtype_keyword = keep(py::make_tuple(dtype));
};

/// Null unless `object` is a tensor. torch is never imported here: without it there are no tensors.
const Torch* torch_of(py::handle object) {
  static std::optional<Torch> torch;
  if (!torch) {
    if (py::isinstance<py::array>(object)) return nullptr;
    PyObject* module = PyDict_GetItemString(PyImport_GetModuleDict(), "torch");
    if (module == nullptr || !py::hasattr(module, "Tensor")) return nullptr;
    torch = Torch(module);
  }
  auto* type = reinterpret_cast<PyTypeObject*>(torch->tensor.ptr());
  return PyObject_TypeCheck(object.ptr(), type) != 0 ? &*torch : nullptr;
}

[[noreturn]] void refuse_dtype(const char* name, py::handle dtype) {
  throw TypeError(std::string(name) + ": got dtype " + py::str(dtype).cast<std::string>() +
                  ", wanted bfloat16, float16, float32 or float64 (int32 or int64 for indices)");
}

int checked_rank(py::ssize_t ndim, const char* name) {
  if (ndim > max_dims) {
    throw ValueError(std::string(name) + ": got " + std::to_string(ndim) +
                     " axes, wanted at most " + std::to_string(max_dims));
  }
  return static_cast<int>(ndim);
}

/// Fills in the pointer and strides of a view that has its rank.
void read_memory(const Torch& torch, py::handle tensor, View& view) {
  view.data = PyLong_AsVoidPtr(call(tensor, torch.data_ptr).ptr());
  const py::tuple strides = call(tensor, torch.stride);
  for (int axis = 0; axis < view.ndim; ++axis) {
    view.strides[axis] = PyLong_AsLongLong(PyTuple_GetItem(strides.ptr(), axis));
  }
  if (PyErr_Occurred() != nullptr) throw py::error_already_set();
}

View view_of_tensor(const Torch& torch, py::handle tensor, const char* name) {
  View view;
  const py::object dtype = get(tensor, torch.dtype);
  const auto* found =
      std::ranges::find_if(torch.dtypes, [&](py::handle each) { return each.is(dtype); });
  if (found == torch.dtypes.end()) refuse_dtype(name, dtype);
  view.dtype = static_cast<DType>(found - torch.dtypes.begin());

  if (get(tensor, torch.is_cuda).ptr() == Py_True) {
    view.device = call(tensor, torch.get_device).cast<int>();
  } else if (get(tensor, torch.is_cpu).ptr() != Py_True) {
    throw ValueError(std::string(name) + ": got a tensor on " +
                     py::str(tensor.attr("device")).cast<std::string>() + ", wanted cpu or cuda");
  }
  if (call(tensor, torch.is_neg).ptr() == Py_True) {
    throw ValueError(std::string(name) + ": got a lazily negated view, wanted its .resolve_neg()");
  }
  try {
    const py::tuple shape = get(tensor, torch.shape);
    view.ndim = checked_rank(py::ssize_t_cast(shape.size()), name);
    for (int axis = 0; axis < view.ndim; ++axis) {
      view.shape[axis] = PyLong_AsLongLong(PyTuple_GET_ITEM(shape.ptr(), axis));
    }
    read_memory(torch, tensor, view);
  } catch (const py::error_already_set& error) {
    if (!error.matches(PyExc_Exception)) throw;
    throw TypeError(std::string(name) + ": got a tensor without plain strided memory (" +
                    py::str(error.value()).cast<std::string>() + "), wanted a dense one");
  }
  return view;
}

DType dtype_of_ndarray(const py::dtype& dtype, const char* name) {
  const py::ssize_t size = dtype.itemsize();
  if (!dtype.attr("isnative").cast<bool>()) {
    throw TypeError(std::string(name) + ": got dtype " + py::str(dtype).cast<std::string>() +
                    ", wanted this machine's byte order");
  }
  // ml_dtypes' bfloat16 is of kind 'V', and comes back from a .npy file as a plain |V2.
  if (dtype.kind() == 'V' && size == 2 && !dtype.has_fields()) return DType::bfloat16;
  if (dtype.kind() == 'f' && size == 2) return DType::float16;
  if (dtype.kind() == 'f' && size == 4) return DType::float32;
  if (dtype.kind() == 'f' && size == 8) return DType::float64;
  if (dtype.kind() == 'i' && size == 4) return DType::int32;
  if (dtype.kind() == 'i' && size == 8) return DType::int64;
  refuse_dtype(name, dtype);
}

View view_of_ndarray(const py::array& array, const char* name) {
  View view{const_cast<void*>(array.data()), dtype_of_ndarray(array.dtype(), name), cpu_device,
            checked_rank(array.ndim(), name)};
  for (int axis = 0; axis < view.ndim; ++axis) {
    view.shape[axis] = array.shape(axis);
    view.strides[axis] = array.strides(axis) / array.itemsize();
    if (array.shape(axis) > 1 && array.strides(axis) % array.itemsize() != 0) {
      throw ValueError(std::string(name) + ": got a stride of " +
                       std::to_string(array.strides(axis)) +
                       " bytes, wanted whole elements; pass a copy");
    }
  }
  return view;
}

py::dtype numpy_dtype(DType dtype) {
  if (dtype != DType::bfloat16) return py::dtype(std::string(name_of(dtype)));
  return py::dtype::from_args(py::module_::import("ml_dtypes").attr("bfloat16"));
}

/// NumPy asks this for its own large arrays, and torch does not. Touching a fresh result's small
/// pages can take longer than computing it.
void ask_for_huge_pages([[maybe_unused]] const View& fresh) {
#ifdef __linux__
  constexpr std::size_t huge_page = std::size_t{2} << 20;
  if (fresh.device != cpu_device) return;
  void* start = fresh.data;
  auto bytes = static_cast<std::size_t>(fresh.size() * size_of(fresh.dtype));
  if (std::align(huge_page, huge_page, start, bytes) != nullptr) {
    madvise(start, bytes / huge_page * huge_page, MADV_HUGEPAGE);
  }
#endif
}

Array adopt(py::object array) {
  const View view = view_of(array, "the result");
  return {std::move(array), view};
}

/// Once the interpreter is exiting, Python before 3.14 ends a daemon thread that asks for the GIL,
/// by unwinding its stack. That aborts the process at the first destructor, so this holds such a
/// thread until the process ends, as later Pythons do. Returns any other exception of `work`.
template <class Work>
std::exception_ptr parked_at_exit(const Work& work) noexcept {
  try {
    work();
    return nullptr;
  } catch (const std::exception&) {
    return std::current_exception();
  } catch (...) {
    for (;;) std::this_thread::sleep_for(std::chrono::hours(1));
  }
}

/// Gives up the GIL for its lifetime.
class WithoutGil {
 public:
  WithoutGil() = default;
  ~WithoutGil() { take_gil(); }
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;

  /// Runs signal handlers, and then `progress(done)` unless that is null or None.
  void report(py::handle progress, double done) {
    take_gil();
    const std::exception_ptr failure = parked_at_exit([&] {
      if (PyErr_CheckSignals() != 0) throw py::error_already_set();
      if (progress && !progress.is_none())
        checked(PyObject_CallFunction(progress.ptr(), "d", done));
    });
    thread_ = PyEval_SaveThread();
    if (failure) std::rethrow_exception(failure);
  }

 private:
  void take_gil() {
    parked_at_exit([&] { PyEval_RestoreThread(thread_); });
  }

  PyThreadState* thread_ = PyEval_SaveThread();
};

}  // namespace

std::string type_name(py::handle object) { return Py_TYPE(object.ptr())->tp_name; }

View view_of(py::handle array, const char* name) {
  if (const Torch* torch = torch_of(array)) return view_of_tensor(*torch, array, name);
  if (py::isinstance<py::array>(array)) {
    return view_of_ndarray(py::reinterpret_borrow<py::array>(array), name);
  }
  throw TypeError(std::string(name) + ": got " + type_name(array) +
                  ", wanted a torch tensor or a NumPy array");
}

View optional_view_of(py::handle array, const char* name) {
  return array.is_none() ? View{} : view_of(array, name);
}

Array writable(py::handle array, const char* name) {
  const View view = view_of(array, name);
  if (torch_of(array) == nullptr && !py::reinterpret_borrow<py::array>(array).writeable()) {
    throw ValueError(std::string(name) + ": got a read-only array, wanted one to write in place");
  }
  return {py::reinterpret_borrow<py::object>(array), view};
}

Array empty(py::handle like, std::span<const std::int64_t> shape, DType dtype, const View* known) {
  const py::tuple sizes(shape.size());
  for (std::size_t axis = 0; axis < shape.size(); ++axis) sizes[axis] = shape[axis];
  if (const Torch* torch = torch_of(like)) {
    const bool same_dtype = known != nullptr && known->dtype == dtype;
    const int device = known != nullptr ? known->device : call(like, torch->get_device).cast<int>();
    Array result{
        torch->new_tensor(like, sizes,
                          same_dtype ? py::handle() : torch->dtypes[static_cast<int>(dtype)]),
        {nullptr, dtype, device, static_cast<int>(shape.size())}};
    result.view.data = PyLong_AsVoidPtr(call(result.object, torch->data_ptr).ptr());
    std::int64_t stride = 1;
    for (int axis = result.view.ndim - 1; axis >= 0; --axis) {
      result.view.shape[axis] = shape[axis];
      result.view.strides[axis] = stride;
      stride *= std::max<std::int64_t>(shape[axis], 1);
    }
    ask_for_huge_pages(result.view);
    return result;
  }
  return adopt(py::module_::import("numpy").attr("empty")(sizes, numpy_dtype(dtype)));
}

Array empty_like(py::handle like, const View& view, DType dtype) {
  const Torch* torch = torch_of(like);
  if (torch == nullptr) {
    return adopt(
        py::module_::import("numpy").attr("empty_like")(like, numpy_dtype(dtype), "K", false));
  }
  const std::array arguments{like.ptr(), torch->dtypes[static_cast<int>(dtype)].ptr()};
  PyObject* keywords = dtype == view.dtype ? nullptr : torch->dtype_keyword.ptr();
  Array result{checked(PyObject_Vectorcall(torch->empty_like.ptr(), arguments.data(), 1, keywords)),
               view};
  result.view.dtype = dtype;
  read_memory(*torch, result.object, result.view);
  ask_for_huge_pages(result.view);
  return result;
}

void run_on(int device, py::handle like, py::handle progress,
            const std::function<void(const Context&)>& op) {
  Context context{.disposable_outputs = true};  // Python never sees the results of a failed call
  if (const Torch* torch = torch_of(like); torch != nullptr && device != cpu_device) {
    // Scratch memory comes from torch's allocator, which keeps it for the work on this stream.
    py::object scratch;
    context.stream = PyLong_AsVoidPtr(torch->current_stream(device).ptr());
    context.allocate = [&](std::size_t bytes) {
      scratch = torch->new_tensor(like, py::make_tuple(bytes), torch->bytes);
      return PyLong_AsVoidPtr(call(scratch, torch->data_ptr).ptr());
    };
    op(context);
    return;
  }
  WithoutGil unlocked;
  context.progress = [&](double done) { unlocked.report(progress, done); };
  op(context);
}

}  // namespace lastbit::python
