//! What an op or a function takes and gives.

mod parse;

use rondel_status::{Result, ensure};
use rondel_tensor::DType;

use crate::{Attr, Attrs};

/// The inputs, outputs and attributes of an op or a function.
///
/// It parses from one line, which is also how it prints:
///
/// ```text
/// ConcatV2(values: N*T, axis: Tidx) -> (output: T) { N: int, T: type, Tidx: type = int32 }
/// stateful Assign(ref: ref T, value: T) -> (output_ref: ref T) { T: type, validate_shape: bool = true }
/// ```
///
/// An argument's type is an element type (`float32`), a `type` attribute or a `list(type)`
/// attribute; `N*` repeats it by an `int` attribute. The kinds of attribute are `string`, `int`,
/// `float`, `bool`, `type`, `shape`, `tensor`, `func` and `list(kind)`. Defaults look like
/// `'SAME'`, `-1`, `1e-4`, `true`, `int32` and `[1, 1]`; a shape's is `[2, -1]`, or `?` for an
/// unknown rank. Outputs must bear TensorFlow's names, since function bodies refer to them.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Signature {
    /// The name of the op or function.
    pub name: String,
    /// The inputs, each of which stands for any number of tensors.
    pub inputs: Vec<Arg>,
    /// The outputs, likewise.
    pub outputs: Vec<Arg>,
    /// The attributes.
    pub attrs: Vec<AttrSpec>,
    /// Whether running it has an effect, or may give another result for the same inputs. The
    /// optimiser leaves such nodes alone, and their kernels are shared by node name.
    pub stateful: bool,
}

/// An input or output of a [`Signature`].
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Arg {
    /// The name.
    pub name: String,
    /// Where the element type comes from.
    pub dtype: ArgType,
    /// The `int` attribute that says how often it repeats.
    pub count: Option<String>,
    /// Whether it is a reference to a variable, not a value.
    pub is_ref: bool,
}

/// Where the element type of an [`Arg`] comes from.
#[derive(Clone, Debug, PartialEq)]
pub enum ArgType {
    /// It is always this one.
    Fixed(DType),
    /// From the `type` attribute of this name.
    Attr(String),
    /// From the `list(type)` attribute of this name, with a tensor for each item.
    List(String),
}

/// An attribute of a [`Signature`].
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct AttrSpec {
    /// The name.
    pub name: String,
    /// The kind of the value, or of each item of a list.
    pub kind: AttrKind,
    /// Whether the value is a list.
    pub is_list: bool,
    /// The value for a node that gives none.
    pub default: Option<Attr>,
}

/// The kinds of attribute.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum AttrKind {
    String,
    Int,
    Float,
    Bool,
    Type,
    Shape,
    Tensor,
    Function,
}

impl Signature {
    /// The most tensors that one argument may stand for.
    pub const MAX_COUNT: usize = 1 << 20;

    /// A stateless signature with no inputs, outputs or attributes.
    pub fn new(name: impl Into<String>) -> Self {
        Self { name: name.into(), ..Self::default() }
    }

    /// Gives each attribute that `attrs` lacks its default, if it has one.
    pub fn fill_defaults(&self, attrs: &mut Attrs) {
        for spec in &self.attrs {
            if let (None, Some(default)) = (attrs.raw(&spec.name), &spec.default) {
                attrs.set(&spec.name, default.clone());
            }
        }
    }

    /// Gives each type and count that `attrs` lacks the value that inputs of these types imply.
    pub fn infer(&self, attrs: &mut Attrs, inputs: &[DType]) {
        let mut rest = inputs;
        for (position, arg) in self.inputs.iter().enumerate() {
            // One argument of unknown length takes what the later ones leave.
            let later = || {
                self.inputs[position + 1..]
                    .iter()
                    .map(|arg| arg.len(attrs).ok())
                    .sum::<Option<usize>>()
            };
            let len = arg.len(attrs).ok().or_else(|| rest.len().checked_sub(later()?));
            let Some((types, remainder)) = len.and_then(|len| rest.split_at_checked(len)) else {
                return;
            };
            rest = remainder;
            let mut imply = |name: &str, value: &dyn Fn() -> Attr| {
                if attrs.raw(name).is_none() {
                    attrs.set(name, value());
                }
            };
            match (&arg.dtype, types) {
                (ArgType::List(name), _) => imply(name, &|| types.to_vec().into()),
                (ArgType::Attr(name), [first, ..]) => imply(name, &|| (*first).into()),
                _ => {}
            }
            if let Some(count) = &arg.count {
                imply(count, &|| types.len().into());
            }
        }
    }
}

impl Arg {
    /// An argument that is one value.
    pub fn new(name: impl Into<String>, dtype: ArgType) -> Self {
        Self { name: name.into(), dtype, count: None, is_ref: false }
    }

    /// How many tensors it stands for in a node with these attributes.
    pub fn len(&self, attrs: &Attrs) -> Result<usize> {
        let len = match (&self.dtype, &self.count) {
            (ArgType::List(list), _) => attrs.get::<Vec<DType>>(list)?.len(),
            (_, Some(count)) => attrs.get(count)?,
            (_, None) => 1,
        };
        let limit = Signature::MAX_COUNT;
        ensure!(
            len <= limit,
            InvalidArgument,
            "'{}' has {len} tensors, beyond the limit of {limit}",
            self.name
        );
        Ok(len)
    }

    /// Appends the types of its tensors in a node with these attributes.
    pub fn extend_types(&self, attrs: &Attrs, types: &mut impl Extend<DType>) -> Result<()> {
        let len = self.len(attrs)?;
        match &self.dtype {
            ArgType::List(list) => types.extend(attrs.get::<Vec<DType>>(list)?),
            ArgType::Fixed(dtype) => types.extend(std::iter::repeat_n(*dtype, len)),
            ArgType::Attr(_) if len == 0 => {}
            ArgType::Attr(name) => {
                types.extend(std::iter::repeat_n(attrs.get::<DType>(name)?, len));
            }
        }
        Ok(())
    }
}

impl AttrSpec {
    /// An attribute with no default, of a kind that is written as in a signature: `int`,
    /// `list(type)`.
    pub fn new(name: impl Into<String>, kind: &str) -> Result<Self> {
        let item = kind.strip_prefix("list(").and_then(|rest| rest.strip_suffix(')'));
        Ok(Self {
            name: name.into(),
            kind: parse::kind(item.unwrap_or(kind))?,
            is_list: item.is_some(),
            default: None,
        })
    }
}
