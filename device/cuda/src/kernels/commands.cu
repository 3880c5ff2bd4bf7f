// The commands of `command.rs`. Each is written for any number of whole warps: `first` is this thread's number among
// `threads`. So the same code runs alone on the whole card, or in a batch on one block.

struct Command {
    u8 kind, function, other, rank;
    u32 immediates, count, extra;
    u64 operands[4];
    u32 dims[MAX_RANK];
    int strides[4][MAX_RANK];
};
static_assert(sizeof(Command) == 168, "the layout differs from the host's");

struct Batch {
    Command commands[BATCH];
    u32 count;
};

#define WARP 32
#define ALL_LANES 0xffffffff

template <typename E> INLINE E* array(const Command& c, int operand) { return (E*)c.operands[operand]; }

INLINE bool is_immediate(const Command& c, int operand) { return c.immediates >> operand & 1; }

template <typename E> INLINE E load(const Command& c, int operand, int at) {
    union { u64 bits; E value; } immediate = {c.operands[operand]};
    return is_immediate(c, operand) ? immediate.value : array<E>(c, operand)[at];
}

INLINE void map(const Command& c, u32 first, u32 threads) {
    const int function = c.function;
    for (u32 i = first; i < c.count; i += threads) {
        int at[4] = {0, 0, 0, 0};
        u32 rest = i;
#pragma unroll 1
        for (int axis = c.rank - 1; axis >= 0; axis--) {
            u32 outer = axis ? rest / c.dims[axis] : 0;
            int index = rest - outer * c.dims[axis];
            rest = outer;
#pragma unroll
            for (int operand = 0; operand < 4; operand++) at[operand] += index * c.strides[operand][axis];
        }
#if IS_FLOAT
        if (function == Function_Cast) {
            array<T>(c, 0)[at[0]] = narrow(convert(c.other, array<u8>(c, 1), at[1]));
            continue;
        }
#endif
        T x = load<T>(c, 1, at[1]), y = load<T>(c, 2, at[2]);
        if (function == Function_Select) {
            array<T>(c, 0)[at[0]] = load<u8>(c, 3, at[3]) ? x : y;
        } else if (function >= Function_Equal && function <= Function_GreaterEqual) {
            array<u8>(c, 0)[at[0]] = compare(function, widen(x), widen(y));
        } else {
            array<T>(c, 0)[at[0]] = apply(function, x, y, load<T>(c, 3, at[3]));
        }
    }
}

#define LANES 4
struct __align__(sizeof(T) * LANES > 16 ? 16 : sizeof(T) * LANES) Vector { T lanes[LANES]; };

INLINE Vector load_vector(const Command& c, int operand, u32 at) {
    if (!is_immediate(c, operand)) return array<Vector>(c, operand)[at];
    T value = load<T>(c, operand, 0);
    return {{value, value, value, value}};
}

INLINE void map_vectors(const Command& c, u32 first, u32 threads) {
    const u32 whole = c.count / LANES, tail = whole * LANES + first;
    for (u32 i = first; i < whole; i += threads) {
        Vector x = load_vector(c, 1, i), y = load_vector(c, 2, i), z = load_vector(c, 3, i);
#pragma unroll
        for (int lane = 0; lane < LANES; lane++) {
            x.lanes[lane] = apply(c.function, x.lanes[lane], y.lanes[lane], z.lanes[lane]);
        }
        array<Vector>(c, 0)[i] = x;
    }
    if (tail < c.count) {
        array<T>(c, 0)[tail] = apply(c.function, load<T>(c, 1, tail), load<T>(c, 2, tail), load<T>(c, 3, tail));
    }
}

INLINE void gather(const Command& c, u32 first, u32 threads) {
    const u32 axis = c.dims[0], picks = c.dims[1], inner = c.dims[2];
    for (u32 i = first; i < c.count; i += threads) {
        u32 row = i / inner, picked = array<u32>(c, 2)[row % picks];
        array<T>(c, 0)[i] = array<T>(c, 1)[(row / picks * axis + picked) * inner + i % inner];
    }
}

#if IS_FLOAT
INLINE C combine(int reduction, C a, C b) {
    switch (reduction) {
    case Reduction_Product: return a * b;
    case Reduction_Min: return least(a, b);
    case Reduction_Max: return greatest(a, b);
    default: return a + b;
    }
}

INLINE C across_warp(int reduction, C value) {
#pragma unroll
    for (int step = WARP / 2; step; step /= 2) value = combine(reduction, value, __shfl_xor_sync(ALL_LANES, value, step));
    return value;
}

INLINE void reduce(const Command& c, u32 first, u32 threads) {
    const int reduction = c.function;
    const u32 axis = c.dims[0], inner = c.dims[1], parts = c.dims[2], length = c.dims[3], lanes = c.extra;
    for (u32 i = first / lanes; i < c.count; i += threads / lanes) {
        const u32 row = i / inner, start = row % parts * length + first % lanes;
        const u32 end = min(axis, (row % parts + 1) * length);
        const T* x = array<T>(c, 1) + row / parts * axis * inner + i % inner;
        const bool lowest = reduction == Reduction_Min || reduction == Reduction_ArgMin;
        if (reduction >= Reduction_ArgMin) {
            C best = INFINITE;
            u32 where = 0;
            for (u32 k = start; k < end; k += lanes) {
                C value = lowest ? widen(x[k * inner]) : -widen(x[k * inner]);
                if (value < best) best = value, where = k;
            }
            for (int step = lanes / 2; step; step /= 2) {
                C value = __shfl_xor_sync(ALL_LANES, best, step);
                u32 k = __shfl_xor_sync(ALL_LANES, where, step);
                if (value < best || (value == best && k < where)) best = value, where = k;
            }
            if (first % lanes) continue;
            if (c.other == Type_I64) array<i64>(c, 0)[i] = where;
            else array<int>(c, 0)[i] = where;
            continue;
        }
        C total = lowest ? INFINITE : reduction == Reduction_Max ? -INFINITE : reduction == Reduction_Product;
#pragma unroll 4
        for (u32 k = start; k < end; k += lanes) total = combine(reduction, total, widen(x[k * inner]));
        if (lanes == WARP) total = across_warp(reduction, total);
        if (reduction == Reduction_Mean) total /= (C)c.operands[2];
        if (first % lanes == 0) array<T>(c, 0)[i] = narrow(total);
    }
}

// Each sum is one thread's, in the order of the rows, so it is the same on every run.
INLINE void segments(const Command& c, u32 first, u32 threads) {
    const u32 inner = c.dims[1], *starts = array<u32>(c, 2), *rows = starts + c.dims[0] + 1;
    for (u32 i = first; i < c.count; i += threads) {
        C total = 0;
        for (u32 k = starts[i / inner], end = starts[i / inner + 1]; k < end; k++) {
            total += widen(array<T>(c, 1)[rows[k] * inner + i % inner]);
        }
        array<T>(c, 0)[i] = narrow(total);
    }
}

// A warp to a row. The result may be the input.
INLINE void softmax(const Command& c, u32 first, u32 threads) {
    const u32 length = c.dims[0], lane = first % WARP;
    const bool labelled = c.kind == Kind_CrossEntropy;
    for (u32 row = first / WARP; row < c.count; row += threads / WARP) {
        const T* x = array<T>(c, 1) + row * length;
        const u32 label = labelled ? array<u32>(c, 2)[row] : length;
        C top = -INFINITE, total = 0;
#pragma unroll 1
        for (u32 k = lane; k < length; k += WARP) top = greatest(top, widen(x[k]));
        top = across_warp(Reduction_Max, top);
#pragma unroll 1
        for (u32 k = lane; k < length; k += WARP) total += exp(widen(x[k]) - top);
        total = across_warp(Reduction_Sum, total);
        const C log_total = log(total);
#pragma unroll 1
        for (u32 k = lane; k < length; k += WARP) {
            C shifted = widen(x[k]) - top;
            if (k == label) array<T>(c, 3)[row] = narrow(log_total - shifted);
            array<T>(c, 0)[row * length + k] = narrow(c.extra ? shifted - log_total : exp(shifted) / total - (k == label));
        }
    }
}

INLINE void matmul(const Command& c, u32 first, u32 threads) {
    const u32 m = c.dims[0], n = c.dims[1], depth = c.dims[2];
    const int a_step = c.strides[1][2], b_step = c.strides[2][1];
    for (u32 i = first; i < c.count; i += threads) {
        const u32 batch = i / n / m, row = i / n % m, column = i % n;
        const T* a = array<T>(c, 1) + batch * c.strides[1][0] + row * c.strides[1][1];
        const T* b = array<T>(c, 2) + batch * c.strides[2][0] + column * c.strides[2][2];
        C total = 0;
#pragma unroll 8
        for (u32 k = 0; k < depth; k++) total += widen(a[k * a_step]) * widen(b[k * b_step]);
        array<T>(c, 0)[i] = narrow(total);
    }
}
#endif

INLINE void run(const Command& c, u32 first, u32 threads) {
    switch (c.kind) {
    case Kind_Map: return map(c, first, threads);
    case Kind_Gather: return gather(c, first, threads);
    case Kind_Literal:
        if (first < c.count) array<u8>(c, 0)[first] = ((const u8*)c.strides)[first];
        return;
#if IS_FLOAT
    case Kind_Reduce: return reduce(c, first, threads);
    case Kind_Segments: return segments(c, first, threads);
    case Kind_Softmax:
    case Kind_CrossEntropy: return softmax(c, first, threads);
    case Kind_MatMul: return matmul(c, first, threads);
#endif
    }
}

extern "C" __global__ void __launch_bounds__(256) run_one(const __grid_constant__ Command command) {
    run(command, blockIdx.x * blockDim.x + threadIdx.x, gridDim.x * blockDim.x);
}

// Apart from the others, so that its few registers let many loads be in flight.
extern "C" __global__ void __launch_bounds__(256) run_vectors(const __grid_constant__ Command command) {
    map_vectors(command, blockIdx.x * blockDim.x + threadIdx.x, gridDim.x * blockDim.x);
}

// One block, whose barrier makes each command's writes visible to the next.
extern "C" __global__ void __launch_bounds__(1024, 1) run_batch(const __grid_constant__ Batch batch) {
#pragma unroll 1
    for (u32 i = 0; i < batch.count; i++) {
        run(batch.commands[i], threadIdx.x, blockDim.x);
        __syncthreads();
    }
}
