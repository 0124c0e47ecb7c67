// Reaches the Python half of the recorder. All of it needs the GIL.
#pragma once

#include <deque>
#include <string>
#include <unordered_map>

#include "stand_ins.h"

#ifdef Py_GIL_DISABLED
#error "the native recorder needs a Python with a GIL"
#endif

namespace trainprobe {
namespace py = pybind11;

// An attribute's name, interned once.
#define NAME(text) ([] { static PyObject* name = PyUnicode_InternFromString(text); return name; }())

inline py::object owned(PyObject* object) {
  if (!object) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(object);
}

inline py::object get(py::handle object, PyObject* name) {
  return owned(PyObject_GetAttr(object.ptr(), name));
}

inline void set(py::handle object, PyObject* name, py::handle value) {
  if (PyObject_SetAttr(object.ptr(), name, value.ptr())) throw py::error_already_set();
}

inline bool truth(py::handle object) {
  int answer = PyObject_IsTrue(object.ptr());
  if (answer < 0) throw py::error_already_set();
  return answer;
}

inline int64_t number(py::handle object) {
  int64_t answer = PyLong_AsLongLong(object.ptr());
  if (answer == -1 && PyErr_Occurred()) throw py::error_already_set();
  return answer;
}

inline bool truth(py::handle object, PyObject* name) { return truth(get(object, name)); }
inline int64_t number(py::handle object, PyObject* name) { return number(get(object, name)); }

inline py::object to_python(py::handle object) { return py::reinterpret_borrow<py::object>(object); }
inline py::object to_python(bool value) { return py::bool_(value); }
inline py::object to_python(int value) { return owned(PyLong_FromLong(value)); }
inline py::object to_python(int64_t value) { return owned(PyLong_FromLongLong(value)); }
inline py::object to_python(const at::Tensor& tensor) {
  return owned(THPVariable_Wrap(stand_in(tensor)));
}

template <class Item>
py::list to_list(c10::ArrayRef<Item> items) {
  py::list list;
  for (const Item& item : items) list.append(to_python(item));
  return list;
}

template <class... Arguments>
py::object call(py::handle object, PyObject* method, const Arguments&... arguments) {
  const py::object held[] = {to_python(object), to_python(arguments)...};
  PyObject* pointers[std::size(held)];
  for (size_t i = 0; i < std::size(held); i++) pointers[i] = held[i].ptr();
  return owned(PyObject_VectorcallMethod(method, pointers, std::size(held), nullptr));
}

template <class... Arguments>
py::object make(py::handle type, const Arguments&... arguments) {
  const py::object held[] = {to_python(arguments)...};
  PyObject* pointers[std::size(held)];
  for (size_t i = 0; i < std::size(held); i++) pointers[i] = held[i].ptr();
  return owned(PyObject_Vectorcall(type.ptr(), pointers, std::size(held), nullptr));
}

// The last item of a list, or a null object.
inline py::object last_of(py::handle list) {
  Py_ssize_t size = PyList_Size(list.ptr());
  return size > 0 ? to_python(py::handle(PyList_GET_ITEM(list.ptr(), size - 1))) : py::object();
}

inline bool is_tensor(py::handle object) {
  return PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(THPVariableClass));
}

// Bytes that stand for a list of things, to look up what Python has said of them.
class Key {
 public:
  void clear() { size_ = 0; }

  void add_bytes(const void* data, size_t size) {
    if (size_ + size > bytes_.size()) bytes_.resize(2 * (size_ + size));
    std::memcpy(bytes_.data() + size_, data, size);
    size_ += size;
  }

  template <class... Items>
  void add(const Items&... items) {
    (add_bytes(&items, sizeof items), ...);
  }

  void add_text(std::string_view text) {
    add(text.size());
    add_bytes(text.data(), text.size());
  }

  std::string_view view() const { return {bytes_.data(), size_}; }

 private:
  c10::SmallVector<char, 256> bytes_ = c10::SmallVector<char, 256>(256);
  size_t size_ = 0;
};

// It is emptied when it is full: scalars and shapes may be new in every step.
template <class Item>
class Cache {
 public:
  // The answer lasts until the next `add`.
  Item* find(const Key& key) {
    auto found = items_.find(key.view());
    return found == items_.end() ? nullptr : &found->second;
  }

  Item& add(const Key& key, Item item) {
    if (items_.size() >= 20'000) clear();
    return items_[keys_.emplace_back(key.view())] = std::move(item);
  }

  void clear() {
    items_.clear();
    keys_.clear();
  }

 private:
  std::unordered_map<std::string_view, Item> items_;
  std::deque<std::string> keys_;
};

}  // namespace trainprobe
