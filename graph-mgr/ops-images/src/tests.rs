use std::io::Cursor;

use image::{ImageFormat, RgbImage};
use proptest::prelude::*;
use rondel_graph::Attrs;
use rondel_ops::support::prelude::Result;
use rondel_tensor::Tensor;

const FORMATS: [ImageFormat; 5] =
    [ImageFormat::Png, ImageFormat::Bmp, ImageFormat::WebP, ImageFormat::Jpeg, ImageFormat::Gif];

fn run(op: &str, attrs: Attrs, input: Tensor) -> Result<Tensor> {
    Ok(rondel_ops::support::evaluate(crate::define, op, attrs, [input])?.remove(0))
}

fn file(format: ImageFormat, pixels: &RgbImage) -> Vec<u8> {
    if format == ImageFormat::Jpeg {
        let shape = [pixels.height() as usize, pixels.width() as usize, 3];
        let attrs = Attrs::new().with("chroma_downsampling", false);
        let file = run("EncodeJpeg", attrs, Tensor::from_slice(shape, pixels.as_raw()).unwrap());
        return file.unwrap().as_strings().unwrap()[0].to_vec();
    }
    let mut file = Cursor::new(Vec::new());
    pixels.write_to(&mut file, format).unwrap();
    file.into_inner()
}

#[test]
fn a_header_that_declares_too_much_is_refused_before_decoding() {
    let mut bmp = file(ImageFormat::Bmp, &RgbImage::new(1, 1));
    bmp[18..26].copy_from_slice([60_000u32.to_le_bytes(); 2].as_flattened());
    let error = run("DecodeImage", Attrs::new(), Tensor::string(bmp)).unwrap_err();
    assert!(error.to_string().starts_with("ResourceExhausted: "), "{error}");
    assert!(error.message().contains("limit of 536870912 values"), "{error}");
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(64))]

    #[test]
    fn files_give_their_pixels_and_damaged_ones_no_panic(
        format in prop::sample::select(&FORMATS),
        (width, height) in (1..9u32, 1..9u32),
        damage in prop::collection::vec(any::<(prop::sample::Index, u8)>(), 1..4),
    ) {
        let pixels =
            RgbImage::from_fn(width, height, |x, y| [x * 30, y * 30, 7].map(|it| it as u8).into());
        let mut file = file(format, &pixels);
        let attrs = Attrs::new().with("expand_animations", false);
        let decoded = run("DecodeImage", attrs.clone(), Tensor::string(&file))?;
        prop_assert_eq!(decoded.dims(), [height as usize, width as usize, 3]);
        let tolerance = if format == ImageFormat::Jpeg { 40 } else { 0 };
        prop_assert!(
            decoded.as_bytes()?.iter().zip(pixels.iter()).all(|(a, b)| a.abs_diff(*b) <= tolerance)
        );

        for (place, byte) in damage {
            *place.get_mut(&mut file) = byte;
        }
        if let Err(error) = run("DecodeImage", attrs, Tensor::string(file)) {
            prop_assert!(!error.to_string().starts_with("Internal"), "{error}");
        }
    }

    #[test]
    fn colours_come_back_from_hsv(rgb in prop::array::uniform3(0.0..1.0f64)) {
        let back = run("HSVToRGB", Attrs::new(), run("RGBToHSV", Attrs::new(), rgb.into())?)?;
        prop_assert!(back.as_slice::<f64>()?.iter().zip(rgb).all(|(a, b)| (a - b).abs() < 1e-12));
    }
}
