// Elements and the functions on them. It is compiled once for each TYPE, and includes no header.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef long long i64;

#define INLINE __device__ __forceinline__
#define IS_FLOAT (TYPE == Type_F16 || TYPE == Type_BF16 || TYPE == Type_F32 || TYPE == Type_F64)

INLINE float from_f16(u16 bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

INLINE float from_bf16(u16 bits) { return __uint_as_float((u32)bits << 16); }

// An element is stored as a T and computed on as a C.
#if TYPE == Type_F16
typedef u16 T;
typedef float C;
INLINE C widen(T bits) { return from_f16(bits); }
INLINE T narrow(C value) {
    u16 bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}
#elif TYPE == Type_BF16
typedef u16 T;
typedef float C;
INLINE C widen(T bits) { return from_bf16(bits); }
INLINE T narrow(C value) {
    u32 bits = __float_as_uint(value);
    return value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;  // To nearest, ties to even.
}
#else
#if TYPE == Type_F32
typedef float T;
#elif TYPE == Type_F64
typedef double T;
#elif TYPE == Type_I32
typedef int T;
#elif TYPE == Type_I64
typedef i64 T;
#else
typedef u8 T;
#endif
typedef T C;
INLINE C widen(T value) { return value; }
INLINE T narrow(C value) { return value; }
#endif

// Signed integers wrap, as on the host.
#if TYPE == Type_I32
typedef u32 Wrapping;
#elif TYPE == Type_I64
typedef u64 Wrapping;
#else
typedef C Wrapping;
#endif

INLINE C least(C a, C b) { return a < b || a != a ? a : b; }
INLINE C greatest(C a, C b) { return a > b || a != a ? a : b; }

#if IS_FLOAT
#define INFINITE ((C)__uint_as_float(0x7f800000))

// Not inlined: these are long, and would otherwise be compiled again for each lane of a vector.
__device__ __noinline__ C long_function(int function, C a, C b) {
    const C one = 1, half = 0.5;
    switch (function) {
    case Function_Div: return a / b;
    case Function_Abs: return fabs(a);
    case Function_Sqrt: return sqrt(a);
    case Function_Rsqrt: return one / sqrt(a);
    case Function_Reciprocal: return one / a;
    case Function_Exp: return exp(a);
    case Function_Log: return log(a);
    case Function_Log1p: return log1p(a);
    case Function_Tanh: return tanh(a);
    case Function_Sigmoid: return one / (one + exp(-a));
    case Function_Erf: return erf(a);
    case Function_Erfc: return erfc(a);
    case Function_Sin: return sin(a);
    case Function_Cos: return cos(a);
    case Function_Floor: return floor(a);
    case Function_Pow: return pow(a, b);
    case Function_Neg: return -a;
    case Function_Square: return a * a;
    case Function_SquaredDifference: return (a - b) * (a - b);
    case Function_TanhGrad: return b * (one - a * a);
    case Function_SigmoidGrad: return b * a * (one - a);
    case Function_SqrtGrad: return b == 0 ? 0 : b * half / a;
    default: return b == 0 ? 0 : -half * (b * a) * (a * a);  // RsqrtGrad
    }
}

// Reads element `at` of an array of any type.
INLINE C convert(int type, const void* array, int at) {
    switch (type) {
    case Type_I8: return ((const signed char*)array)[at];
    case Type_I16: return ((const short*)array)[at];
    case Type_I32: return ((const int*)array)[at];
    case Type_I64: return ((const i64*)array)[at];
    case Type_U16: return ((const u16*)array)[at];
    case Type_U32: return ((const u32*)array)[at];
    case Type_U64: return ((const u64*)array)[at];
    case Type_F16: return from_f16(((const u16*)array)[at]);
    case Type_BF16: return from_bf16(((const u16*)array)[at]);
    case Type_F32: return ((const float*)array)[at];
    case Type_F64: return ((const double*)array)[at];
    default: return ((const u8*)array)[at];
    }
}
#endif

// The functions from elements to an element. All threads take the same branch.
INLINE T apply(int function, T x, T y, T z) {
    if (function == Function_Copy) return x;
    C a = widen(x), b = widen(y);
    if (function == Function_Add) return narrow((Wrapping)a + (Wrapping)b);
    if (function == Function_Mul) return narrow((Wrapping)a * (Wrapping)b);
    switch (function) {
    case Function_Sub: return narrow((Wrapping)a - (Wrapping)b);
    case Function_Min: return narrow(least(a, b));
    case Function_Max: return narrow(greatest(a, b));
#if IS_FLOAT
    case Function_MulAdd: return narrow(a * b + widen(z));
    case Function_SubMul: return narrow(a - b * widen(z));
    case Function_Relu: return narrow(greatest(a, 0));
    case Function_ReluGrad: return narrow(b > 0 ? a : 0);
    default: return narrow(long_function(function, a, b));
#else
    default: return b == 0 ? 0 : a / b;
#endif
    }
}

INLINE bool compare(int function, C a, C b) {
    switch (function) {
    case Function_Equal: return a == b;
    case Function_NotEqual: return a != b;
    case Function_Less: return a < b;
    case Function_LessEqual: return a <= b;
    case Function_Greater: return a > b;
    default: return a >= b;
    }
}
