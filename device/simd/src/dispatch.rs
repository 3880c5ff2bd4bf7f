//! Finds the processor's instruction sets and enters code compiled for them.

use std::fmt;
use std::sync::LazyLock;

#[cfg(target_arch = "x86_64")]
use pulp::x86::{V3, V4};

/// A set of vector instructions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InstructionSet {
    /// What the build targets. On AArch64 that includes NEON.
    Baseline,
    /// AVX2 and FMA.
    Avx2,
    /// Those, and the F, BW, CD, DQ and VL parts of AVX-512.
    Avx512,
}

/// An instruction set that this processor has. Holding one is the proof.
#[derive(Clone, Copy)]
pub struct Simd(Token);

#[derive(Clone, Copy)]
enum Token {
    Baseline,
    #[cfg(target_arch = "x86_64")]
    Avx2(V3),
    #[cfg(target_arch = "x86_64")]
    Avx512(V4),
}

/// Runs `work` compiled for the best instruction set; see [`Simd::run`].
#[inline(always)]
pub fn vectorize<R>(work: impl FnOnce() -> R) -> R {
    Simd::best().run(work)
}

impl Simd {
    /// The widest instruction set present. It costs two loads.
    #[inline]
    pub fn best() -> Self {
        static BEST: LazyLock<Simd> =
            LazyLock::new(|| Simd::available().last().unwrap_or(Simd(Token::Baseline)));
        *BEST
    }

    /// Every instruction set present, narrowest first.
    pub fn available() -> impl Iterator<Item = Self> {
        let tokens = [
            Some(Token::Baseline),
            #[cfg(target_arch = "x86_64")]
            V3::try_new().map(Token::Avx2),
            #[cfg(target_arch = "x86_64")]
            V4::try_new().map(Token::Avx512),
        ];
        tokens.into_iter().flatten().map(Self)
    }

    /// Which it is, for code that is written for each.
    #[inline]
    pub fn instruction_set(self) -> InstructionSet {
        match self.0 {
            Token::Baseline => InstructionSet::Baseline,
            #[cfg(target_arch = "x86_64")]
            Token::Avx2(_) => InstructionSet::Avx2,
            #[cfg(target_arch = "x86_64")]
            Token::Avx512(_) => InstructionSet::Avx512,
        }
    }

    /// `avx512`, `avx2`, `neon` or `scalar`.
    pub fn name(self) -> &'static str {
        match self.instruction_set() {
            InstructionSet::Baseline if cfg!(target_arch = "aarch64") => "neon",
            InstructionSet::Baseline => "scalar",
            InstructionSet::Avx2 => "avx2",
            InstructionSet::Avx512 => "avx512",
        }
    }

    /// Runs `work` compiled for this instruction set, so that its loops auto-vectorise.
    ///
    /// Only inlined code gains: mark the closure, and the functions that its loops call,
    /// `#[inline(always)]`.
    #[inline(always)]
    pub fn run<R>(self, work: impl FnOnce() -> R) -> R {
        match self.0 {
            Token::Baseline => work(),
            #[cfg(target_arch = "x86_64")]
            Token::Avx2(token) => token.vectorize(work),
            #[cfg(target_arch = "x86_64")]
            Token::Avx512(token) => token.vectorize(work),
        }
    }
}

impl PartialEq for Simd {
    fn eq(&self, other: &Self) -> bool {
        self.instruction_set() == other.instruction_set()
    }
}

impl Eq for Simd {}

impl fmt::Debug for Simd {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}
