//! JPEG files, by a port of libjpeg-turbo. TensorFlow decodes with that library's fast transform,
//! whose levels are up to ten away from those of any exact decoder.

use image::{DynamicImage, GrayImage, RgbImage};
use libjpeg_turbo_rs::{
    DctMethod, DecodeLimits, Decoder, Encoder, PixelFormat, ScalingFactor, Subsampling,
};
use rondel_ops::support::prelude::*;

/// The most scans of a progressive file, each of which may visit every pixel.
const MAX_SCANS: usize = 1 << 10;

pub fn define(ops: &mut Registry) {
    ops.define(
        "EncodeJpeg(image: uint8) -> (contents: string) { format: string = '', \
         quality: int = 95, progressive: bool = false, optimize_size: bool = false, \
         chroma_downsampling: bool = true, density_unit: string = 'in', x_density: int = 300, \
         y_density: int = 300, xmp_metadata: string = '' }",
        |spec| {
            let encoding = Encoding::new(spec);
            let quality = spec.attr("quality")?;
            single(move |context| encoding.encode(context.input(0), quality))
        },
    );
    ops.define(
        "EncodeJpegVariableQuality(images: uint8, quality: int32) -> (contents: string)",
        |spec| {
            let encoding = Encoding::new(spec);
            single(move |context| {
                encoding.encode(context.input(0), values::scalar(context, 1, "quality")?)
            })
        },
    );
}

fn invalid(cause: impl std::fmt::Display) -> Status {
    status!(InvalidArgument, "the JPEG file is not valid: {cause}")
}

fn limits() -> DecodeLimits {
    DecodeLimits { max_scans: MAX_SCANS, ..DecodeLimits::default() }
}

/// The height, the width and the channels that a file declares.
pub fn shape(bytes: &[u8]) -> Result<[usize; 3]> {
    let decoder = Decoder::new_header_only(bytes, limits()).map_err(invalid)?;
    let header = decoder.header();
    Ok([header.height.into(), header.width.into(), header.components.len()])
}

pub struct Decoding {
    scale: ScalingFactor,
    method: DctMethod,
    interpolates_chroma: bool,
}

impl Decoding {
    /// An op without the attributes has their defaults.
    pub fn new(spec: &KernelSpec) -> Result<Self> {
        let ratio = u32::try_from(spec.attr::<i64>("ratio").unwrap_or(1)).ok();
        let scale = ratio.and_then(|ratio| ScalingFactor::try_new(1, ratio).ok());
        Ok(Self {
            scale: scale.ok_or_else(|| status!(InvalidArgument, "ratio must be 1, 2, 4 or 8"))?,
            method: match spec.attr("dct_method").unwrap_or("") {
                "" | "INTEGER_FAST" => DctMethod::IsFast,
                "INTEGER_ACCURATE" => DctMethod::IsLow,
                other => bail!(InvalidArgument, "there is no dct_method {other:?}"),
            },
            interpolates_chroma: spec.attr("fancy_upscaling").unwrap_or(true),
        })
    }

    /// The pixels are grey if the file is or `channels` is 1, and otherwise RGB.
    pub fn decode(&self, bytes: &[u8], channels: usize) -> Result<DynamicImage> {
        let mut decoder = Decoder::new_with_limits(bytes, limits()).map_err(invalid)?;
        let format = match (decoder.header().components.len(), channels) {
            (4, _) => PixelFormat::Cmyk,
            (1, _) | (_, 1) => PixelFormat::Grayscale,
            _ => PixelFormat::Rgb,
        };
        decoder.set_output_format(format);
        decoder.set_scale(self.scale);
        decoder.set_dct_method(self.method);
        decoder.set_fast_upsample(!self.interpolates_chroma);
        let image = decoder.decode_image().map_err(invalid)?;
        let [width, height] = [image.width as u32, image.height as u32];
        let image = match image.pixel_format {
            PixelFormat::Grayscale => {
                GrayImage::from_raw(width, height, image.data).map(Into::into)
            }
            PixelFormat::Cmyk => {
                RgbImage::from_raw(width, height, of_inks(&image.data)).map(Into::into)
            }
            _ => RgbImage::from_raw(width, height, image.data).map(Into::into),
        };
        image.ok_or_else(|| invalid("it has too few pixels"))
    }
}

/// RGB from CMYK as Adobe stores it, in which 0 is full ink.
fn of_inks(cmyk: &[u8]) -> Vec<u8> {
    let pixel = |&[cyan, magenta, yellow, black]: &[u8; 4]| {
        [cyan, magenta, yellow].map(|level| (u16::from(level) * u16::from(black) / 255) as u8)
    };
    cmyk.as_chunks().0.iter().flat_map(pixel).collect()
}

struct Encoding {
    is_progressive: bool,
    is_optimised: bool,
    halves_chroma: bool,
    /// JFIF's number for the unit, and the pixels to that unit across and down.
    density: (u8, [u16; 2]),
    xmp: Vec<u8>,
}

impl Encoding {
    fn new(spec: &KernelSpec) -> Self {
        let unit = if spec.attr("density_unit") == Ok("cm") { 2 } else { 1 };
        let density =
            ["x_density", "y_density"].map(|name| spec.attr(name).unwrap_or(300i64) as u16);
        Self {
            is_progressive: spec.attr("progressive").unwrap_or(false),
            is_optimised: spec.attr("optimize_size").unwrap_or(false),
            halves_chroma: spec.attr("chroma_downsampling").unwrap_or(true),
            density: (unit, density),
            xmp: spec.attr::<&[u8]>("xmp_metadata").unwrap_or_default().into(),
        }
    }

    fn encode(&self, image: &Tensor, quality: i64) -> Result<Tensor> {
        ensure!((0..=100).contains(&quality), InvalidArgument, "the quality must be from 0 to 100");
        let [height, width, channels] = args::dims(image, "the image")?;
        let (format, subsampling) = match channels {
            1 => (PixelFormat::Grayscale, Subsampling::S444),
            3 if self.halves_chroma => (PixelFormat::Rgb, Subsampling::S420),
            3 => (PixelFormat::Rgb, Subsampling::S444),
            _ => bail!(InvalidArgument, "a JPEG file has 1 or 3 channels, not {channels}"),
        };
        let (unit, [across, down]) = self.density;
        let mut encoder = Encoder::new(image.as_bytes()?, width, height, format)
            .quality(quality.max(1) as u8)
            .force_baseline(true)
            .subsampling(subsampling)
            .progressive(self.is_progressive)
            .optimize_huffman(self.is_optimised)
            .density(unit, across, down);
        if !self.xmp.is_empty() {
            encoder = encoder.xmp_data(&self.xmp);
        }
        let file = encoder.encode();
        file.map(Tensor::string)
            .map_err(|error| status!(InvalidArgument, "cannot encode it: {error}"))
    }
}
