# What a swapped module looks at before each call.

cdef list look_up(first, second, names):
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


def stored_weights(module, names):
    """A module's attributes and parameters so named, less any that is None. None if one is computed."""
    attributes = module.__dict__
    return look_up(attributes, module._parameters, names)


@cython.final
@cython.auto_pickle(False)
cdef class Derived:
    """A function of some of a module's attributes, which is called again only when one of them has been set."""

    cdef object function, result
    cdef tuple names
    cdef list values

    def __cinit__(self, function, tuple names not None):
        self.function, self.names, self.values = function, names, []

    def of(self, module):
        cdef Size i
        cdef bint same = len(self.values) > 0
        attributes = module.__dict__
        for i in range(len(self.values)):
            same &= PyDict_GetItem(attributes, self.names[i]) == <PyObject*>self.values[i]
        if same:
            return self.result
        values = [getattr(module, name) for name in self.names]
        result = self.function(*values)
        self.values, self.result = values, result
        return result


def are_same(list first not None, second):
    """Whether two sequences hold the very same objects."""
    cdef Size i
    if len(first) != len(second):
        return False
    for i in range(len(first)):
        if first[i] is not second[i]:
            return False
    return True


def parts_of(state, bint has_c):
    """h and c, from a recurrent module's state."""
    if state is None or not has_c:
        return state, None
    if not isinstance(state, (tuple, list)) or len(state) != 2 or state[0] is None or state[1] is None:
        raise Unfit
    return state[0], state[1]


def are_parameters(list tensors not None):
    for tensor in tensors:
        if type(tensor) is not Parameter:
            return False
    return True


cpdef bint is_usual_call(module, list methods, tuple probes) except -1:
    """Whether no probe answers true, and the module has these methods by these names. The first may be overridden."""
    cdef Size i
    for i in range(len(methods)):
        name, method = <tuple>methods[i]
        if getattr(type(module), name, None) is not method or (i and PyDict_GetItem(module.__dict__, name)):
            return False
    for probe in probes:
        if probe():
            return False
    return True


def call_swap(swap, *arguments):
    """`Swap.call`, of torch/_swaps/base.py. Between two frames all this code is cold, so there is little of it."""
    module = swap.module()
    if swap.removed or not is_usual_call(module, swap.methods, swap.probes):
        return swap.call_with_care(*arguments)
    return compute_or_leave(swap, module, arguments)


cpdef compute_or_leave(swap, module, tuple arguments):
    swap.ran_in, swap.reason = "float32", None
    try:
        if len(arguments) == 1:
            return swap.compute(module, arguments[0])
        if len(arguments) == 2:
            return swap.compute(module, arguments[0], arguments[1])
        return swap.compute(module, *arguments)
    except Unfit as unfit:
        reason = str(unfit)
    return swap.leave(reason, *arguments)
