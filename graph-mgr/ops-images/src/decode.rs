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
                let (format, decoder) = open(contents(context)?)?;
                ensure!(
                    format == ImageFormat::Jpeg,
                    InvalidArgument,
                    "it is a {format:?} file, not a JPEG"
                );
                let (width, height) = decoder.dimensions();
                let shape =
                    [height as usize, width as usize, decoder.color_type().channel_count().into()];
                args::size_vector(context, dtype, &shape)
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

fn open(bytes: &[u8]) -> Result<(ImageFormat, impl ImageDecoder)> {
    let unknown = || {
        status!(
            InvalidArgument,
            "{} starts no JPEG, PNG, GIF, BMP or WebP file",
            quoted(&bytes[..bytes.len().min(12)])
        )
    };
    let format =
        image::guess_format(bytes).ok().filter(ImageFormat::reading_enabled).ok_or_else(unknown)?;
    let mut reader = ImageReader::with_format(Cursor::new(bytes), format);
    reader.limits(limits());
    Ok((format, reader.into_decoder().map_err(failed)?))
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
    /// By how much a JPEG is shrunk.
    ratio: usize,
}

impl Request {
    fn new(spec: &KernelSpec) -> Result<Self> {
        let channels = spec.attr("channels").unwrap_or(3);
        ensure!([0, 1, 3, 4].contains(&channels), InvalidArgument, "channels must be 0, 1, 3 or 4");
        let ratio = spec.attr("ratio").unwrap_or(1);
        ensure!([1, 2, 4, 8].contains(&ratio), InvalidArgument, "ratio must be 1, 2, 4 or 8");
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
        Ok(Self { channels, dtype, animation, ratio })
    }

    fn decode(&self, context: &Context) -> Result<Tensor> {
        let bytes = contents(context)?;
        let (format, decoder) = open(bytes)?;
        let (width, height) = decoder.dimensions();
        let own = if format == ImageFormat::Gif {
            3
        } else {
            decoder.color_type().channel_count().into()
        };
        let channels = if self.channels == 0 { own } else { self.channels };
        let frame_len = (width as usize * height as usize).saturating_mul(channels.max(own));
        let check_room = |frames: usize| {
            ensure!(
                frame_len.saturating_mul(frames) <= MAX_VALUES,
                ResourceExhausted,
                "{}",
                too_large().message()
            );
            values::check_room(context, frame_len * frames, 1)
        };
        check_room(1)?;

        let mut frames = Vec::new();
        match animation(format, bytes).map_err(failed)? {
            None => frames.push(DynamicImage::from_decoder(decoder).map_err(failed)?),
            Some(all) => {
                for frame in
                    all.take(if self.animation == Animation::FirstFrame { 1 } else { usize::MAX })
                {
                    frames.push(frame.map_err(failed)?.into_buffer().into());
                    check_room(frames.len())?;
                }
            }
        }
        let mut shape = Shape::from([height as usize, width as usize, channels]);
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
        let mut pixels = self.convert(context, frames, shape, format)?;
        if format == ImageFormat::Jpeg && self.ratio > 1 {
            pixels = shrink(context, &pixels, self.ratio)?;
        }
        if let Some(window) = context.inputs().nth(1) {
            pixels = crop(context, pixels, window)?;
        }
        Ok(pixels)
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

/// The mean of each square of `ratio` pixels.
fn shrink(context: &Context, pixels: &Tensor, ratio: usize) -> Result<Tensor> {
    let [height, width, channels] = args::dims(pixels, "the image")?;
    let shape = [height.div_ceil(ratio), width.div_ceil(ratio), channels];
    let mut sums = vec![[0u32; 2]; shape.iter().product()];
    for (at, &level) in pixels.as_slice::<u8>()?.iter().enumerate() {
        let [y, x] = [at / channels / width, at / channels % width].map(|it| it / ratio);
        let [sum, count] = &mut sums[(y * shape[1] + x) * channels + at % channels];
        *sum += u32::from(level);
        *count += 1;
    }
    let means = sums.iter().map(|[sum, count]| ((sum + count / 2) / count) as u8);
    values::tensor(context, shape, &Vec::from_iter(means))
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
