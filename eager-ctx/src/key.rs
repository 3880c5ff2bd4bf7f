//! What decides which kernel or program a call needs.

use std::hash::{BuildHasher, Hash, Hasher};

use foldhash::fast::FixedState;
use rondel_graph::{Attr, Attrs};
use rondel_tensor::DType;

#[derive(Clone, Copy, PartialEq)]
pub(crate) struct InputType {
    pub dtype: DType,
    /// The ordinal of its device.
    pub device: usize,
}

/// The key of a call, borrowed from its caller.
#[derive(Clone, Copy)]
pub(crate) struct KeyRef<'a> {
    /// The name of an op or a function.
    pub op: &'a str,
    pub attrs: &'a Attrs,
    /// The ordinal of the device that runs it.
    pub device: usize,
    pub inputs: &'a [InputType],
}

/// A [`KeyRef`] that owns its parts.
pub(crate) struct Key {
    op: String,
    attrs: Attrs,
    device: usize,
    inputs: Vec<InputType>,
}

impl KeyRef<'_> {
    /// A hash of the parts that are quick to hash.
    #[inline(always)]
    pub fn hash(self) -> u64 {
        let mut hasher = FixedState::default().build_hasher();
        hasher.write(self.op.as_bytes());
        hasher.write_usize(self.device);
        for input in self.inputs {
            input.dtype.hash(&mut hasher);
        }
        for (_, attr) in self.attrs.iter() {
            match attr {
                Attr::Int(value) => value.hash(&mut hasher),
                Attr::Float(value) => value.to_bits().hash(&mut hasher),
                Attr::String(bytes) => bytes.hash(&mut hasher),
                _ => {}
            }
        }
        hasher.finish()
    }

    #[inline(always)]
    pub fn equals(self, key: &Key) -> bool {
        self.op == key.op
            && self.device == key.device
            && self.inputs.len() == key.inputs.len()
            && self.inputs.iter().zip(&key.inputs).all(|(ours, theirs)| ours == theirs)
            && (self.attrs.is_empty() && key.attrs.is_empty() || *self.attrs == key.attrs)
    }

    pub fn into_owned(self) -> Key {
        let Self { op, attrs, device, inputs } = self;
        Key { op: op.into(), attrs: attrs.clone(), device, inputs: inputs.into() }
    }
}
