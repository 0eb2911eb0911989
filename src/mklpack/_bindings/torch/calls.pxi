# What a swapped module looks at before each call.

def look_up(first, second, names):
    """The values so named in either of two dicts, less any that is None. None if one is in neither."""
    cdef list values = []
    cdef PyObject* value
    for name in names:
        value = PyDict_GetItem(first, name)
        if not value:
            value = PyDict_GetItem(second, name)
        if not value:
            return None
        if <object>value is not None:
            values.append(<object>value)
    return values


def are_same(list first not None, second):
    """Whether two sequences hold the very same objects."""
    cdef Size i
    if len(first) != len(second):
        return False
    for i in range(len(first)):
        if first[i] is not second[i]:
            return False
    return True


def are_parameters(list tensors not None):
    for tensor in tensors:
        if type(tensor) is not Parameter:
            return False
    return True


def is_usual_call(module, list methods not None, tuple probes not None):
    """Whether no probe answers true, and the module has these methods by these names. The first may be shadowed."""
    cdef Size i
    for i in range(len(methods)):
        name, method = <tuple>methods[i]
        if getattr(type(module), name, None) is not method or (i and PyDict_GetItem(module.__dict__, name)):
            return False
    for probe in probes:
        if probe():
            return False
    return True
