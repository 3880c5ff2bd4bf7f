//! The attributes of nodes.

use std::fmt;

use rondel_status::{Result, Status, status};
use rondel_tensor::{DType, PartialShape, Shape, Tensor};

/// The value of an attribute.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Attr {
    /// Bytes, which are usually text.
    String(Vec<u8>),
    Int(i64),
    Float(f32),
    Bool(bool),
    Type(DType),
    Shape(PartialShape),
    Tensor(Tensor),
    Function(FunctionRef),
    /// Values of one kind. An empty list is of every kind.
    List(Vec<Attr>),
    /// In a function's body: the value of the caller's attribute of this name.
    Placeholder(String),
    /// A value that could not be read, such as a tensor of a foreign type. Only using it is an
    /// error.
    Invalid(Status),
}

/// A function of the library, with values for its attributes.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct FunctionRef {
    /// The function's name.
    pub name: String,
    /// What the placeholders in its body stand for.
    pub attrs: Attrs,
}

/// Attributes by name, in the order of their names.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Attrs(Vec<(Box<str>, Attr)>);

impl Attrs {
    /// No attributes.
    pub const fn new() -> Self {
        Self(Vec::new())
    }

    /// Sets an attribute, replacing an earlier value.
    pub fn set(&mut self, name: &str, value: impl Into<Attr>) {
        match self.position(name) {
            Ok(index) => self.0[index].1 = value.into(),
            Err(index) => {
                self.0.reserve_exact(1); // Graphs hold millions of these, most with one entry.
                self.0.insert(index, (name.into(), value.into()));
            }
        }
    }

    /// [`set`](Self::set), for chaining.
    #[must_use]
    pub fn with(mut self, name: &str, value: impl Into<Attr>) -> Self {
        self.set(name, value);
        self
    }

    /// Removes an attribute and returns its value.
    pub fn remove(&mut self, name: &str) -> Option<Attr> {
        self.position(name).ok().map(|index| self.0.remove(index).1)
    }

    /// An attribute of any kind, if present.
    pub fn raw(&self, name: &str) -> Option<&Attr> {
        self.position(name).ok().map(|index| &self.0[index].1)
    }

    /// An attribute as `T`. The error names an attribute that is missing, of another kind or out of
    /// `T`'s range.
    pub fn get<'a, T: FromAttr<'a>>(&'a self, name: &str) -> Result<T> {
        self.optional(name)?
            .ok_or_else(|| status!(InvalidArgument, "the attribute '{name}' is missing"))
    }

    /// An attribute as `T`, or `None` if it is missing.
    pub fn optional<'a, T: FromAttr<'a>>(&'a self, name: &str) -> Result<Option<T>> {
        let Some(attr) = self.raw(name) else { return Ok(None) };
        T::from_attr(attr).map(Some).ok_or_else(|| match attr {
            Attr::Invalid(cause) => cause.clone().context(format_args!("the attribute '{name}'")),
            _ => status!(
                InvalidArgument,
                "the attribute '{name}' should be {}, but is {attr}",
                T::expected()
            ),
        })
    }

    /// The names and values.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&str, &Attr)> {
        self.0.iter().map(|(name, value)| (&**name, value))
    }

    /// Whether there are no attributes.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    fn position(&self, name: &str) -> Result<usize, usize> {
        self.0.binary_search_by(|(key, _)| (**key).cmp(name))
    }
}

/// Of two attributes with one name, the later stays, as in a protobuf map.
impl<N: Into<Box<str>>> FromIterator<(N, Attr)> for Attrs {
    fn from_iter<I: IntoIterator<Item = (N, Attr)>>(attrs: I) -> Self {
        let mut attrs: Vec<(Box<str>, Attr)> =
            attrs.into_iter().map(|(name, value)| (name.into(), value)).collect();
        attrs.reverse();
        attrs.sort_by(|a, b| a.0.cmp(&b.0));
        attrs.dedup_by(|a, b| a.0 == b.0);
        attrs.shrink_to_fit();
        Self(attrs)
    }
}

/// A type that [`Attrs::get`] can return.
pub trait FromAttr<'a>: Sized {
    /// The value, if `attr` is of the right kind and in range.
    fn from_attr(attr: &'a Attr) -> Option<Self>;

    /// The kind, for errors: "an integer".
    fn expected() -> String;
}

macro_rules! from_attr {
    ($($type:ty, $expected:literal, $pattern:pat => $value:expr;)*) => {$(
        impl<'a> FromAttr<'a> for $type {
            fn from_attr(attr: &'a Attr) -> Option<Self> {
                if let $pattern = attr { $value } else { None }
            }

            fn expected() -> String {
                $expected.into()
            }
        }
    )*};
}

from_attr! {
    &'a [u8], "a string", Attr::String(bytes) => Some(bytes);
    &'a str, "text", Attr::String(bytes) => str::from_utf8(bytes).ok();
    String, "text", Attr::String(bytes) => String::from_utf8(bytes.clone()).ok();
    i64, "an integer", Attr::Int(value) => Some(*value);
    i32, "a 32-bit integer", Attr::Int(value) => (*value).try_into().ok();
    usize, "a non-negative integer", Attr::Int(value) => (*value).try_into().ok();
    f32, "a float", Attr::Float(value) => Some(*value);
    bool, "a boolean", Attr::Bool(value) => Some(*value);
    DType, "a type", Attr::Type(dtype) => Some(*dtype);
    PartialShape, "a shape", Attr::Shape(shape) => Some(shape.clone());
    Shape, "a fully known shape", Attr::Shape(shape) => shape.to_shape();
    Tensor, "a tensor", Attr::Tensor(tensor) => Some(tensor.clone());
    &'a FunctionRef, "a function", Attr::Function(function) => Some(function);
}

impl<'a, T: FromAttr<'a>> FromAttr<'a> for Vec<T> {
    fn from_attr(attr: &'a Attr) -> Option<Self> {
        if let Attr::List(items) = attr { items.iter().map(T::from_attr).collect() } else { None }
    }

    fn expected() -> String {
        format!("a list, each item {}", T::expected())
    }
}

macro_rules! into_attr {
    ($($type:ty => $variant:ident),*) => {$(
        impl From<$type> for Attr {
            fn from(value: $type) -> Self {
                Self::$variant(value.into())
            }
        }
    )*};
}

into_attr!(&str => String, String => String, i64 => Int, i32 => Int, f32 => Float, bool => Bool, DType => Type);
into_attr!(PartialShape => Shape, Shape => Shape, Tensor => Tensor, FunctionRef => Function);

impl From<usize> for Attr {
    fn from(value: usize) -> Self {
        Self::Int(value.try_into().unwrap_or(i64::MAX))
    }
}

impl<T: Into<Attr>> From<Vec<T>> for Attr {
    fn from(items: Vec<T>) -> Self {
        Self::List(items.into_iter().map(Into::into).collect())
    }
}

impl From<&str> for FunctionRef {
    fn from(name: &str) -> Self {
        Self { name: name.into(), attrs: Attrs::new() }
    }
}

impl fmt::Display for Attr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::String(bytes) => write!(f, "{:?}", String::from_utf8_lossy(bytes)),
            Self::Int(value) => write!(f, "{value}"),
            Self::Float(value) => write!(f, "{value:?}"),
            Self::Bool(value) => write!(f, "{value}"),
            Self::Type(dtype) => write!(f, "{dtype}"),
            Self::Shape(shape) => write!(f, "{shape}"),
            Self::Tensor(tensor) => write!(f, "{tensor}"),
            Self::Function(function) => write!(f, "@{}", function.name),
            Self::List(items) => {
                write!(f, "[{}]", items.iter().map(Attr::to_string).collect::<Vec<_>>().join(", "))
            }
            Self::Placeholder(name) => write!(f, "${name}"),
            Self::Invalid(cause) => write!(f, "<{}>", cause.message()),
        }
    }
}
