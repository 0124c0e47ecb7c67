// Reaches the Python half of the recorder. All of it needs the GIL.
#pragma once

#include <string>

#include "cache.h"
#include "stand_ins.h"
// After Python.h.
#include <structmember.h>

#ifdef Py_GIL_DISABLED
#error "the native recorder needs a Python with a GIL"
#endif

namespace trainprobe {
namespace py = pybind11;

// An attribute's name, and where the class that it was last asked of has a slot for it. Records
// have slots, and reading one is several times as fast as a lookup.
struct Name {
  PyObject* text;
  PyTypeObject* type = nullptr;
  Py_ssize_t offset = 0;  // 0 if there is no slot

  PyObject** slot(py::handle object) {
    if (Py_TYPE(object.ptr()) != type) learn(Py_TYPE(object.ptr()));
    return offset ? reinterpret_cast<PyObject**>(reinterpret_cast<char*>(object.ptr()) + offset)
                  : nullptr;
  }

  void learn(PyTypeObject* other) {
    type = other;
    offset = 0;
    if (other->tp_getattro != PyObject_GenericGetAttr || other->tp_dictoffset) return;
    PyObject* found = PyDict_GetItem(other->tp_dict ? other->tp_dict : Py_None, text);
    if (!found || Py_TYPE(found) != &PyMemberDescr_Type) return;
    const PyMemberDef& member = *reinterpret_cast<PyMemberDescrObject*>(found)->d_member;
    if (member.type != T_OBJECT_EX) return;
    offset = member.offset;
    Py_INCREF(other);  // so that no other class takes its address
  }
};

#define NAME(text)                                      \
  ([]() -> Name& {                                      \
    static Name name{PyUnicode_InternFromString(text)}; \
    return name;                                        \
  }())

inline py::object owned(PyObject* object) {
  if (!object) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(object);
}

inline py::object get(py::handle object, Name& name) {
  PyObject** slot = name.slot(object);
  return slot && *slot ? py::reinterpret_borrow<py::object>(*slot)
                       : owned(PyObject_GetAttr(object.ptr(), name.text));
}

inline void set(py::handle object, Name& name, py::handle value) {
  if (PyObject_SetAttr(object.ptr(), name.text, value.ptr())) throw py::error_already_set();
}

inline bool truth(py::handle object) {
  if (object.ptr() == Py_True || object.ptr() == Py_False) return object.ptr() == Py_True;
  int answer = PyObject_IsTrue(object.ptr());
  if (answer < 0) throw py::error_already_set();
  return answer;
}

inline int64_t number(py::handle object) {
  int64_t answer = PyLong_AsLongLong(object.ptr());
  if (answer == -1 && PyErr_Occurred()) throw py::error_already_set();
  return answer;
}

inline bool truth(py::handle object, Name& name) { return truth(get(object, name)); }
inline int64_t number(py::handle object, Name& name) { return number(get(object, name)); }

inline py::object to_python(py::handle object) {
  return py::reinterpret_borrow<py::object>(object);
}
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
py::object call(py::handle object, Name& method, const Arguments&... arguments) {
  const py::object held[] = {to_python(object), to_python(arguments)...};
  PyObject* pointers[std::size(held)];
  for (size_t i = 0; i < std::size(held); i++) pointers[i] = held[i].ptr();
  return owned(PyObject_VectorcallMethod(method.text, pointers, std::size(held), nullptr));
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

}  // namespace trainprobe
