//! Strings that hold bytes: those of numbers, compressed ones, and serialised tensors.

use std::io::Read;

use flate2::read::{MultiGzDecoder, ZlibDecoder};
use rondel_ops::support::prelude::*;
use rondel_ops::support::strings::{self, MAX_TEXT_BYTES};

pub fn define(ops: &mut Registry) {
    for signature in [
        "DecodeRaw(bytes: string) -> (output: out_type) { out_type: type, \
         little_endian: bool = true }",
        "DecodePaddedRaw(input_bytes: string, fixed_length: int32) -> (output: out_type) \
         { out_type: type, little_endian: bool = true }",
    ] {
        ops.define(signature, |spec| {
            let dtype: DType = spec.attr("out_type")?;
            let is_swapped = spec.attr::<bool>("little_endian")? != cfg!(target_endian = "little");
            single(move |context| decode_raw(context, dtype, is_swapped))
        });
    }
    ops.define(
        "DecodeCompressed(bytes: string) -> (output: string) { compression_type: string = '' }",
        |spec| {
            let reader: for<'a> fn(&'a [u8]) -> Box<dyn Read + 'a> = match spec
                .attr("compression_type")?
            {
                "" => |bytes| Box::new(bytes),
                "ZLIB" => |bytes| Box::new(ZlibDecoder::new(bytes)),
                "GZIP" => |bytes| Box::new(MultiGzDecoder::new(bytes)),
                other => {
                    bail!(InvalidArgument, "the compression must be ZLIB or GZIP, not {other:?}")
                }
            };
            single(move |context| {
                strings::map(context.input(0), |bytes, out| {
                    let read = reader(bytes).take(MAX_TEXT_BYTES as u64 + 1).read_to_end(out);
                    read.map(drop)
                        .map_err(|error| status!(DataLoss, "cannot decompress a string: {error}"))
                })
            })
        },
    );
    ops.define("SerializeTensor(tensor: T) -> (serialized: string) { T: type }", |_| {
        single(|context| rondel_formats::encode_tensor(context.input(0)).map(Tensor::string))
    });
    ops.define(
        "ParseTensor(serialized: string) -> (output: out_type) { out_type: type }",
        |spec| {
            let dtype: DType = spec.attr("out_type")?;
            single(move |context| {
                args::expect_shape(context.input(0), "the input", &[])?;
                let tensor = rondel_formats::decode_tensor(strings::scalar(context.input(0))?)
                    .map_err(|error| {
                        status!(InvalidArgument, "it is no serialised tensor: {}", error.message())
                    })?;
                ensure!(
                    tensor.dtype() == dtype,
                    InvalidArgument,
                    "it holds {}, not {dtype}",
                    tensor.dtype()
                );
                Ok(tensor)
            })
        },
    );
}

/// With a second input, each string is cut or padded to that length.
fn decode_raw(context: &Context, dtype: DType, is_swapped: bool) -> Result<Tensor> {
    let input = context.input(0);
    let strings = input.as_strings()?;
    let size = dtype.size().ok_or_else(|| status!(Unimplemented, "{dtype} has no raw form"))?;
    let len = match context.inputs().nth(1) {
        Some(len) => args::size(len, "fixed_length")?,
        None => strings.first().map_or(0, |first| first.len()),
    };
    let is_padded = context.input_count() > 1;
    ensure!(len > 0 || !is_padded, InvalidArgument, "fixed_length must be positive");
    ensure!(len % size == 0, InvalidArgument, "{len} bytes are no whole number of {dtype}s");
    let mut output = context.zeros(dtype, args::joined(&[input.dims(), &[len / size]])?)?;
    let bytes = output.as_bytes_mut()?;
    for (index, string) in strings.iter().enumerate() {
        let own = string.len();
        ensure!(
            own == len || is_padded,
            InvalidArgument,
            "string {index} has {own} bytes, but the first has {len}"
        );
        bytes[index * len..][..own.min(len)].copy_from_slice(&string[..own.min(len)]);
    }
    if dtype == DType::Bool {
        bytes.iter_mut().for_each(|byte| *byte = u8::from(*byte != 0));
    } else if is_swapped {
        bytes.chunks_exact_mut(dtype.part().size().unwrap_or(1)).for_each(<[u8]>::reverse);
    }
    Ok(output)
}
