"""Audio models: decoding, spectrograms and convolutions over time."""

import numpy as np
import tensorflow as tf
from keras import layers

from draw import Draw, strings
from model import Group, Model, Tensors, stack, traced

GROUP = Group("audio")
RATE = 8000


def wav(draw: Draw) -> np.ndarray:
    """A WAV file as a scalar. Its last sample is loud, so that it does not end in NUL."""
    samples = np.append(draw.sound(511), np.float32(0.5))[:, None]
    return strings([tf.audio.encode_wav(samples, RATE).numpy()]).reshape(())


@GROUP
def mel_spectrogram(draw: Draw) -> Model:
    """Keras's `MelSpectrogram`, in decibels."""
    return stack(draw.sound(2, 512), layers.MelSpectrogram(128, 64, sampling_rate=RATE, num_mel_bins=12), atol=1e-3)


@GROUP
def stft_spectrogram(draw: Draw) -> Model:
    """Keras's `STFTSpectrogram`, which convolves and needs no FFT."""
    return stack(draw.sound(2, 512)[..., None], layers.STFTSpectrogram("magnitude", 64, 32, 64), atol=1e-4)


@GROUP
def mfcc(draw: Draw) -> Model:
    """Mel cepstra by `tf.signal`."""

    def serve(x: tf.Tensor) -> Tensors:
        mel = tf.abs(tf.signal.stft(x, 100, 50, 128)) @ tf.signal.linear_to_mel_weight_matrix(12, 65, RATE)
        return {"mfcc": tf.signal.mfccs_from_log_mel_spectrograms(tf.math.log(mel + 1e-6))[..., :8]}

    return traced(serve, {"x": draw.sound(2, 512)}, atol=1e-4)


@GROUP
def spectral_mask(draw: Draw) -> Model:
    """A denoiser that masks the spectrum and transforms it back."""
    gains = draw.variable(33)

    def serve(x: tf.Tensor) -> Tensors:
        masked = tf.signal.stft(x, 64, 16) * tf.cast(tf.sigmoid(gains), tf.complex64)
        return {"clean": tf.signal.inverse_stft(masked, 64, 16, window_fn=tf.signal.inverse_stft_window_fn(16))}

    return traced(serve, {"x": draw.sound(2, 256)}, gains)


@GROUP
def wav_keywords(draw: Draw) -> Model:
    """The keyword spotter of the tutorials: a WAV file, its spectrogram, and a score for each word."""
    weights = draw.variable(33, 4)

    def serve(file: tf.Tensor) -> Tensors:
        samples, rate = tf.audio.decode_wav(file, desired_channels=1, desired_samples=600)
        return {"scores": tf.reduce_mean(tf.abs(tf.signal.stft(samples[:, 0], 63, 32)), 0)[None] @ weights, "rate": rate}

    return traced(serve, {"file": wav(draw)}, weights)


@GROUP
def wavenet(draw: Draw) -> Model:
    """Causal, dilated, separable and transposed convolutions over time."""
    causal = [layers.Conv1D(4, 2, padding="causal", dilation_rate=rate, activation="tanh") for rate in (1, 2, 4)]
    head = layers.SeparableConv1D(4, 3, 2), layers.MaxPooling1D(), layers.Conv1DTranspose(1, 4, 2)
    return stack(draw.sound(2, 64)[..., None], *causal, *head)


@GROUP
def ctc_transcript(draw: Draw) -> Model:
    """A recogniser's last stage: greedy CTC decoding."""

    def serve(logits: tf.Tensor, lengths: tf.Tensor) -> Tensors:
        (labels,), cost = tf.nn.ctc_greedy_decoder(tf.transpose(logits, [1, 0, 2]), lengths)
        return {"labels": tf.sparse.to_dense(labels, -1), "cost": cost}

    return traced(serve, {"logits": draw.floats(3, 10, 5), "lengths": np.int32([10, 7, 4])})
