# What a frozen module does at each call, to see that its pack still has the values of the tensors it was made from.
# torch/_swaps/packs.py has the rest, and the reasons.
#
# Each line of a tensor's memory has a hash, and a call compares as many lines as it can afford.

cdef extern from *:
    """
    static inline __attribute__((always_inline)) uint64_t mix(const char* pair, uint64_t first, uint64_t second) {
        uint64_t a, b;
        __builtin_memcpy(&a, pair, 8);
        __builtin_memcpy(&b, pair + 8, 8);
        unsigned __int128 product = (unsigned __int128)(a ^ first) * (b ^ second);
        return (uint64_t)product ^ (uint64_t)(product >> 64);
    }

    // Any constants with well-mixed bits would do. These are from the fraction of pi.
    static inline __attribute__((always_inline)) uint32_t hash_of_line(const char* line) {
        uint64_t total = mix(line, 0x243F6A8885A308D3, 0x13198A2E03707344) +
                         mix(line + 16, 0xA4093822299F31D0, 0x082EFA98EC4E6C89) +
                         mix(line + 32, 0x452821E638D01377, 0xBE5466CF34E90C6C) +
                         mix(line + 48, 0xC0AC29B7C97C50DD, 0x3F84D5B5B5470917);
        return (uint32_t)(total ^ (total >> 32));
    }
    """
    uint32_t hash_of_line(const char* line) noexcept nogil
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
    PAUSE_SECONDS = 2  # a call after more than these compares everything, as a person may have been at work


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
    cdef readonly tuple values  # equal for two that had the same, wherever they lay
    cdef bint counts_edits
    cdef Size edits
    cdef uint32_t* hashes  # those of the lines, and then that of the rest. They lie in `values`.

    def __cinit__(self, tensor):
        if not locate(tensor, &self.placement):
            raise unfit(tensor)
        self.identity, self.data, self.storage = <void*>tensor, self.placement.data, tensor.untyped_storage()
        self.size = stored_bytes(tensor, &self.placement, tensor.element_size())
        if not self.size:
            raise Unfit
        self.counts_edits = not tensor.is_inference()
        self.edits = tensor._version if self.counts_edits else 0
        self.lines = self.size // LINE_BYTES
        cdef bytearray hashes = bytearray((self.lines + 1) * sizeof(uint32_t))
        self.hashes = <uint32_t*><char*>hashes
        self.values = tensor.dtype, tensor.shape, tensor.stride(), tensor.is_neg(), hashes
        cdef Size line
        with nogil:
            for line in range(self.lines):
                self.hashes[line] = hash_of_line(self.data + line * LINE_BYTES)
            self.hashes[self.lines] = hash_of_rest(self.data, self.size)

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
                __builtin_prefetch(self.hashes + line)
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
        cdef uint32_t difference = 0
        if self.size % LINE_BYTES:
            difference = hash_of_rest(self.data, self.size) ^ self.hashes[self.lines]
        while line < self.lines:
            difference |= hash_of_line(self.data + line * LINE_BYTES) ^ self.hashes[line]
            line += step
        return difference == 0


@cython.final
@cython.auto_pickle(False)
cdef class PackEntry:
    """What a pack is made from; and once it has been made, the pack."""

    cdef public object pack
    cdef readonly object key
    cdef readonly list fingerprints
    cdef readonly Size lines  # of them all

    def __cinit__(self, list sources not None, key):
        self.key, self.fingerprints = key, []
        for source in sources:
            self.fingerprints.append(Fingerprint(source))
            self.lines += (<Fingerprint>self.fingerprints[-1]).lines

    def is_current(self, list sources not None):
        """By a comparison of everything."""
        return self.serves(sources, self.key, ROWS_FOR_ALL, 0)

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


@cython.auto_pickle(False)
cdef class PackCheck:
    """The base of PackCache, which writes `renew` and `stays_suspect`."""

    cdef public PackEntry entry
    cdef public Size suspect_calls  # so many of the next compare everything
    cdef readonly size_t calls
    cdef time_t last_call

    def get(self, list sources not None, key, Size rows, make):
        """What `make(sources, key)` gives for the present values of `sources`.

        Each weight meets `rows` rows in the call that wants it, which says how long a check that call can afford.
        """
        entry = self.current(sources, key, rows)
        return self.renew(sources, key, make) if entry is None else entry.pack

    @cython.final
    cdef PackEntry current(self, list sources, key, Size rows):
        cdef time_t now = time(NULL)
        if self.suspect_calls > 0 or now - self.last_call > PAUSE_SECONDS:
            rows = ROWS_FOR_ALL
        self.calls, self.last_call = self.calls + 1, now
        # It asks before it counts down, since another thread may call meanwhile.
        if self.suspect_calls > 1 or (self.suspect_calls == 1 and not self.stays_suspect(sources)):
            self.suspect_calls = max(self.suspect_calls - 1, 0)
        cdef PackEntry entry = self.entry
        return entry if entry is not None and entry.serves(sources, key, rows, self.calls) else None


def packed_for_swap(swap, list sources not None, Size rows, key=None, bint folded=False):
    """`Swap.packed`, of torch/_swaps/base.py."""
    precision = swap.precision
    if precision is not None:  # a narrow row takes less time
        rows = (rows + 1) // 2
    cdef PackCheck cache = <PackCheck?>(swap.folded_packs if folded else swap.packs)
    key = key, precision, swap.raw_input
    cdef PackEntry entry = cache.current(sources, key, rows)
    cdef tuple pack = <tuple>(cache.renew(sources, key, swap._make_pack) if entry is None else entry.pack)
    swap.ran_in, swap.reason = pack[1], pack[2]
    return pack[0]
