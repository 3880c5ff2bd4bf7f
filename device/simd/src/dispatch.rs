//! Finds the processor's instruction sets and enters code compiled for them.

use std::fmt;
use std::sync::LazyLock;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Level {
    /// What the build targets. On AArch64 that includes NEON.
    Baseline,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    #[cfg(target_arch = "x86_64")]
    Avx512,
}

/// An instruction set that this processor has. Holding one is the proof.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Simd(Level);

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
            LazyLock::new(|| Simd::available().last().unwrap_or(Simd(Level::Baseline)));
        *BEST
    }

    /// Every instruction set present, narrowest first.
    pub fn available() -> impl Iterator<Item = Self> {
        let levels = [
            Some(Level::Baseline),
            #[cfg(target_arch = "x86_64")]
            x86::has_avx2().then_some(Level::Avx2),
            #[cfg(target_arch = "x86_64")]
            x86::has_avx512().then_some(Level::Avx512),
        ];
        levels.into_iter().flatten().map(Self)
    }

    /// `avx512`, `avx2`, `neon` or `scalar`.
    pub fn name(self) -> &'static str {
        match self.0 {
            Level::Baseline if cfg!(target_arch = "aarch64") => "neon",
            Level::Baseline => "scalar",
            #[cfg(target_arch = "x86_64")]
            Level::Avx2 => "avx2",
            #[cfg(target_arch = "x86_64")]
            Level::Avx512 => "avx512",
        }
    }

    /// Runs `work` compiled for this instruction set, so that its loops auto-vectorise.
    ///
    /// Only inlined code gains: mark the closure, and the functions that its loops call,
    /// `#[inline(always)]`.
    #[inline(always)]
    pub fn run<R>(self, work: impl FnOnce() -> R) -> R {
        match self.0 {
            Level::Baseline => work(),
            // SAFETY: only `available` makes this level, after detecting every feature that the
            // function enables.
            #[cfg(target_arch = "x86_64")]
            Level::Avx2 => unsafe { x86::with_avx2(work) },
            // SAFETY: as above.
            #[cfg(target_arch = "x86_64")]
            Level::Avx512 => unsafe { x86::with_avx512(work) },
        }
    }
}

impl fmt::Debug for Simd {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    /// Detection and code generation take their features from one list, so they cannot disagree.
    macro_rules! level {
        ($has:ident, $with:ident, $($feature:tt),*) => {
            pub fn $has() -> bool {
                $(is_x86_feature_detected!($feature))&&*
            }

            #[inline]
            $(#[target_feature(enable = $feature)])*
            pub fn $with<R>(work: impl FnOnce() -> R) -> R {
                work()
            }
        };
    }

    level!(has_avx2, with_avx2, "avx2", "fma", "f16c");
    level!(
        has_avx512,
        with_avx512,
        "avx512f",
        "avx512bw",
        "avx512dq",
        "avx512vl",
        "avx2",
        "fma",
        "f16c"
    );
}
