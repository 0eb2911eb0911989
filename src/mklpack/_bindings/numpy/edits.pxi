# The `with` block of a layer's edit(). Ctrl-C can strike between any two lines of Python, and so could leave a layer
# marked as being edited for good. Here it strikes only inside the calls into Python, which are all guarded.

@cython.auto_pickle(False)
cdef class Edit:
    """`open_edits` maps a process to a weak reference to its open edit, which so ends if `__exit__` is never called.

    It is by process because a child may be forked during another thread's edit.
    """

    cdef object __weakref__
    cdef object layer, draft, before, mark
    cdef dict open_edits

    def __init__(self, layer, dict open_edits not None):
        self.layer, self.open_edits = layer, open_edits

    def __enter__(self):
        mark = weakref.ref(self)
        process = os.getpid()
        if is_being_edited(self.open_edits, process):
            raise RuntimeError("an edit() of this layer is already open")
        self.open_edits[process] = self.mark = mark
        try:
            self.before, self.draft = self.layer._begin_edit()
        except BaseException:
            self.release()
            raise
        return self.draft

    def __exit__(self, kind, _error, _traceback):
        try:
            if kind is None and self.draft is not None:
                self.layer._finish_edit(self.before, self.draft)
        finally:
            self.release()

    cdef release(self):
        for process in [process for process, mark in self.open_edits.items() if mark is self.mark]:
            del self.open_edits[process]
        self.before = self.draft = self.mark = None


cpdef bint is_being_edited(dict open_edits, process) except -1:
    mark = open_edits.get(process)
    return mark is not None and mark() is not None
