//! The instruction set of the array kernels. `kernels/commands.cu` runs it on a card, and
//! `fake/interpret.rs` on the host.

use std::fmt::Write;

use rondel_tensor::DType;

/// A command on up to this many elements joins a batch: one block finishes it in less time than a
/// launch takes.
pub(crate) const SMALL_ELEMENTS: usize = 8192;

/// The types that kernels are compiled for, each on first use.
pub(crate) const KERNEL_TYPES: [DType; 7] =
    [DType::F32, DType::F64, DType::F16, DType::BF16, DType::I32, DType::I64, DType::U8];

/// The most dimensions in a command, once neighbours that are contiguous have been merged.
pub(crate) const MAX_RANK: usize = 6;

/// The most commands in a batch: what fits the 4 KiB of a kernel's parameters.
pub(crate) const BATCH: usize = 24;

/// The bytes that a [`Kind::Literal`] carries.
pub(crate) const LITERAL_BYTES: usize = size_of::<[[i32; MAX_RANK]; 4]>();

/// Declares an enum whose variants the CUDA source sees as `Enum_Variant`.
macro_rules! shared {
    ($(#[$meta:meta])* $vis:vis enum $name:ident { $($(#[$doc:meta])* $variant:ident),* $(,)? }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[repr(u8)]
        $vis enum $name { $($(#[$doc])* $variant),* }

        impl $name {
            pub(crate) const ALL: &[Self] = &[$(Self::$variant),*];

            fn declare(source: &mut String) {
                for &variant in Self::ALL {
                    let _ = writeln!(source, "#define {}_{variant:?} {}", stringify!($name), variant as u8);
                }
            }
        }
    };
}

shared! {
    /// What a command does. Operand 0 is the result, and `count` the number of its elements or
    /// rows.
    pub(crate) enum Kind {
        /// Applies a [`Function`] over `dims`, with strides for each operand.
        Map,
        /// The same, on contiguous operands aligned to 16 bytes.
        Vector,
        /// Applies a [`Reduction`]. `dims` are the axis, the elements inside it, the parts that it
        /// is cut into and their length; `extra` is the threads for each result. Operand 2 is the
        /// divisor of a mean.
        Reduce,
        /// Picks slices by the indices in operand 2. `dims` are the axis, the indices and the
        /// elements inside.
        Gather,
        /// Sums rows of `dims[1]` elements. Operand 2 lists where each of `dims[0]` segments
        /// starts, then their rows.
        Segments,
        /// The softmax of rows of `dims[0]` elements, or its logarithm if `extra` is set.
        Softmax,
        /// Cross-entropy with the labels in operand 2: the gradient as the result, and the losses
        /// in operand 3.
        CrossEntropy,
        /// A small matrix product. `dims` are m, n and k; strides go by batch, row and column.
        MatMul,
        /// Writes `count` bytes that stand in place of the strides.
        Literal,
    }
}

shared! {
    /// A function of up to three elements, `a`, `b` and `c`. Those up to `Cast` also take integers.
    #[non_exhaustive]
    #[allow(missing_docs)]
    pub enum Function {
        Copy, Add, Sub, Mul,
        /// Integers round towards zero.
        Div,
        /// Like `Max`, it passes a NaN on.
        Min,
        Max,
        /// Like the other comparisons, it gives booleans.
        Equal,
        NotEqual, Less, LessEqual, Greater, GreaterEqual,
        /// `a` where the boolean `c` is true, and otherwise `b`.
        Select,
        /// Converts any number or boolean to a float.
        Cast,
        /// `a * b + c`.
        MulAdd,
        /// `a - b * c`.
        SubMul,
        Neg, Abs, Square, Sqrt, Rsqrt, Reciprocal, Exp, Log, Log1p, Tanh, Sigmoid, Erf, Erfc, Sin, Cos, Floor, Relu,
        SquaredDifference, Pow,
        /// The gradient `a` where the input `b` is positive.
        ReluGrad,
        /// Like the gradients that follow, it takes the function's result and then the gradient.
        TanhGrad,
        SigmoidGrad, SqrtGrad, RsqrtGrad,
    }
}

shared! {
    /// How the floats along an axis become one.
    #[non_exhaustive]
    #[allow(missing_docs)]
    pub enum Reduction {
        Sum, Mean, Product, Min, Max,
        /// The first index of the least value.
        ArgMin,
        /// The first index of the greatest value.
        ArgMax,
    }
}

impl Function {
    /// The number of inputs.
    pub fn arity(self) -> usize {
        use Function::*;
        match self {
            Select | MulAdd | SubMul => 3,
            Copy | Cast | Neg | Abs | Square | Sqrt | Rsqrt | Reciprocal | Exp | Log | Log1p => 1,
            Tanh | Sigmoid | Erf | Erfc | Sin | Cos | Floor | Relu => 1,
            _ => 2,
        }
    }

    /// Whether it gives booleans.
    pub fn compares(self) -> bool {
        (Self::Equal as u8..=Self::GreaterEqual as u8).contains(&(self as u8))
    }
}

/// One operation, laid out as the kernels read it.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub(crate) struct Command {
    pub kind: u8,
    /// A [`Function`] or a [`Reduction`].
    pub function: u8,
    /// The number of the type that a cast reads, or that indices are written as.
    pub other: u8,
    pub rank: u8,
    /// Bit `i` says that operand `i` holds the bits of a value, and not an address.
    pub immediates: u32,
    pub count: u32,
    pub extra: u32,
    pub operands: [u64; 4],
    pub dims: [u32; MAX_RANK],
    pub strides: [[i32; MAX_RANK]; 4],
}

const _: () = assert!(size_of::<Command>() == 168 && size_of::<Command>() * BATCH + 8 <= 4096);

impl Command {
    pub fn new(kind: Kind, count: u32) -> Self {
        Self { kind: kind as u8, count, ..Self::default() }
    }

    pub fn kind(&self) -> Kind {
        Kind::ALL[usize::from(self.kind)]
    }

    /// The threads that it can keep busy.
    pub fn threads(&self) -> u64 {
        let count = u64::from(self.count);
        match self.kind() {
            Kind::Vector => count.div_ceil(4),
            Kind::Reduce => count * u64::from(self.extra),
            Kind::Softmax | Kind::CrossEntropy => count * 32,
            _ => count,
        }
    }
}

/// The CUDA source of the kernels for one of the [`KERNEL_TYPES`].
pub(crate) fn source(dtype: DType) -> String {
    let mut source = format!(
        "#define TYPE {}\n#define MAX_RANK {MAX_RANK}\n#define BATCH {BATCH}\n",
        dtype.number()
    );
    use DType::*;
    for dtype in [Bool, I8, I16, I32, I64, U8, U16, U32, U64, F16, BF16, F32, F64] {
        let _ = writeln!(source, "#define Type_{dtype:?} {}", dtype.number());
    }
    Kind::declare(&mut source);
    Function::declare(&mut source);
    Reduction::declare(&mut source);
    source + include_str!("kernels/elements.cu") + include_str!("kernels/commands.cu")
}
