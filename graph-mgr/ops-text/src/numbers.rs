//! Numbers to and from text.

use rondel_ops::support::prelude::*;
use rondel_ops::support::strings::{self, Parsed, Strings, quoted};

/// The largest width and precision. A float has no more digits than this.
const MAX_DIGITS: usize = 1100;

pub fn define(ops: &mut Registry) {
    ops.define(
        "StringToNumber(string_tensor: string) -> (output: out_type) \
         { out_type: type = float32 }",
        |spec| match spec.attr("out_type")? {
            DType::F32 => single(|context| parse::<f32>(context)),
            DType::F64 => single(|context| parse::<f64>(context)),
            DType::I32 => single(|context| parse::<i32>(context)),
            DType::I64 => single(|context| parse::<i64>(context)),
            DType::U32 => single(|context| parse::<u32>(context)),
            DType::U64 => single(|context| parse::<u64>(context)),
            other => Err(spec.unsupported(other)),
        },
    );
    ops.define(
        "AsString(input: T) -> (output: string) { T: type, precision: int = -1, \
         scientific: bool = false, shortest: bool = false, width: int = -1, \
         fill: string = '' }",
        |spec| {
            let format = Format::new(spec)?;
            single(move |context| format.apply(context))
        },
    );
}

fn parse<T: Parsed>(context: &Context) -> Result<Tensor> {
    let input = context.input(0);
    let mut output = context.allocate(T::DTYPE, input.shape())?;
    for (number, string) in output.as_mut_slice::<T>()?.iter_mut().zip(input.as_strings()?) {
        *number = strings::parse(string)
            .ok_or_else(|| status!(InvalidArgument, "{} is no {}", quoted(string), T::DTYPE))?;
    }
    Ok(output)
}

/// A conversion of C's `printf`.
struct Format {
    notation: Notation,
    precision: usize,
    width: usize,
    flag: Option<u8>,
}

#[derive(Clone, Copy, PartialEq)]
enum Notation {
    Fixed,
    Scientific,
    Shortest,
}

impl Format {
    fn new(spec: &KernelSpec) -> Result<Self> {
        let dtype: DType = spec.attr("T")?;
        let notation = match (spec.attr("scientific")?, spec.attr("shortest")?) {
            (false, false) => Notation::Fixed,
            (true, false) => Notation::Scientific,
            (false, true) => Notation::Shortest,
            _ => bail!(InvalidArgument, "scientific and shortest rule each other out"),
        };
        let precision = spec.attr::<usize>("precision").ok();
        ensure!(
            dtype.part().is_float() || notation == Notation::Fixed && precision.is_none(),
            InvalidArgument,
            "{dtype} has neither a precision nor a notation"
        );
        let flag = match spec.attr::<&[u8]>("fill")? {
            [] => None,
            &[flag @ (b' ' | b'+' | b'-' | b'0' | b'#')] => Some(flag),
            other => bail!(InvalidArgument, "the fill {} is none of ' +-0#'", quoted(other)),
        };
        let precision = precision.unwrap_or(6);
        let width = spec.attr("width").unwrap_or(0);
        ensure!(
            width.max(precision) <= MAX_DIGITS,
            InvalidArgument,
            "the width or the precision exceeds the limit of {MAX_DIGITS}"
        );
        Ok(Self { notation, precision, width, flag })
    }

    fn apply(&self, context: &Context) -> Result<Tensor> {
        let input = context.input(0);
        let mut texts = Strings::default();
        match input.dtype() {
            DType::String => {
                input.as_strings()?.iter().try_for_each(|string| texts.push(self.pad(string)))?;
            }
            DType::Bool => {
                input
                    .as_slice::<bool>()?
                    .iter()
                    .try_for_each(|flag| texts.push(flag.to_string()))?;
            }
            DType::U64 => {
                for value in input.as_slice::<u64>()? {
                    texts.push(self.signed("", &value.to_string()))?;
                }
            }
            dtype if dtype.is_integer() => {
                for value in values::read::<i64>(context, input)? {
                    let sign =
                        if dtype.to_string().starts_with('u') { "" } else { self.sign(value < 0) };
                    texts.push(self.signed(sign, &value.unsigned_abs().to_string()))?;
                }
            }
            dtype if dtype.is_complex() => {
                for &[real, imaginary] in values::read(context, &input.parts()?)?.as_chunks().0 {
                    let parts = [&b"("[..], &self.float(real), b",", &self.float(imaginary), b")"];
                    texts.push(parts.concat())?;
                }
            }
            _ => values::read(context, input)?
                .iter()
                .try_for_each(|&it| texts.push(self.float(it)))?,
        }
        texts.into_tensor(input.shape())
    }

    fn float(&self, value: f64) -> Vec<u8> {
        let sign = self.sign(value.is_sign_negative());
        let value = value.abs();
        if !value.is_finite() {
            return self
                .pad(format!("{sign}{}", if value.is_nan() { "nan" } else { "inf" }).as_bytes());
        }
        let split = |decimals: usize| {
            let text = format!("{value:.decimals$e}");
            let (digits, exponent) = text.split_once('e').expect("it was asked for");
            (digits.to_owned(), exponent.parse::<i32>().ok())
        };
        let (mut digits, exponent) = match self.notation {
            Notation::Fixed => (format!("{value:.0$}", self.precision), None),
            Notation::Scientific => split(self.precision),
            Notation::Shortest => match split(self.precision.max(1) - 1) {
                (_, Some(power)) if (-4..self.precision.max(1) as i32).contains(&power) => {
                    let decimals = (self.precision.max(1) as i32 - 1 - power) as usize;
                    (format!("{value:.decimals$}"), None)
                }
                scientific => scientific,
            },
        };
        match (self.flag == Some(b'#'), digits.contains('.')) {
            (true, false) => digits.push('.'),
            (false, true) if self.notation == Notation::Shortest => {
                digits.truncate(digits.trim_end_matches('0').trim_end_matches('.').len());
            }
            _ => {}
        }
        digits.extend(exponent.map(|exponent| format!("e{exponent:+03}")));
        self.signed(sign, &digits)
    }

    fn sign(&self, is_negative: bool) -> &'static str {
        match self.flag {
            _ if is_negative => "-",
            Some(b'+') => "+",
            Some(b' ') => " ",
            _ => "",
        }
    }

    fn signed(&self, sign: &str, digits: &str) -> Vec<u8> {
        let width = if self.flag == Some(b'0') { self.width.saturating_sub(sign.len()) } else { 0 };
        self.pad(format!("{sign}{digits:0>width$}").as_bytes())
    }

    fn pad(&self, text: &[u8]) -> Vec<u8> {
        let spaces = vec![b' '; self.width.saturating_sub(text.len())];
        if self.flag == Some(b'-') { [text, &spaces].concat() } else { [&spaces, text].concat() }
    }
}
