//! Ops that change or measure each string by itself.

use base64::Engine;
use base64::alphabet::URL_SAFE;
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use rondel_ops::support::copy::expand;
use rondel_ops::support::prelude::*;
use rondel_ops::support::strings::{self, Strings, quoted};

pub fn define(ops: &mut Registry) {
    ops.define(
        "StringLower(input: string) -> (output: string) { encoding: string = '' }",
        |spec| change_case(spec, u8::to_ascii_lowercase, str::to_lowercase),
    );
    ops.define(
        "StringUpper(input: string) -> (output: string) { encoding: string = '' }",
        |spec| change_case(spec, u8::to_ascii_uppercase, str::to_uppercase),
    );
    ops.define("StringStrip(input: string) -> (output: string)", |_| {
        each(|string, out| {
            let end = string.iter().rposition(|byte| !is_space(byte)).map_or(0, |last| last + 1);
            out.extend(string[..end].iter().skip_while(|byte| is_space(byte)));
            Ok(())
        })
    });
    ops.define(
        "StringLength(input: string) -> (output: int32) { unit: string = 'BYTE' }",
        |spec| {
            let unit = Unit::of(spec)?;
            single(move |context| {
                let input = context.input(0);
                let length =
                    |string: &[u8]| string.iter().filter(|&&it| unit.starts_at(it)).count();
                let lengths =
                    Vec::from_iter(input.as_strings()?.iter().map(|it| length(it) as i32));
                values::tensor(context, input.shape(), &lengths)
            })
        },
    );
    ops.define(
        "Substr(input: string, pos: T, len: T) -> (output: string) { T: type, \
         unit: string = 'BYTE' }",
        |spec| {
            let unit = Unit::of(spec)?;
            single(move |context| substrings(context, unit))
        },
    );
    ops.define("EncodeBase64(input: string) -> (output: string) { pad: bool = false }", |spec| {
        let config = GeneralPurposeConfig::new().with_encode_padding(spec.attr("pad")?);
        let engine = GeneralPurpose::new(&URL_SAFE, config);
        each(move |string, out| {
            out.extend(engine.encode(string).bytes());
            Ok(())
        })
    });
    ops.define("DecodeBase64(input: string) -> (output: string)", |_| {
        let config = GeneralPurposeConfig::new()
            .with_decode_padding_mode(DecodePaddingMode::Indifferent)
            .with_decode_allow_trailing_bits(true);
        let engine = GeneralPurpose::new(&URL_SAFE, config);
        each(move |string, out| {
            engine.decode_vec(string, out).map_err(|error| {
                status!(InvalidArgument, "{} is not web-safe base 64: {error}", quoted(string))
            })
        })
    });
}

pub fn each(convert: impl Fn(&[u8], &mut Vec<u8>) -> Result<()> + Send + Sync + 'static) -> Made {
    single(move |context| strings::map(context.input(0), &convert))
}

/// Unlike Rust's, this counts the vertical tab.
pub fn is_space(byte: &u8) -> bool {
    matches!(byte, b' ' | b'\t'..=b'\r')
}

fn change_case(
    spec: &KernelSpec,
    ascii: impl Fn(&u8) -> u8 + Send + Sync + 'static,
    unicode: fn(&str) -> String,
) -> Made {
    let encoding: &str = spec.attr("encoding")?;
    let is_unicode = encoding == "utf-8";
    ensure!(
        is_unicode || encoding.is_empty(),
        InvalidArgument,
        "the encoding must be \"utf-8\" or empty, not {encoding:?}"
    );
    each(move |string, out| {
        if is_unicode && !string.is_ascii() {
            out.extend(unicode(&String::from_utf8_lossy(string)).bytes());
        } else {
            out.extend(string.iter().map(&ascii));
        }
        Ok(())
    })
}

#[derive(Clone, Copy)]
enum Unit {
    Byte,
    Character,
}

impl Unit {
    fn of(spec: &KernelSpec) -> Result<Self> {
        match spec.attr("unit")? {
            "BYTE" => Ok(Self::Byte),
            "UTF8_CHAR" => Ok(Self::Character),
            other => bail!(InvalidArgument, "the unit must be BYTE or UTF8_CHAR, not {other:?}"),
        }
    }

    fn starts_at(self, byte: u8) -> bool {
        matches!(self, Self::Byte) || byte & 0xc0 != 0x80
    }
}

fn substrings(context: &Context, unit: Unit) -> Result<Tensor> {
    args::expect_shape(context.input(2), "len", context.input(1).dims())?;
    let shape = args::broadcast(context.input(0).dims(), context.input(1).dims())?;
    let [strings, positions, lengths] =
        [0, 1, 2].map(|input| expand(context, context.input(input), &shape));
    let positions = values::read::<i64>(context, &positions?)?;
    let lengths = values::read::<i64>(context, &lengths?)?;
    let mut output = Strings::default();
    let mut starts = Vec::new();
    for ((string, position), length) in strings?.as_strings()?.iter().zip(positions).zip(lengths) {
        starts.clear();
        starts.extend((0..string.len()).filter(|&at| at == 0 || unit.starts_at(string[at])));
        let count = starts.len();
        starts.push(string.len());
        let first = if position < 0 { position + count as i64 } else { position } as usize;
        ensure!(first <= count, InvalidArgument, "pos {position} is outside {}", quoted(string));
        let length = match unit {
            Unit::Byte => length as usize,
            Unit::Character => length.max(0) as usize,
        };
        output.push(&string[starts[first]..starts[first.saturating_add(length).min(count)]])?;
    }
    output.into_tensor(shape)
}
