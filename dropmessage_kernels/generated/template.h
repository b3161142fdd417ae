// What a generated kernel is pasted into. It follows vectors.h.
//
// The slots of a launch are cut into chunks of one length, whatever the rows and the thread count.
// A chunk runs in blocks of a few edges, whose values stay in the cache. If its first row began in
// an earlier chunk, those edges go to the chunk's piece, and the pieces are merged in order.
//
// Chunks run in rounds. What a round has for the sources is staged, and then each thread adds it to
// its own share of them, in the order of the slots. So no thread count changes a bit.

#define LAMBDA __attribute__((always_inline))

namespace {

struct Launch {
  void* const* arrays;
  const double* reals;
  const int64_t* integers;
  const int32_t *source, *target, *position;  // of each slot
  int64_t slots, rows;                        // of the whole graph
  int64_t first, end, chunk_slots;
  int64_t chunk_rows;    // of the arrays by chunk, which the chunks take in turn
  int64_t round_chunks;  // no more than that
  void (*parallel)(void (*)(void*), void*, unsigned, unsigned);  // GOMP_parallel
  int64_t threads;
};

struct Chunk {
  Chunk(const Launch& launch, const int32_t* rows, int64_t chunk)
      : number(chunk % launch.chunk_rows),
        first(launch.first + chunk * launch.chunk_slots),
        round_first(first - chunk % launch.round_chunks * launch.chunk_slots) {
    end = first + launch.chunk_slots < launch.end ? first + launch.chunk_slots : launch.end;
    resumed = first > 0 && rows[first - 1] == rows[first] ? rows[first] : -1;
  }

  template <int N, class T>
  INLINE T* row(T* whole, T* pieces, int32_t row) const {
    return row == resumed ? pieces + number * N : whole + int64_t{row} * N;
  }

  int64_t number, first, round_first, end;
  int32_t resumed;  // the row that goes to the piece, or -1
};

template <int N, class T>
INLINE void prefetch(const T* row) {
  constexpr int kBytes = N * sizeof(T), kMost = 1024;  // the hardware follows longer rows itself
  const char* bytes = reinterpret_cast<const char*>(row);
  UNROLLED for (int at = 0; at < kBytes && at < kMost; at += 64)
      __builtin_prefetch(bytes + at, 0, 2);
  if (kBytes % 64 && 64 % kBytes) __builtin_prefetch(bytes + kBytes - 1, 0, 2);
}

template <class T, int N, int kToStep = 1, int kFromStep = 1, class To, class From>
INLINE void copy(To* to, const From* from) {
  if constexpr (kToStep == 1 && (kFromStep == 0 || kFromStep == 1)) {
    for_vectors<N, kWidest<T>>([&](int c, auto lanes) LAMBDA {
      store(to + c, kFromStep ? load<T, lanes>(from + c) : spread<T, lanes>(from));
    });
  } else {
    for (int c = 0; c < N; ++c) store(to + c * kToStep, load<T, 1>(from + c * kFromStep));
  }
}

template <class T, int N, class From>
INLINE void add(T* to, const From* from) {
  for_vectors<N, kWidest<T>>([&](int c, auto lanes) LAMBDA {
    store(to + c, load<T, lanes>(to + c) + load<T, lanes>(from + c));
  });
}

// Blanks the rows that begin in some slots, and the empty ones before them or at the graph's end.
// A blank is 0, or a winner of -1.
template <int N, class T>
INLINE void begin_rows(T* whole, const Launch& launch, const int32_t* rows, int64_t slot,
                       int count) {
  const int64_t first = slot ? rows[slot - 1] + 1 : 0;
  const int64_t end = slot + count < launch.slots ? rows[slot + count - 1] + 1 : launch.rows;
  __builtin_memset(whole + first * N, -std::is_integral_v<T>, (end - first) * N * sizeof(T));
}

// Leaves the piece blank for the next chunk.
template <class T, int N>
INLINE void merge_sum(T* whole, T* piece) {
  add<T, N>(whole, piece);
  __builtin_memset(piece, 0, N * sizeof(T));
}

// Adds staged rows to those of their sources.
template <class T, int N>
INLINE void scatter(T* to, const T* staged, const int32_t* source, const int32_t* slots,
                    int count) {
  constexpr int kAhead = N * sizeof(T) > 512 ? 4 : 16;
  for (int i = -kAhead; i < count; ++i) {
    if (i + kAhead < count) {
      prefetch<N>(to + int64_t{source[slots[i + kAhead]]} * N);
      prefetch<N>(staged + int64_t{slots[i + kAhead]} * N);
    }
    if (i >= 0) add<T, N>(to + int64_t{source[slots[i]]} * N, staged + int64_t{slots[i]} * N);
  }
}

// A row's largest or smallest values so far. A winner of -1 stands for none.
template <class T, int N, bool kLargest>
struct Extremum {
  // An earlier edge keeps a tie, and the first NaN wins.
  template <class Values, class Winners, class Ties>
  INLINE void take(const Values* values, Winners winners_at, Ties ties_at) const {
    for_vectors<N, kWidest<T>>([&](int c, auto lanes) LAMBDA {
      const auto old = load<T, lanes>(best + c), now = load<T, lanes>(values + c);
      const auto holder = load<int32_t, lanes>(winner + c);
      const auto loses = kLargest ? now <= old : now >= old;
      const auto stays = convert<int32_t>(old != old ? old != old : loses) & (holder >= 0);
      store(best + c, where(stays, old, now));
      store(winner + c, where(stays, holder, winners_at(c, lanes)));
      if (ties) {
        const auto more = ties_at(c, lanes), equal = convert<int32_t>(now == old) & more;
        store(ties + c, where(stays, load<int32_t, lanes>(ties + c) + equal, more));
      }
    });
  }

  template <class Values>
  INLINE void take_edge(const Values* values, int32_t position) const {
    take(
        values, [&](int, auto lanes) LAMBDA { return splat<lanes>(position); },
        [&](int, auto lanes) LAMBDA { return splat<lanes>(1); });
  }

  INLINE void merge(const Extremum& piece) const {
    take(
        piece.best,
        [&](int c, auto lanes) LAMBDA { return load<int32_t, lanes>(piece.winner + c); },
        [&](int c, auto lanes) LAMBDA { return load<int32_t, lanes>(piece.ties + c); });
    __builtin_memset(piece.winner, -1, N * sizeof(int32_t));
  }

  T* best;
  int32_t* winner;
  int32_t* ties = nullptr;
};

struct Sum {
  template <class V>
  INLINE V operator()(V a, V b) const {
    return a + b;
  }
};

struct Max {
  template <class V>
  INLINE V operator()(V a, V b) const {
    return a > b ? a : b;
  }
};

// Reduces `count` rows of N values to one. They lie `kStep` apart.
template <class How, int N, int kStep, class T>
INLINE void reduce_rows(T* to, const T* from, int count) {
  for_vectors<N, kWidest<T>>([&](int c, auto lanes) LAMBDA {
    auto total = load<T, lanes>(from + c);
    for (int row = 1; row < count; ++row)
      total = How{}(total, load<T, lanes>(from + row * kStep + c));
    store(to + c, total);
  });
}

// Reduces each of kGroups runs of kCount values. Neighbours meet in pairs for the whole block at
// once, which keeps all lanes busy.
template <class How, int kGroups, int kCount, class T>
INLINE void reduce_runs(T* __restrict to, const T* __restrict from) {
  constexpr int L = kWidest<T>;
  if constexpr (kCount > L) {
    alignas(64) T folded[kGroups * L];
    for (int g = 0; g < kGroups; ++g) {
      reduce_rows<How, L, L>(folded + g * L, from + g * kCount, kCount / L);
      for_vectors<kCount % L, L>([&](int c, auto lanes) LAMBDA {
        const auto rest = load<T, lanes>(from + g * kCount + kCount / L * L + c);
        store(folded + g * L + c, How{}(load<T, lanes>(folded + g * L + c), rest));
      });
    }
    reduce_runs<How, kGroups, L>(to, folded);
  } else if constexpr (kCount % 2 == 0 && kCount > 2) {
    alignas(64) T halved[kGroups * kCount / 2];
    reduce_runs<How, kGroups * kCount / 2, 2>(halved, from);
    reduce_runs<How, kGroups, kCount / 2>(to, halved);
  } else {
    for (int g = 0; g < kGroups; ++g) {
      T total = from[g * kCount];
      UNROLLED for (int i = 1; i < kCount; ++i) total = How{}(total, from[g * kCount + i]);
      to[g] = total;
    }
  }
}

// Only matrix products fuse a multiplication with an addition. Elsewhere a value must be the same
// in every kernel that computes it.
#ifdef __clang__
#define FUSING
#define FUSE _Pragma("clang fp contract(fast)")
#else
#define FUSING __attribute__((optimize("fp-contract=fast")))
#define FUSE
#endif

// c[m, n] = the sum over k of a[m * kRowStep + k * kDepthStep] * b[k, n], or with kAdds c plus
// that.
template <class T, int N, int kRowStep, int kDepthStep, bool kAdds>
struct Product {
  template <int kRows, int kVectors, int L>
  FUSING __attribute__((noinline)) static void patch(T* c, const T* a, const T* b, int depth) {
    FUSE typedef T V __attribute__((vector_size(sizeof(T) * L), aligned(sizeof(T))));
    V sums[kRows][kVectors] = {};
    for (int k = 0; k < depth; ++k, a += kDepthStep, b += N) {
      UNROLLED for (int m = 0; m < kRows; ++m) {
        UNROLLED for (int v = 0; v < kVectors; ++v) {
          sums[m][v] += a[m * kRowStep] * reinterpret_cast<const V*>(b)[v];
        }
      }
    }
    UNROLLED for (int m = 0; m < kRows; ++m) {
      V* row = reinterpret_cast<V*>(c + m * N);
      UNROLLED for (int v = 0; v < kVectors; ++v) row[v] = kAdds ? row[v] + sums[m][v] : sums[m][v];
    }
  }

  // The sums of a patch take three quarters of the registers.
  template <int M, int kFirst = 0, int L = kWidest<T>>
  static INLINE void run(T* c, const T* a, const T* b, int depth) {
    constexpr int kLeft = (N - kFirst) / L,
                  kVectors = kLeft < kRegisters / 8 ? kLeft : kRegisters / 8;
    if constexpr (kVectors > 0) {
      constexpr int kRows = kVectors * 16 <= kRegisters ? 12 : 6;
      constexpr int kEnd = kFirst + kLeft / kVectors * kVectors * L;
      for (int n = kFirst; n < kEnd; n += kVectors * L) {
        int m = 0;
        for (; m + kRows <= M; m += kRows) {
          patch<kRows, kVectors, L>(c + m * N + n, a + m * kRowStep, b + n, depth);
        }
        if constexpr (M % kRows > 0) {
          patch<M % kRows, kVectors, L>(c + m * N + n, a + m * kRowStep, b + n, depth);
        }
      }
      run<M, kEnd, L>(c, a, b, depth);
    } else if constexpr (kFirst < N) {
      run<M, kFirst, L / 2>(c, a, b, depth);
    }
  }
};

// Hands out the numbers from `next` to `end` to all threads. Each calls body(take) once.
template <class Body>
void share_out(const Launch& launch, int64_t next, int64_t end, Body body) {
  constexpr int64_t kMostTogether = 8;  // threads on neighbouring chunks would share fresh pages
  const auto take = [&](auto use) {
    for (;;) {
      const int64_t share = (end - __atomic_load_n(&next, __ATOMIC_RELAXED)) / (2 * launch.threads);
      const int64_t together = share < 1 ? 1 : share < kMostTogether ? share : kMostTogether;
      const int64_t first = __atomic_fetch_add(&next, together, __ATOMIC_RELAXED);
      if (first >= end) return;
      for (int64_t i = first; i < first + together && i < end; ++i) use(i);
    }
  };
  auto drain = [&] { body(take); };
  // One thread must enter no parallel region: OpenMP hangs in a forked child.
  if (launch.threads == 1 || end - next == 1) return drain();
  const auto call = [](void* data) { (*static_cast<decltype(drain)*>(data))(); };
  launch.parallel(call, &drain, unsigned(launch.threads), 0);
}

// One thread's share of a round. Neighbouring sources go together, since they may share a line.
template <class Kernel>
void scatter_share(const Launch& launch, int64_t first, int64_t end, uint64_t share) {
  constexpr int kBatch = 2048;
  const int32_t* source = launch.source + first;
  for (int64_t slot = 0; slot < end - first;) {
    int32_t own[kBatch], count = 0;
    for (; slot < end - first && count < kBatch; ++slot) {
      own[count] = slot;
      count += uint32_t(source[slot] >> 4) * 2654435761u * uint64_t(launch.threads) >> 32 == share;
    }
    Kernel::scatter_staged(launch, source, own, count);
  }
}

// Returns false if there was no memory for a thread's scratch.
template <class Kernel>
bool run(const Launch& launch) {
  const int32_t* rows = Kernel::rows(launch);
  const int64_t chunks = (launch.end - launch.first + launch.chunk_slots - 1) / launch.chunk_slots;
  for (int64_t first = 0; first < chunks; first += launch.round_chunks) {
    const int64_t end = first + launch.round_chunks < chunks ? first + launch.round_chunks : chunks;
    bool is_done = false;
    share_out(launch, first, end, [&](auto take) {
      char* memory = static_cast<char*>(__builtin_calloc(Kernel::kScratchBytes + 64, 1));
      if (!memory) return;
      char* scratch = memory + -reinterpret_cast<uintptr_t>(memory) % 64;
      take([&](int64_t i) { Kernel::walk(launch, Chunk(launch, rows, i), scratch); });
      __builtin_free(memory);
      __atomic_store_n(&is_done, true, __ATOMIC_RELAXED);
    });
    if (!is_done) return false;
    for (int64_t i = first; i < end; ++i) {
      if (const Chunk chunk(launch, rows, i); chunk.resumed >= 0) Kernel::merge(launch, chunk);
    }
    if constexpr (Kernel::kScatters) {
      const int64_t begin = Chunk(launch, rows, first).first,
                    stop = Chunk(launch, rows, end - 1).end;
      share_out(launch, 0, launch.threads, [&](auto take) {
        take([&](int64_t share) { scatter_share<Kernel>(launch, begin, stop, share); });
      });
    }
  }
  return true;
}

}  // namespace
