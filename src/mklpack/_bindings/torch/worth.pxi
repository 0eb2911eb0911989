# Asks the engine's rule whether a call is worth taking from PyTorch.

cdef inline c.WorthQuestion question_about(int kind, Size rows, Size outputs) noexcept:
    cdef c.WorthQuestion question
    memset(&question, 0, sizeof(question))
    question.host, question.kind, question.rows, question.outputs = c.MP_PYTORCH, kind, rows, outputs
    return question


cdef need_gain(c.WorthQuestion question):
    cdef const char* reason = c.mp_reason_to_leave(&question)
    if reason:
        raise AsFast(reason.decode())


cdef need_long_rows(int kind, Size length):
    """However many they are."""
    need_gain(question_about(kind, 1 << 30, length))
