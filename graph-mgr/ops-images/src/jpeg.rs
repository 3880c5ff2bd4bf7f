//! JPEG files. `jpeg-decoder` reads them, since it interpolates chroma and shrinks as libjpeg does.

use image::{DynamicImage, GrayImage, RgbImage};
use jpeg_decoder::{Decoder, ImageInfo, PixelFormat};
use rondel_ops::support::prelude::*;

/// A file whose header has been read.
pub struct Jpeg<'a> {
    decoder: Decoder<&'a [u8]>,
    info: ImageInfo,
}

impl<'a> Jpeg<'a> {
    pub fn open(bytes: &'a [u8]) -> Result<Self> {
        let mut decoder = Decoder::new(bytes);
        decoder.read_info().map_err(invalid)?;
        let info = decoder.info().ok_or_else(|| invalid("it has no frame"))?;
        ensure!(
            info.pixel_format != PixelFormat::L16,
            InvalidArgument,
            "the JPEG file has more than 8 bits for each level"
        );
        Ok(Self { decoder, info })
    }

    /// The height, the width and the channels, as stored.
    pub fn shape(&self) -> [usize; 3] {
        [self.info.height.into(), self.info.width.into(), self.info.pixel_format.pixel_bytes()]
    }

    /// The pixels, grey or RGB, with each side divided by `ratio`.
    pub fn decode(mut self, ratio: u16) -> Result<DynamicImage> {
        // The library takes the smallest scale that reaches either side, so only the longer counts.
        let ImageInfo { width, height, pixel_format, .. } = self.info;
        let (width, height) = if width > height {
            self.decoder.scale(width.div_ceil(ratio), u16::MAX)
        } else {
            self.decoder.scale(u16::MAX, height.div_ceil(ratio))
        }
        .map_err(invalid)?;
        let [width, height] = [width, height].map(u32::from);
        let levels = self.decoder.decode().map_err(invalid)?;
        let image = match pixel_format {
            PixelFormat::RGB24 => RgbImage::from_raw(width, height, levels).map(Into::into),
            PixelFormat::CMYK32 => {
                RgbImage::from_raw(width, height, of_inks(&levels)).map(Into::into)
            }
            _ => GrayImage::from_raw(width, height, levels).map(Into::into),
        };
        image.ok_or_else(|| invalid("it has too few pixels"))
    }
}

fn of_inks(cmyk: &[u8]) -> Vec<u8> {
    let light = |ink: u8| u16::from(u8::MAX - ink);
    let pixel = |&[cyan, magenta, yellow, black]: &[u8; 4]| {
        [cyan, magenta, yellow].map(|ink| (light(ink) * light(black) / 255) as u8)
    };
    cmyk.as_chunks().0.iter().flat_map(pixel).collect()
}

fn invalid(cause: impl std::fmt::Display) -> Status {
    status!(InvalidArgument, "the JPEG file is not valid: {cause}")
}
