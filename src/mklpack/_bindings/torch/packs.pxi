# Packs that follow the tensors that they were made from.
#
# PyTorch counts no change that is made through `.data`, NumPy or another process, nor any to a tensor from inference
# mode. So each line of a source's memory has a hash, and a call compares as many lines as it can afford.

cdef extern from *:
    """
    static inline uint64_t folded_product(uint64_t a, uint64_t b) {
        unsigned __int128 product = (unsigned __int128)a * b;
        return (uint64_t)product ^ (uint64_t)(product >> 64);
    }
    """
    uint64_t folded_product(uint64_t a, uint64_t b) noexcept nogil
    void __builtin_prefetch(const void*) noexcept nogil

# These keep the check to a few per cent of a call. A line costs about 3 ns among its neighbours, and 25 ns alone.
cdef enum:
    LINE_BYTES = 64
    ROWS_FOR_ALL = 2048  # a call compares its rows' share of the lines; and all, if that is over a quarter
    LEAST_LINES = 4  # of each tensor
    # Weights that stay in the cache are compared whole by a call that has enough rows,
    SMALL_LINES = 256
    SMALL_LINES_FOR_A_ROW = 48
    MOST_SMALL_LINES = 4096
    # and so is a tensor such as a bias, which has few lines, or a small part of them all.
    FEW_LINES = 32
    SMALL_PART = 512
    # Weights are mostly edited by hand while a program sets up, or while it waits for a person.
    FIRST_CALLS = 3  # of a pack, which compare everything,
    PAUSE_SECONDS = 2  # as does a call after more than these,
    CALLS_AFTER_BACKWARD = 256  # and so many after a backward pass, unless they find a change

cdef Size forks = 0  # between the first process and this one


def _count_fork():
    global forks
    forks += 1


system.at_fork(after_in_child=_count_fork)


cdef inline uint32_t hash_of_line(const char* line) noexcept nogil:
    cdef uint64_t words[8]
    memcpy(words, line, LINE_BYTES)
    # Any constants with well-mixed bits would do. These are from the fraction of pi.
    cdef uint64_t total = (folded_product(words[0] ^ 0x243F6A8885A308D3ULL, words[1] ^ 0x13198A2E03707344ULL)
                           + folded_product(words[2] ^ 0xA4093822299F31D0ULL, words[3] ^ 0x082EFA98EC4E6C89ULL)
                           + folded_product(words[4] ^ 0x452821E638D01377ULL, words[5] ^ 0xBE5466CF34E90C6CULL)
                           + folded_product(words[6] ^ 0xC0AC29B7C97C50DDULL, words[7] ^ 0x3F84D5B5B5470917ULL))
    return <uint32_t>(total ^ (total >> 32))


cdef uint32_t hash_of_rest(const char* data, Size size) noexcept nogil:
    """Of what follows the last whole line."""
    cdef char line[LINE_BYTES]
    memset(line, 0, LINE_BYTES)
    memcpy(line, data + size - size % LINE_BYTES, size % LINE_BYTES)
    return hash_of_line(line)


cdef inline Size first_line(Size step, size_t turn) noexcept nogil:
    """Less than `step`. Multiples of the golden ratio fill a range evenly, so a run of changed lines is soon met."""
    return (<uint64_t><uint32_t>(turn * 0x9E3779B9U) * step) >> 32


@cython.final
@cython.auto_pickle(False)
cdef class Fingerprint:
    """A tensor as it was at one time: where it lay, how often PyTorch had changed it, and its values."""

    cdef void* identity
    cdef object storage  # kept, so that no other tensor can get its address
    cdef Placement placement
    cdef const char* data
    cdef Size size, lines  # in bytes, from its first value to its last; and the whole lines in that
    cdef tuple form  # all but the bytes that makes its values
    cdef bint counts_edits
    cdef Size edits
    cdef Memory hashes
    cdef uint32_t rest

    def __cinit__(self, tensor):
        if not locate(tensor, &self.placement):
            raise unfit(tensor)
        self.identity, self.data, self.storage = <void*>tensor, self.placement.data, tensor.untyped_storage()
        self.size = stored_bytes(tensor, &self.placement, tensor.element_size())
        if not self.size:
            raise Unfit
        self.form = tensor.dtype, tensor.shape, tensor.stride(), tensor.is_neg()
        self.counts_edits = not tensor.is_inference()
        self.edits = tensor._version if self.counts_edits else 0
        self.lines = self.size // LINE_BYTES
        self.hashes = Memory(self.lines * sizeof(uint32_t))
        cdef uint32_t* hashes = <uint32_t*>self.hashes.data
        cdef Size line
        with nogil:
            for line in range(self.lines):
                hashes[line] = hash_of_line(self.data + line * LINE_BYTES)
            self.rest = hash_of_rest(self.data, self.size)

    cdef bint is_like(self, Fingerprint other) except -1:
        """Whether the two had the same values, wherever they lay."""
        return (self.form == other.form and self.rest == other.rest
                and memcmp(self.hashes.data, other.hashes.data, self.lines * sizeof(uint32_t)) == 0)

    cdef inline Size step_for(self, Size step, Size few_lines) noexcept:
        """From one line that is compared to the next. It is odd, so as to meet every column."""
        return 1 if self.lines <= few_lines else min(step, self.lines // LEAST_LINES) | 1

    cdef void fetch(self, Size step, size_t turn) noexcept:
        """Asks for the first lines that `has_same_values` will read. They are far from any cache."""
        cdef Size line = first_line(step, turn)
        for _ in range(LEAST_LINES + 1):
            if line < self.lines:
                __builtin_prefetch(self.data + line * LINE_BYTES)
                __builtin_prefetch(self.data + (line + 1) * LINE_BYTES - 1)
                __builtin_prefetch(<uint32_t*>self.hashes.data + line)
            line += step

    cdef bint is_in_place(self, tensor) except -1:
        cdef Placement placement
        if <void*>tensor != self.identity or not locate(tensor, &placement):
            return False
        if memcmp(&placement, &self.placement, sizeof(Placement)):
            return False
        return not self.counts_edits or <Size>tensor._version == self.edits

    cdef bint has_same_values(self, Size step, size_t turn) noexcept:
        """Compares lines spread evenly over the tensor, and others at the next turn."""
        cdef bint same
        if self.lines < MOST_SMALL_LINES * step:
            return self.same_lines(first_line(step, turn), step)
        with nogil:
            same = self.same_lines(first_line(step, turn), step)
        return same

    cdef bint same_lines(self, Size line, Size step) noexcept nogil:
        cdef const uint32_t* hashes = <const uint32_t*>self.hashes.data
        cdef uint32_t difference = hash_of_rest(self.data, self.size) ^ self.rest if self.size % LINE_BYTES else 0
        while line < self.lines:
            difference |= hash_of_line(self.data + line * LINE_BYTES) ^ hashes[line]
            line += step
        return difference == 0


@cython.final
@cython.auto_pickle(False)
cdef class Entry:
    """A pack, and what it was made from. It never changes."""

    cdef object key, pack
    cdef list fingerprints
    cdef Size lines  # of them all

    cdef bint serves(self, list sources, key, Size rows, size_t turn) except -1:
        cdef Size i
        if len(sources) != len(self.fingerprints) or not PyObject_RichCompareBool(key, self.key, Py_EQ):
            return False
        cdef Fingerprint fingerprint
        cdef Size few_lines = FEW_LINES + self.lines // SMALL_PART, step = 1
        if 4 * rows < ROWS_FOR_ALL and self.lines > min(SMALL_LINES + rows * SMALL_LINES_FOR_A_ROW, MOST_SMALL_LINES):
            step = ROWS_FOR_ALL // max(rows, 1)
        for fingerprint in self.fingerprints:
            fingerprint.fetch(fingerprint.step_for(step, few_lines), turn)
        for i in range(len(sources)):
            if not (<Fingerprint>self.fingerprints[i]).is_in_place(sources[i]):
                return False
        for fingerprint in self.fingerprints:
            if not fingerprint.has_same_values(fingerprint.step_for(step, few_lines), turn):
                return False
        return True

    cdef bint is_like(self, Entry other) except -1:
        cdef Fingerprint mine, theirs
        if self.key != other.key or len(self.fingerprints) != len(other.fingerprints):
            return False
        for mine, theirs in zip(self.fingerprints, other.fingerprints):
            if not mine.is_like(theirs):
                return False
        return True


@cython.final
@cython.auto_pickle(False)
cdef class PackCache:
    """Holds one pack for any number of threads, and makes it again when its sources change."""

    cdef Entry entry
    cdef size_t turn, drops  # the calls of `get` and of `drop`
    cdef time_t last_call
    cdef size_t last_thorough_turn
    cdef object lock
    cdef Size lock_forks

    cpdef get(self, list sources, key, Size rows, make):
        """What `make(sources, key)` gives for the present values of `sources`.

        Each weight meets `rows` rows in the call that wants it, which says how long a check that call can afford.
        """
        cdef Entry seen = self.entry
        cdef time_t now = time(NULL)
        self.turn += 1
        if self.turn <= self.last_thorough_turn or now - self.last_call > PAUSE_SECONDS:
            rows = ROWS_FOR_ALL
        self.last_call = now
        if seen is not None and seen.serves(sources, key, rows, self.turn):
            return seen.pack
        seen = None  # or the old pack would live on beside the new one
        # A thread that held the lock at a fork is not here to release it.
        if self.lock is None or self.lock_forks != forks:
            self.lock, self.lock_forks = RLock(), forks
        with self.lock:
            return self.renew(sources, key, make)

    cdef renew(self, list sources, key, make):
        cdef size_t drops = self.drops
        cdef Entry old = self.entry, new = Entry.__new__(Entry)
        new.key, new.fingerprints = key, [Fingerprint(source) for source in sources]
        new.lines = sum([(<Fingerprint>each).lines for each in new.fingerprints])
        if old is not None and old.is_like(new):  # as for callers who have waited, and for a pruned weight
            new.pack = old.pack
        else:
            self.entry = old = None
            self.last_thorough_turn = self.turn + FIRST_CALLS
            new.pack = make(sources, key)
            if not new.serves(sources, key, ROWS_FOR_ALL, 0):  # it changed meanwhile: only this call may use it
                return new.pack
        if drops == self.drops:
            self.entry = new
        return new.pack

    def drop(self):
        """Forgets the pack, and any that is being made."""
        self.entry = None
        self.drops += 1

    def expect_change(self):
        """Has the next calls compare every value."""
        self.last_thorough_turn = self.turn + CALLS_AFTER_BACKWARD


def packed_for_swap(swap, list sources not None, Size rows, key=None):
    """`Swap.packed`, of torch/_swap.py."""
    precision = swap.precision
    if precision is not None:  # a narrow row takes less time
        rows = (rows + 1) // 2
    pack = (<PackCache?>swap.packs).get(sources, (key, precision, swap.raw_input), rows, swap._make_pack)
    swap.ran_in, swap.reason = pack[1], pack[2]
    return pack[0]
