/* The state of some sequences, which a stack that runs forward in time advances call by call. Part of engine.h.
 *
 * `rows` are `count` indices of its sequences, or NULL for the first `count`. */
#pragma once

typedef struct {
    Sizes sizes;
    ptrdiff_t count;
    State state[2]; /* h and c, each contiguous */
    char* scratch;  /* NULL unless it is real-time */
    char* memory;   /* that holds those */
    int user;       /* see mp_stream_enter */
} RecurrentStream;

/* A stream of zeros, for these weights or any others of their sizes. A real-time one is for these alone: it has all its
 * memory from the start, and runs on the calling thread. */
int mp_stream_open(RecurrentStream* stream, const RecurrentWeights* weights, ptrdiff_t count, int real_time);
/* It takes a struct of zeros too. */
void mp_stream_close(RecurrentStream* stream);

enum { MP_STREAM_ENTERED, MP_STREAM_BUSY, MP_STREAM_TORN };

/* Marks the stream as in use, as the calls below need. This is no lock: a second thread is turned away, and never
 * waits. A stream that was in use when its process was forked is torn in the child, since its state may be half
 * written. Only a caller that `replaces_all` the state may enter it then. */
int mp_stream_enter(RecurrentStream* stream, int replaces_all);
void mp_stream_leave(RecurrentStream* stream);

/* Fills in the call's states, and makes it. Its state_rows say which sequences advance. If the threads can be stopped,
 * a call that fails leaves the state as it was. */
int mp_stream_run(RecurrentStream* stream, const RecurrentWeights* weights, RecurrentCall* call,
                  const Threads* threads);

/* h and c are contiguous (layers, count, size). NULL is zeros when writing. c is ignored if the stack has none. */
void mp_stream_read(const RecurrentStream* stream, const ptrdiff_t* rows, ptrdiff_t count, void* h, void* c);
void mp_stream_write(RecurrentStream* stream, const ptrdiff_t* rows, ptrdiff_t count, const void* h, const void* c);
/* Those rows, which may repeat, become its sequences; a negative one is zeros. Not for a real-time stream. */
int mp_stream_select(RecurrentStream* stream, const ptrdiff_t* rows, ptrdiff_t count);
