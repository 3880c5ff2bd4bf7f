//! The string ops that savers and assertions use.

use regex_lite::Regex;

use crate::debug::show;
use crate::support::copy::{blank, expand};
use crate::support::prelude::*;
use crate::support::strings::{MAX_TEXT_BYTES, scalar};

pub(crate) fn define(ops: &mut Registry) {
    ops.define(
        "StringJoin(inputs: N*string) -> (output: string) { N: int, separator: string = '' }",
        |spec| {
            let separator = spec.attr::<&[u8]>("separator")?.to_vec();
            single(move |context| concatenate(context, &separator))
        },
    );
    ops.define(
        "ShardedFilename(basename: string, shard: int32, num_shards: int32) -> (filename: string)",
        |_| {
            single(|context| {
                let shard: i32 = context.input(1).item()?;
                let count: i32 = context.input(2).item()?;
                Ok(Tensor::string(
                    [scalar(context.input(0))?, format!("-{shard:05}-of-{count:05}").as_bytes()]
                        .concat(),
                ))
            })
        },
    );
    ops.define(
        "StaticRegexFullMatch(input: string) -> (output: bool) { pattern: string }",
        |spec| {
            let pattern: &str = spec.attr("pattern")?;
            let regex = Regex::new(&format!("^(?:{pattern})$"));
            let regex = regex.map_err(|error| {
                status!(InvalidArgument, "the pattern {pattern:?} is invalid: {error}")
            })?;
            single(move |context| {
                let mut output = context.allocate(DType::Bool, context.input(0).shape())?;
                for (matches, text) in
                    output.as_mut_slice()?.iter_mut().zip(context.input(0).as_strings()?)
                {
                    *matches = regex.is_match(&String::from_utf8_lossy(text));
                }
                Ok(output)
            })
        },
    );
    let attrs = "{ T: list(type), template: string = '%s', placeholder: string = '%s', summarize: int = 3 }";
    ops.define(&format!("StringFormat(inputs: T) -> (output: string) {attrs}"), |spec| {
        let parts: Vec<String> = spec
            .attr::<&str>("template")?
            .split(spec.attr::<&str>("placeholder")?)
            .map(Into::into)
            .collect();
        let fits = parts.len() == spec.node().input_types().len() + 1;
        ensure!(fits, InvalidArgument, "the template needs a placeholder for each input");
        single(move |context| {
            let text = context
                .inputs()
                .zip(&parts[1..])
                .fold(parts[0].clone(), |text, (x, part)| text + &show(x) + part);
            ensure!(
                text.len() <= MAX_TEXT_BYTES,
                ResourceExhausted,
                "the text exceeds {MAX_TEXT_BYTES} bytes"
            );
            Ok(Tensor::string(text))
        })
    });
}

/// Joins all inputs element by element, with broadcasting.
pub(crate) fn concatenate(context: &Context, separator: &[u8]) -> Result<Tensor> {
    let shape = context
        .inputs()
        .try_fold(Shape::SCALAR, |shape, input| args::broadcast(&shape, input.dims()))?;
    let inputs: Vec<Tensor> =
        context.inputs().map(|input| expand(context, input, &shape)).collect::<Result<_>>()?;
    let bytes: usize =
        inputs.iter().map(|input| input.byte_len() + input.len() * separator.len()).sum();
    ensure!(
        bytes <= MAX_TEXT_BYTES,
        ResourceExhausted,
        "{bytes} bytes of text exceed the limit of {MAX_TEXT_BYTES}"
    );
    let mut output = blank(context, DType::String, shape)?;
    let inputs = inputs.iter().map(Tensor::as_strings);
    let inputs: Vec<_> = inputs.collect::<Result<_>>()?;
    for (at, joined) in output.as_mut_strings()?.iter_mut().enumerate() {
        *joined = inputs.iter().map(|input| &*input[at]).collect::<Vec<_>>().join(separator).into();
    }
    Ok(output)
}
