//! Prints the share of one core's peak that each library reaches on the products of full-size
//! models, in `f32`, with its operands as warm as repetition leaves them.

use std::hint::black_box;
use std::time::{Duration, Instant};

use rondel_gemm::{Line, Matrix, MatrixMut, Packed, Product, Right, Slide, Stencil};

/// What each is in a model, with its rows, its inner size and its columns.
const PRODUCTS: [(&str, [usize; 3]); 8] = [
    ("ResNet50, early 3×3", [3136, 576, 64]),
    ("ResNet50, 1×1", [196, 1024, 256]),
    ("ResNet50, late 3×3", [49, 4608, 512]),
    ("MobileNetV2, expanding", [3136, 24, 144]),
    ("MobileNetV2, projecting", [196, 576, 96]),
    ("Feed-forward layer", [128, 384, 1536]),
    ("Attention head", [128, 32, 128]),
    ("LSTM step", [1, 256, 1024]),
];

/// The median call of `work`, in seconds.
fn seconds(mut work: impl FnMut()) -> f64 {
    let start = Instant::now();
    let mut times = Vec::new();
    while start.elapsed() < Duration::from_millis(200) {
        let call = Instant::now();
        work();
        times.push(call.elapsed());
    }
    times.sort();
    times[times.len() / 2].as_secs_f64()
}

/// The multiply-adds in a second, on sums that never leave their registers.
fn peak() -> f64 {
    const ROUNDS: usize = 100_000;
    fn rate<const SUMS: usize>() -> f64 {
        let rounds = || {
            rondel_simd::vectorize(
                #[inline(always)]
                || {
                    let mut sums = black_box([1.0f32; SUMS]);
                    let factor = black_box(0.5);
                    for _ in 0..ROUNDS {
                        for sum in &mut sums {
                            *sum = sum.mul_add(factor, factor);
                        }
                    }
                    black_box(sums);
                },
            );
        };
        (ROUNDS * SUMS) as f64 / seconds(rounds)
    }
    // Twelve vectors of each width.
    rate::<48>().max(rate::<96>()).max(rate::<192>())
}

/// Values that start at a cache line, as a tensor's do.
fn aligned(len: usize) -> &'static mut [f32] {
    let values = Vec::from_iter((0..len + 16).map(|at| (at % 7) as f32 - 3.0)).leak();
    let skip = values.as_ptr().align_offset(64);
    &mut values[skip..][..len]
}

/// The times of rondel with and without packing, of `gemm` and of faer.
fn product([m, k, n]: [usize; 3]) -> [f64; 4] {
    let a = &*aligned(m * k);
    let b = &*aligned(k * n);
    let c = aligned(m * n);
    let packed = aligned(Packed::<f32>::room(k, n));
    Packed::pack(Matrix::new(b, k, n), packed);
    let left = Matrix::new(a, m, k).into();
    let ours = [Right::Packed(Packed::new(packed, k, n)), Right::Matrix(Matrix::new(b, k, n))].map(
        |right| seconds(|| Product { left, right, steps: &[] }.write(&mut MatrixMut::new(c, m, n))),
    );
    let expected = c.to_vec();

    // SAFETY: the three are dense and row-major, of these sizes.
    #[rustfmt::skip]
    let gemm = seconds(|| unsafe {
        gemm::gemm(
            m, n, k,
            c.as_mut_ptr(), 1, n as isize, false,
            a.as_ptr(), 1, k as isize,
            b.as_ptr(), 1, n as isize,
            0.0, 1.0, false, false, false, gemm::Parallelism::None,
        );
    });
    assert_eq!(c, expected);

    let faer = seconds(|| {
        faer::linalg::matmul::matmul(
            faer::MatMut::from_row_major_slice_mut(c, m, n),
            faer::Accum::Replace,
            faer::MatRef::from_row_major_slice(a, m, k),
            faer::MatRef::from_row_major_slice(b, k, n),
            1.0,
            faer::Par::Seq,
        );
    });
    assert_eq!(c, expected);
    [ours[0], ours[1], gemm, faer]
}

/// The multiply-adds in a second of a depthwise convolution without margins.
fn depthwise(side: usize, channels: usize, size: usize) -> f64 {
    let width = side + size - 1;
    let input = &*aligned(width * width * channels);
    let weights = &*aligned(size * size * channels);
    let output = aligned(side * side * channels);
    let line = |row| Line { input: row * width * channels, weights: row * size * channels };
    let lines = &Vec::from_iter((0..size).map(line));
    let slide = Slide { pixels: width, taps: size, stride: 1, dilation: 1, margin: 0, first: 0 };
    let work = output.len() * size * size;
    let time = seconds(|| {
        for (index, line) in output.chunks_mut(side * channels).enumerate() {
            let input = &input[index * width * channels..];
            let stencil = Stencil { input, weights, lines, slide, steps: &[] };
            stencil.write(&mut MatrixMut::new(line, side, channels));
        }
    });
    work as f64 / time
}

fn main() {
    let peak = peak();
    let share = |rate: f64| format!(" {:.0}% |", 100.0 * rate / peak);
    println!("One core's peak is {:.0} GFLOP/s.\n", 2.0 * peak / 1e9);
    println!(
        "| Kernel | Sizes | rondel, packed | rondel | `gemm` | faer |\n|---|---|--:|--:|--:|--:|"
    );
    for (name, sizes @ [m, k, n]) in PRODUCTS {
        let shares = product(sizes).map(|time| share((m * k * n) as f64 / time));
        println!("| {name} | {m}×{k}×{n} |{}", shares.concat());
    }
    for (side, channels, size) in [(56, 144, 3), (28, 192, 7)] {
        let share = share(depthwise(side, channels, size));
        println!("| Depthwise {size}×{size} | {side}×{side}×{channels} | |{share} | |");
    }
}
