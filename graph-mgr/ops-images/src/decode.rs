//! From the bytes of a file to pixels. As in TensorFlow, the content tells the format, whichever op
//! is asked.

use std::io::Cursor;

use image::codecs::gif::GifDecoder;
use image::codecs::webp::WebPDecoder;
use image::{
    AnimationDecoder, DynamicImage, Frames, ImageDecoder, ImageError, ImageFormat, ImageReader,
    Limits,
};
use rondel_ops::support::copy::narrow;
use rondel_ops::support::prelude::*;
use rondel_ops::support::strings::{self, quoted};

use crate::jpeg;

/// The most values in a decoded file: pixels times channels, over all its frames.
const MAX_VALUES: usize = 1 << 29;

pub fn define(ops: &mut Registry) {
    for signature in [
        "DecodeImage(contents: string) -> (image: dtype) { channels: int = 0, \
             dtype: type = uint8, expand_animations: bool = true }",
        "DecodeJpeg(contents: string) -> (image: uint8) { channels: int = 0, \
             ratio: int = 1, fancy_upscaling: bool = true, \
             try_recover_truncated: bool = false, acceptable_fraction: float = 1, \
             dct_method: string = '' }",
        "DecodeAndCropJpeg(contents: string, crop_window: int32) -> (image: uint8) \
             { channels: int = 0, ratio: int = 1, fancy_upscaling: bool = true, \
             try_recover_truncated: bool = false, acceptable_fraction: float = 1, \
             dct_method: string = '' }",
        "DecodePng(contents: string) -> (image: dtype) { channels: int = 0, \
             dtype: type = uint8 }",
        "DecodeGif(contents: string) -> (image: uint8)",
        "DecodeBmp(contents: string) -> (image: uint8) { channels: int = 0 }",
        "DecodeWebP(contents: string) -> (image: dtype) { channels: int = 0, \
             dtype: type = uint8 }",
    ] {
        ops.define(signature, |spec| {
            let request = Request::new(spec)?;
            single(move |context| request.decode(context))
        });
    }
    ops.define(
        "ExtractJpegShape(contents: string) -> (image_shape: output_type) \
         { output_type: type = int32 }",
        |spec| {
            let dtype = spec.attr("output_type")?;
            single(move |context| {
                args::size_vector(context, dtype, &jpeg::shape(contents(context)?)?)
            })
        },
    );
}

fn contents<'a>(context: &'a Context) -> Result<&'a [u8]> {
    args::expect_shape(context.input(0), "the contents", &[])?;
    strings::scalar(context.input(0))
}

pub fn failed(error: ImageError) -> Status {
    match error {
        ImageError::Limits(_) => too_large(),
        _ => status!(InvalidArgument, "the image is not valid: {error}"),
    }
}

fn too_large() -> Status {
    status!(ResourceExhausted, "the image exceeds the limit of {MAX_VALUES} values")
}

fn limits() -> Limits {
    let mut limits = Limits::default();
    limits.max_alloc = Some(2 * MAX_VALUES as u64);
    limits
}

fn format_of(bytes: &[u8]) -> Result<ImageFormat> {
    let is_known = |format: &ImageFormat| format.reading_enabled() || *format == ImageFormat::Jpeg;
    image::guess_format(bytes).ok().filter(is_known).ok_or_else(|| {
        let start = quoted(&bytes[..bytes.len().min(12)]);
        status!(InvalidArgument, "{start} starts no JPEG, PNG, GIF, BMP or WebP file")
    })
}

/// Fails unless there is room for so many values as the product of `sizes`.
fn check_room(context: &Context, sizes: &[usize]) -> Result<()> {
    let count = sizes.iter().copied().fold(1, usize::saturating_mul);
    if count > MAX_VALUES {
        return Err(too_large());
    }
    values::check_room(context, count, 1)
}

/// When the result has an axis for frames.
#[derive(Clone, Copy, PartialEq)]
enum Animation {
    Always,
    IfFormatHasIt,
    FirstFrame,
    Refused,
}

struct Request {
    /// 0 takes the file's.
    channels: usize,
    dtype: DType,
    animation: Animation,
    jpeg: jpeg::Decoding,
}

impl Request {
    fn new(spec: &KernelSpec) -> Result<Self> {
        let channels = spec.attr("channels").unwrap_or(3);
        ensure!([0, 1, 3, 4].contains(&channels), InvalidArgument, "channels must be 0, 1, 3 or 4");
        let dtype = spec.node().output_types()[0];
        if ![DType::U8, DType::U16, DType::F32].contains(&dtype) {
            return Err(spec.unsupported(dtype));
        }
        let animation = match spec.node().op() {
            "DecodeGif" | "DecodeWebP" => Animation::Always,
            "DecodeImage" if spec.attr("expand_animations")? => Animation::IfFormatHasIt,
            "DecodeImage" => Animation::FirstFrame,
            _ => Animation::Refused,
        };
        Ok(Self { channels, dtype, animation, jpeg: jpeg::Decoding::new(spec)? })
    }

    fn decode(&self, context: &Context) -> Result<Tensor> {
        let bytes = contents(context)?;
        let format = format_of(bytes)?;
        let frames = self.frames(context, format, bytes)?;
        let Some(first) = frames.first() else { bail!(InvalidArgument, "the file has no frames") };
        let channels = match self.channels {
            0 if format == ImageFormat::Gif => 3,
            0 => first.color().channel_count().into(),
            wanted => wanted,
        };
        let mut shape = Shape::from([first.height() as usize, first.width() as usize, channels]);
        let may_move = matches!(format, ImageFormat::Gif | ImageFormat::WebP);
        if self.animation == Animation::Always
            || self.animation == Animation::IfFormatHasIt && may_move
        {
            shape.insert(0, frames.len());
        } else {
            let count = frames.len();
            ensure!(
                count == 1,
                InvalidArgument,
                "the file has {count} frames; use DecodeGif or DecodeImage"
            );
        }
        let pixels = self.convert(context, frames, shape, format)?;
        match context.inputs().nth(1) {
            Some(window) if format == ImageFormat::Jpeg => crop(context, pixels, window),
            Some(_) => bail!(InvalidArgument, "it is a {format:?} file, not a JPEG"),
            None => Ok(pixels),
        }
    }

    /// The size that the header declares is checked before any pixel is decoded.
    fn frames(
        &self,
        context: &Context,
        format: ImageFormat,
        bytes: &[u8],
    ) -> Result<Vec<DynamicImage>> {
        if format == ImageFormat::Jpeg {
            let [height, width, own] = jpeg::shape(bytes)?;
            check_room(context, &[height, width, own.max(self.channels)])?;
            return Ok(vec![self.jpeg.decode(bytes, self.channels)?]);
        }
        let mut reader = ImageReader::with_format(Cursor::new(bytes), format);
        reader.limits(limits());
        let decoder = reader.into_decoder().map_err(failed)?;
        let (width, height) = decoder.dimensions();
        let channels = self.channels.max(decoder.color_type().channel_count().into());
        let check_frames =
            |count| check_room(context, &[count, height as usize, width as usize, channels]);
        check_frames(1)?;

        let Some(all) = animation(format, bytes).map_err(failed)? else {
            return Ok(vec![DynamicImage::from_decoder(decoder).map_err(failed)?]);
        };
        let wanted = if self.animation == Animation::FirstFrame { 1 } else { usize::MAX };
        let mut frames = Vec::new();
        for frame in all.take(wanted) {
            frames.push(frame.map_err(failed)?.into_buffer().into());
            check_frames(frames.len())?;
        }
        Ok(frames)
    }

    fn convert(
        &self,
        context: &Context,
        frames: Vec<DynamicImage>,
        shape: Shape,
        format: ImageFormat,
    ) -> Result<Tensor> {
        let channels = shape[shape.rank() - 1];
        if self.dtype == DType::U8
            && let [only] = &frames[..]
            && only.color().bytes_per_pixel() as usize == channels
            && only.color().channel_count() as usize == channels
        {
            return values::tensor(context, shape, only.as_bytes());
        }
        let mut levels = Vec::new();
        for frame in frames {
            let is_deep = frame.color().bytes_per_pixel() > frame.color().channel_count();
            for pixel in frame.into_rgba16().pixels() {
                let [red, green, blue, alpha] = pixel.0;
                let grey = || grey([red, green, blue], is_deep, format);
                match channels {
                    1 => levels.push(grey()),
                    2 => levels.extend([grey(), alpha]),
                    _ => levels.extend(&pixel.0[..channels]),
                }
            }
        }
        let levels = levels.into_iter();
        match self.dtype {
            DType::U8 => {
                values::tensor(context, shape, &Vec::from_iter(levels.map(|it| (it >> 8) as u8)))
            }
            DType::F32 => values::tensor(
                context,
                shape,
                &Vec::from_iter(levels.map(|it| f32::from(it) / 65535.0)),
            ),
            // TensorFlow stretches only a PNG's levels to the full range.
            _ if format == ImageFormat::Png => {
                values::tensor(context, shape, &Vec::from_iter(levels))
            }
            _ => values::tensor(context, shape, &Vec::from_iter(levels.map(|it| it & 0xff00))),
        }
    }
}

/// The frames of a file whose format can have several.
fn animation(format: ImageFormat, bytes: &[u8]) -> Result<Option<Frames<'_>>, ImageError> {
    Ok(match format {
        ImageFormat::Gif => {
            let mut decoder = GifDecoder::new(Cursor::new(bytes))?;
            decoder.set_limits(limits())?;
            Some(decoder.into_frames())
        }
        ImageFormat::WebP => {
            let decoder = WebPDecoder::new(Cursor::new(bytes))?;
            decoder.has_animation().then(|| decoder.into_frames())
        }
        _ => None,
    })
}

/// Luma by Rec. 601, of 16 bits. libpng rounds that of 8 bits down.
fn grey(rgb: [u16; 3], is_deep: bool, format: ImageFormat) -> u16 {
    let weighted = |shift: u32| {
        rgb.iter()
            .zip([9797, 19234, 3737])
            .map(|(&level, weight)| u32::from(level >> shift) * weight)
            .sum::<u32>()
    };
    let half = 1 << 14;
    match format {
        _ if is_deep => ((weighted(0) + half) >> 15) as u16,
        ImageFormat::Png => (weighted(8) >> 15) as u16 * 257,
        _ => ((weighted(8) + half) >> 15) as u16 * 257,
    }
}

fn crop(context: &Context, mut pixels: Tensor, window: &Tensor) -> Result<Tensor> {
    let window = args::per_axis(window, "crop_window", 4)?;
    for axis in 0..2 {
        let [start, len] = [window[axis], window[axis + 2]];
        let fits = start >= 0 && len > 0 && start + len <= pixels.dims()[axis] as i64;
        ensure!(fits, InvalidArgument, "the window {window:?} does not lie inside the image");
        pixels = narrow(context, &pixels, axis, start as usize, len as usize)?;
    }
    Ok(pixels)
}
