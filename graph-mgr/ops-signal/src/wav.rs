//! WAV files.

use std::io::Cursor;

use hound::{SampleFormat, WavReader, WavSpec, WavWriter};
use rondel_ops::support::prelude::*;
use rondel_ops::support::strings;

pub fn define(ops: &mut Registry) {
    ops.define(
        "DecodeWav(contents: string) -> (audio: float32, sample_rate: int32) \
         { desired_channels: int = -1, desired_samples: int = -1 }",
        |spec| {
            let wanted =
                ["desired_samples", "desired_channels"].map(|name| spec.attr::<usize>(name).ok());
            several(move |context| decode(context, wanted))
        },
    );
    ops.define("EncodeWav(audio: float32, sample_rate: int32) -> (contents: string)", |_| {
        single(|context| encode(context))
    });
}

fn failed(error: hound::Error) -> Status {
    status!(InvalidArgument, "the WAV file is not valid: {error}")
}

/// Missing samples are silent, and missing channels repeat the last.
fn decode(context: &Context, [frames, channels]: [Option<usize>; 2]) -> Result<[Tensor; 2]> {
    args::expect_shape(context.input(0), "the contents", &[])?;
    let mut reader = WavReader::new(strings::scalar(context.input(0))?).map_err(failed)?;
    let spec = reader.spec();
    // The list grows as samples are read, so a header that declares too many costs nothing.
    let samples: Result<Vec<f32>, _> = match spec.sample_format {
        SampleFormat::Float => reader.samples().collect(),
        SampleFormat::Int => {
            let scale = 0.5f32.powi(i32::from(spec.bits_per_sample) - 1);
            reader.samples::<i32>().map(|sample| Ok(sample? as f32 * scale)).collect()
        }
    };
    let samples = samples.map_err(failed)?;
    let own = usize::from(spec.channels);
    let shape = [frames.unwrap_or(samples.len() / own), channels.unwrap_or(own)];
    let mut audio = values::zeros::<f32>(context, &shape)?;
    for (frame, source) in audio.chunks_mut(shape[1].max(1)).zip(samples.chunks_exact(own)) {
        frame.iter_mut().enumerate().for_each(|(channel, it)| *it = source[channel.min(own - 1)]);
    }
    Ok([values::tensor(context, shape, &audio)?, (spec.sample_rate as i32).into()])
}

fn encode(context: &Context) -> Result<Tensor> {
    let [_, channels] = args::dims(context.input(0), "the audio")?;
    let rate = values::scalar::<i32>(context, 1, "sample_rate")?;
    let fits = (1..1 << 15).contains(&channels)
        && rate > 0
        && rate.checked_mul(2 * channels as i32).is_some();
    ensure!(fits, InvalidArgument, "no WAV file has {channels} channels at {rate} Hz");
    let spec = WavSpec {
        channels: channels as u16,
        sample_rate: rate as u32,
        bits_per_sample: 16,
        sample_format: SampleFormat::Int,
    };
    let mut file = Cursor::new(Vec::new());
    let mut writer = WavWriter::new(&mut file, spec).map_err(failed)?;
    for sample in context.input(0).as_slice::<f32>()? {
        writer.write_sample((sample * 32768.0).round() as i16).map_err(failed)?;
    }
    writer.finalize().map_err(failed)?;
    Ok(Tensor::string(file.into_inner()))
}
