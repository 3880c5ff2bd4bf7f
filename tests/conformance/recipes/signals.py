"""Complex numbers, Fourier transforms, sound and CTC."""

import numpy as np
import tensorflow as tf

from .draw import Arguments, Draw, inputs, ops, text


@ops("Real Imag ComplexAbs Angle Conj")
def parts(d: Draw, op: str) -> Arguments:
    return inputs(op, d.tensor(d.shape()), *([] if op == "Conj" else [d.dtype.real_dtype]))


@ops("Complex")
def whole(d: Draw, op: str) -> Arguments:
    shape = d.shape()
    return inputs(op, d.tensor(d.part(shape)), d.tensor(shape), tf.complex128 if d.dtype == tf.float64 else tf.complex64)


@ops("FFT IFFT FFT2D IFFT2D FFT3D IFFT3D RFFT RFFT2D RFFT3D IRFFT IRFFT2D IRFFT3D")
def fourier(d: Draw, op: str) -> Arguments:
    rank = int(op[-2]) if op.endswith("D") else 1
    lengths = [d.of(1, 2, 5, 6, 8) for _ in range(rank)]
    real, whole_type = d.of((tf.float32, tf.complex64), (tf.float64, tf.complex128))
    shape = d.shape(0, 1) + [length + d.of(0, 0, 2) for length in lengths]
    if op.startswith("R"):
        return inputs(op, d.tensor(shape, dtype=real), np.int32(lengths), whole_type)
    return inputs(op, d.tensor(shape, dtype=whole_type), *([np.int32(lengths), real] if op.startswith("IR") else []))


@ops("EncodeWav DecodeWav")
def wav(d: Draw, op: str) -> Arguments:
    sound = d.uniform([d.size(), d.of(1, 2)], -1.2, 1.2), np.int32(d.of(8000, 44100))
    if op == "EncodeWav":
        return inputs(op, *sound)
    return inputs(op, text(tf.audio.encode_wav(*sound).numpy()), d.of(-1, 1, 3), d.of(-1, 2, 9))


@ops("AudioSpectrogram")
def spectrogram(d: Draw, op: str) -> Arguments:
    return inputs(op, d.uniform([d.of(5, 40), d.of(1, 2)], -1), d.of(2, 7, 16), d.of(1, 5, 20), d.flag())


@ops("Mfcc")
def cepstrum(d: Draw, op: str) -> Arguments:
    spectra = d.uniform([d.of(1, 2), 2, d.of(65, 257)], 0, 9)
    return inputs(op, spectra, np.int32(d.of(16000, 22050)), d.of(4000.0, 7600.0), d.of(20.0, 300.0), d.of(13, 40), d.of(1, 13))


@ops("CTCGreedyDecoder CTCBeamSearchDecoder CTCLoss")
def transcripts(d: Draw, op: str) -> Arguments:
    batch, classes = d.of(1, 3), d.of(3, 5)
    logits, lengths = 2 * d.uniform([7, batch, classes], -1), np.int32([d.between(4, 7) for _ in range(batch)])
    if op == "CTCGreedyDecoder":
        return inputs(op, logits, lengths, d.flag(), d.of(-1, 0))
    if op == "CTCBeamSearchDecoder":
        return inputs(op, logits, lengths, d.of(2, 5, 100), d.of(1, 2), d.flag())
    indices = np.int64([[row, at] for row in range(batch) for at in range(d.of(1, 2))])
    return inputs(op, logits, indices, np.int32(d.rng.integers(0, classes - 1, len(indices))), lengths, d.flag(), d.flag())
