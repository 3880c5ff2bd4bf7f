//! How a tensor is laid out.
//!
//! A tensor is two words, so that it moves in registers: a host scalar with its type, or a pointer
//! to a [`Body`]. A host scalar of an [`Element`](crate::Element) type never has a body.

use std::any::Any;
use std::sync::{Arc, OnceLock};

use rondel_status::Result;
// It has no weak references, so finding that it is unique takes a plain load, and dropping it one
// atomic operation.
pub(crate) use triomphe::Arc as Counted;

use crate::{Allocator, Block, DType, Shape};

/// An element of a string tensor.
pub type ByteString = Arc<[u8]>;

/// The most bytes that a body holds in itself, with no buffer from an allocator.
pub(crate) const INLINE_BYTES: usize = 64;

/// Memory that the host cannot read, such as a GPU's. The device that made it downcasts it to its
/// own type.
pub trait DeviceBuffer: Any + Send + Sync {
    /// The full name of the device that holds it.
    fn device(&self) -> &str;
}

macro_rules! repr {
    ($($dtype:ident),*) => {
        /// A scalar's element is in the first bytes of its word, and the rest are zero. A variant
        /// for each type, not a field, keeps this a pair of words.
        #[derive(Clone)]
        pub(crate) enum Repr {
            $($dtype(u64),)*
            Body(Counted<Body>),
        }

        impl Repr {
            /// `None` unless `dtype` is plain.
            #[inline]
            pub fn scalar(dtype: DType, word: u64) -> Option<Self> {
                match dtype {
                    $(DType::$dtype => Some(Self::$dtype(word)),)*
                    _ => None,
                }
            }

            #[inline]
            pub fn dtype(&self) -> DType {
                match self {
                    $(Self::$dtype(_) => DType::$dtype,)*
                    Self::Body(body) => body.dtype,
                }
            }

            /// The word of a scalar of this type.
            #[inline]
            pub fn word_of(&self, dtype: DType) -> Option<u64> {
                match (self, dtype) {
                    $((Self::$dtype(word), DType::$dtype) => Some(*word),)*
                    _ => None,
                }
            }

            #[inline]
            pub fn parts(&self) -> Parts<&u64, &Counted<Body>> {
                match self {
                    $(Self::$dtype(word))|* => Parts::Scalar(word),
                    Self::Body(body) => Parts::Body(body),
                }
            }

            #[inline]
            pub fn parts_mut(&mut self) -> Parts<&mut u64, &mut Counted<Body>> {
                match self {
                    $(Self::$dtype(word))|* => Parts::Scalar(word),
                    Self::Body(body) => Parts::Body(body),
                }
            }
        }
    };
}

repr!(Bool, I8, I16, I32, I64, U8, U16, U32, U64, F16, BF16, F32, F64);

pub(crate) enum Parts<S, B> {
    Scalar(S),
    Body(B),
}

#[derive(Clone)]
pub(crate) struct Body {
    pub dtype: DType,
    pub len: usize,
    pub shape: Shape,
    pub storage: Storage,
}

#[derive(Clone)]
pub(crate) enum Storage {
    Inline([u64; INLINE_BYTES / 8]),
    Host { buffer: Counted<HostBuffer>, offset: usize },
    Strings(Arc<Vec<ByteString>>),
    Object(Arc<dyn Any + Send + Sync>),
    Device { buffer: Arc<dyn DeviceBuffer>, offset: usize },
}

pub(crate) struct HostBuffer {
    pub block: Block,
    pub allocator: Option<Arc<dyn Allocator>>,
    pub attachment: OnceLock<Box<dyn Any + Send + Sync>>,
}

impl Storage {
    /// Room for `bytes` bytes: zeros without an allocator, and any contents with one.
    #[inline]
    pub fn allocate(bytes: usize, allocator: Option<&Arc<dyn Allocator>>) -> Result<Self> {
        if bytes <= INLINE_BYTES {
            Ok(Self::Inline([0; _]))
        } else {
            Self::on_heap(bytes, allocator)
        }
    }

    fn on_heap(bytes: usize, allocator: Option<&Arc<dyn Allocator>>) -> Result<Self> {
        let block = allocator
            .map_or_else(|| Block::zeroed(bytes), |allocator| allocator.allocate(bytes))?;
        let buffer =
            HostBuffer { block, allocator: allocator.cloned(), attachment: OnceLock::new() };
        Ok(Self::Host { buffer: Counted::new(buffer), offset: 0 })
    }

    /// Whether no other body shares the elements.
    #[inline]
    pub fn is_unique(&self) -> bool {
        1 == match self {
            Self::Inline(_) => 1,
            Self::Host { buffer, .. } => Counted::count(buffer),
            Self::Strings(strings) => Arc::strong_count(strings),
            Self::Object(object) => Arc::strong_count(object),
            Self::Device { buffer, .. } => Arc::strong_count(buffer),
        }
    }

    /// The bytes from the first element on, if the host can read them.
    #[inline]
    pub fn bytes(&self) -> Option<&[u8]> {
        match self {
            Self::Inline(words) => Some(bytemuck::bytes_of(words)),
            Self::Host { buffer, offset } => Some(&buffer.block[*offset..]),
            _ => None,
        }
    }

    /// The first `len` bytes, which are copied first if they are shared. The host must be able to
    /// read them.
    #[inline]
    pub fn bytes_mut(&mut self, len: usize) -> Result<&mut [u8]> {
        if !self.is_unique() {
            self.unshare(len)?;
        }
        Ok(match self {
            Self::Inline(words) => &mut bytemuck::bytes_of_mut(words)[..len],
            Self::Host { buffer, offset } => {
                let buffer = Counted::get_mut(buffer).expect("no other owner");
                buffer.attachment.take();
                &mut buffer.block[*offset..][..len]
            }
            _ => unreachable!("the caller has checked"),
        })
    }

    #[cold]
    fn unshare(&mut self, len: usize) -> Result<()> {
        if let Self::Host { buffer, offset } = self {
            let mut copy = Self::allocate(len, buffer.allocator.as_ref())?;
            copy.bytes_mut(len)?.copy_from_slice(&buffer.block[*offset..][..len]);
            *self = copy;
        }
        Ok(())
    }
}

impl Drop for HostBuffer {
    fn drop(&mut self) {
        if let Some(allocator) = &self.allocator {
            allocator.release(std::mem::take(&mut self.block));
        }
    }
}
