//! From pixels to the bytes of a PNG file.

use image::codecs::png::PngEncoder;
use image::{ExtendedColorType, ImageEncoder};
use rondel_ops::support::prelude::*;
use rondel_ops::support::strings::Strings;

use crate::decode::failed;

pub fn define(ops: &mut Registry) {
    ops.define(
        "EncodePng(image: T) -> (contents: string) { compression: int = -1, T: type = uint8 }",
        |_| {
            single(|context| {
                let images = context.input(0);
                args::expect_rank(images, "the image", 3)?;
                ensure!(!images.is_empty(), InvalidArgument, "an image must have pixels");
                let (batch, dims) = images.dims().split_at(images.rank() - 3);
                let mut files = Strings::default();
                for start in (0..images.len()).step_by(dims.iter().product()) {
                    let mut file = Vec::new();
                    write(PngEncoder::new(&mut file), &images.view(start, dims)?)?;
                    files.push(file)?;
                }
                files.into_tensor(batch)
            })
        },
    );
}

fn write(encoder: impl ImageEncoder, image: &Tensor) -> Result<()> {
    use ExtendedColorType::*;
    let [height, width, channels] = args::dims(image, "the image")?;
    let fits = !image.is_empty() && i32::try_from(image.byte_len()).is_ok() && channels <= 4;
    ensure!(fits, InvalidArgument, "no file holds an image of the shape {}", image.shape());
    let colours = match image.dtype() {
        DType::U8 => [L8, La8, Rgb8, Rgba8],
        DType::U16 => [L16, La16, Rgb16, Rgba16],
        other => bail!(InvalidArgument, "pixels must be uint8 or uint16, not {other}"),
    };
    encoder
        .write_image(image.as_bytes()?, width as u32, height as u32, colours[channels - 1])
        .map_err(failed)
}
