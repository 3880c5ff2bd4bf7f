//! Signatures from and to their one-line form.

use std::fmt;
use std::str::FromStr;

use rondel_status::{Result, ResultExt, Status, ensure, status};
use rondel_tensor::PartialShape;

use super::{Arg, ArgType, AttrKind, AttrSpec, Signature};
use crate::Attr;

const KINDS: [(&str, AttrKind); 8] = [
    ("string", AttrKind::String),
    ("int", AttrKind::Int),
    ("float", AttrKind::Float),
    ("bool", AttrKind::Bool),
    ("type", AttrKind::Type),
    ("shape", AttrKind::Shape),
    ("tensor", AttrKind::Tensor),
    ("func", AttrKind::Function),
];

pub(super) fn kind(text: &str) -> Result<AttrKind> {
    KINDS
        .iter()
        .find(|row| row.0 == text)
        .map(|row| row.1)
        .ok_or_else(|| unexpected("a kind of attribute", text))
}

impl FromStr for Signature {
    type Err = Status;

    fn from_str(text: &str) -> Result<Self> {
        signature(text.trim()).context(|| format!("the signature {text:?}"))
    }
}

fn signature(text: &str) -> Result<Signature> {
    let (head, attrs) = text.split_at(text.find('{').unwrap_or(text.len()));
    let attrs = if attrs.is_empty() { Vec::new() } else { items(attrs, '{', '}')? };
    let attrs: Vec<_> = attrs.into_iter().map(attr_spec).collect::<Result<_>>()?;
    let (head, outputs) = head.split_once("->").unwrap_or((head, "()"));
    let (name, inputs) = head.split_at(head.find('(').unwrap_or(head.len()));
    let plain_name = name.strip_prefix("stateful ");
    let args = |list| {
        items(list, '(', ')')?.into_iter().map(|text| arg(text, &attrs)).collect::<Result<_>>()
    };
    let inputs = args(inputs)?;
    let outputs = args(outputs)?;
    Ok(Signature {
        name: plain_name.unwrap_or(name).trim().into(),
        inputs,
        outputs,
        attrs,
        stateful: plain_name.is_some(),
    })
}

/// The items between `open` and `close`, cut at commas that stand outside brackets and quotes.
fn items(text: &str, open: char, close: char) -> Result<Vec<&str>> {
    let inner = text.trim().strip_prefix(open).and_then(|rest| rest.strip_suffix(close));
    let inner = inner.ok_or_else(|| unexpected(format_args!("{open}...{close}"), text))?;
    let mut depth = 0;
    let mut quoted = false;
    let separates = |c| {
        match c {
            '\'' => quoted = !quoted,
            '[' if !quoted => depth += 1,
            ']' if !quoted => depth -= 1,
            _ => {}
        }
        c == ',' && depth == 0 && !quoted
    };
    Ok(inner.split(separates).map(str::trim).filter(|item| !item.is_empty()).collect())
}

fn named(text: &str) -> Result<(&str, &str)> {
    text.split_once(':')
        .map(|(name, rest)| (name.trim(), rest.trim()))
        .ok_or_else(|| unexpected("name: type", text))
}

fn arg(text: &str, attrs: &[AttrSpec]) -> Result<Arg> {
    let (name, rest) = named(text)?;
    let referent = rest.strip_prefix("ref ");
    let rest = referent.unwrap_or(rest);
    let (count, dtype) = rest
        .split_once('*')
        .map_or((None, rest), |(count, dtype)| (Some(count.trim()), dtype.trim()));
    let find = |name: &str, kind| attrs.iter().find(|spec| spec.name == name && spec.kind == kind);
    if let Some(count) = count {
        ensure!(
            find(count, AttrKind::Int).is_some(),
            InvalidArgument,
            "'{count}' is not an int attribute"
        );
    }
    let dtype = match find(dtype, AttrKind::Type) {
        Some(spec) if spec.is_list => ArgType::List(dtype.into()),
        Some(_) => ArgType::Attr(dtype.into()),
        None => ArgType::Fixed(dtype.parse()?),
    };
    Ok(Arg { name: name.into(), dtype, count: count.map(Into::into), is_ref: referent.is_some() })
}

fn attr_spec(text: &str) -> Result<AttrSpec> {
    let (name, rest) = named(text)?;
    let (kind, default) =
        rest.split_once('=').map_or((rest, None), |(kind, default)| (kind, Some(default.trim())));
    let mut spec = AttrSpec::new(name, kind.trim())?;
    spec.default = match default {
        Some(list) if spec.is_list => Some(Attr::List(
            items(list, '[', ']')?
                .into_iter()
                .map(|item| value(item, spec.kind))
                .collect::<Result<_>>()?,
        )),
        Some(text) => Some(value(text, spec.kind)?),
        None => None,
    };
    Ok(spec)
}

fn value(text: &str, kind: AttrKind) -> Result<Attr> {
    let value = match kind {
        AttrKind::String => {
            text.strip_prefix('\'').and_then(|rest| rest.strip_suffix('\'')).map(Attr::from)
        }
        AttrKind::Int => text.parse().ok().map(Attr::Int),
        AttrKind::Float => text.parse().ok().map(Attr::Float),
        AttrKind::Bool => text.parse().ok().map(Attr::Bool),
        AttrKind::Type => text.parse().ok().map(Attr::Type),
        AttrKind::Shape if text == "?" => Some(PartialShape::UNKNOWN.into()),
        AttrKind::Shape => {
            let dims: Option<Vec<i64>> =
                items(text, '[', ']')?.iter().map(|dim| dim.parse().ok()).collect();
            dims.map(|dims| PartialShape::from_signed(&dims).into())
        }
        AttrKind::Tensor | AttrKind::Function => None,
    };
    value.ok_or_else(|| unexpected(format_args!("a default of the kind {kind}"), text))
}

fn unexpected(wanted: impl fmt::Display, text: &str) -> Status {
    status!(InvalidArgument, "expected {wanted}, but found {text:?}")
}

fn joined<T>(items: &[T], show: impl Fn(&T) -> String) -> String {
    items.iter().map(show).collect::<Vec<_>>().join(", ")
}

fn show_value(value: &Attr) -> String {
    match value {
        Attr::String(bytes) => format!("'{}'", String::from_utf8_lossy(bytes)),
        Attr::Shape(shape) => {
            shape.dims().map_or("?".into(), |_| shape.to_string().replace('?', "-1"))
        }
        Attr::List(items) => format!("[{}]", joined(items, show_value)),
        _ => value.to_string(),
    }
}

impl fmt::Display for Signature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let stateful = if self.stateful { "stateful " } else { "" };
        write!(f, "{stateful}{}({})", self.name, joined(&self.inputs, Arg::to_string))?;
        if !self.outputs.is_empty() {
            write!(f, " -> ({})", joined(&self.outputs, Arg::to_string))?;
        }
        if !self.attrs.is_empty() {
            write!(f, " {{ {} }}", joined(&self.attrs, AttrSpec::to_string))?;
        }
        Ok(())
    }
}

impl fmt::Display for Arg {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.name, if self.is_ref { "ref " } else { "" })?;
        if let Some(count) = &self.count {
            write!(f, "{count}*")?;
        }
        match &self.dtype {
            ArgType::Fixed(dtype) => write!(f, "{dtype}"),
            ArgType::Attr(name) | ArgType::List(name) => f.write_str(name),
        }
    }
}

impl fmt::Display for AttrSpec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (open, close) = if self.is_list { ("list(", ")") } else { ("", "") };
        write!(f, "{}: {open}{}{close}", self.name, self.kind)?;
        self.default.as_ref().map_or(Ok(()), |default| write!(f, " = {}", show_value(default)))
    }
}

impl fmt::Display for AttrKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(KINDS.iter().find(|row| row.1 == *self).map_or("", |row| row.0))
    }
}
